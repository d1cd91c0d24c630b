"""Backends that exist only to be chosen, and that record the calls they get."""

from moe_backends import Backend, MoEConfig

SMALL = MoEConfig(num_experts=4, top_k=2, hidden_size=32, intermediate_size=16)


def small(**changes):
    return MoEConfig(**SMALL.model_dump() | changes)


class Recorder(Backend):
    SUPPORTED_SMS = None
    SUPPORTED_QUANT_MODES = frozenset({"none", "fp8_block"})

    def __init__(self, config, sm):
        super().__init__(config, sm)
        self.prepared, self.calls = [], []

    def prepare(self, tokens):
        self.prepared.append(tokens)

    def run(self, call):
        self.calls.append(call)
        call.out.copy_(call.x)


def fake(name, priority, best=None, **attributes):
    if best is not None:
        attributes["best_tokens"] = classmethod(lambda cls, config: best)
    return type(name, (Recorder,), {"name": name, "PRIORITY": priority, **attributes})
