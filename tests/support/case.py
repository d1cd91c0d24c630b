"""A loaded layer, with random inputs for it and the check against the oracle."""

import torch
from torch.nn.functional import pad

from moe_backends import Weights, create_moe, use_backend
from moe_backends.arch import device_sm
from moe_backends.backends.reference import exact
from moe_backends.formats import activation_dtype, get_format, relative_error
from moe_backends.formats.fp8 import E4M3, E4M3_MAX
from moe_backends.routing import route

# The error limit holds for a batch. A single row scatters around the batch's error, but a
# misplaced one, which a large batch would hide, is off by about 1.
ROW_SCATTER = 4
# Small batches are repeated until their error is an average over this many rows.
POOLED_ROWS = 64


class Case:
    def __init__(self, config, backend, device):
        self.config = config
        self.format = get_format(config.quant)
        # The override also keeps the backends for larger batches from being compiled.
        with use_backend(backend):
            self.layer = create_moe(config, device=device, strict=True)
        self.device = self.layer.device
        self.sm = device_sm(self.device)
        self.backend, tokens = self.layer.resolution.spans[-1]
        self.max_tokens = tokens[-1]
        self.generator = torch.Generator(self.device)
        self.reset()

    def reset(self):
        self.generator.manual_seed(0)
        # Assigned, since a copy of the largest weights would double the memory.
        self.layer.load_state_dict(self.random_weights(), assign=True)

    @property
    def weights(self):
        return Weights(**self.layer.state_dict())

    def impose_blocks(self, monkeypatch, count):
        """Launch as if the GPU had this many SMs."""
        for backend in self.layer._runner.backends.values():
            monkeypatch.setattr(backend, "_multiprocessors", lambda device: count)

    def random_weights(self):
        return self.format.random(self.config, self.device, self.generator)

    def sizes(self, *token_counts):
        """The counts, with those above the backend's limit lowered to it."""
        return list(dict.fromkeys(min(count, self.max_tokens) for count in token_counts))

    def randn(self, *shape):
        return torch.randn(shape, device=self.device, generator=self.generator)

    def x(self, tokens):
        return self.randn(tokens, self.config.hidden_size).to(activation_dtype(self.config))

    def inputs(self, tokens):
        """x, distinct ids in each row, and their weights."""
        ids = self.randn(tokens, self.config.routed_experts).topk(self.config.top_k).indices
        shares = self.randn(tokens, self.config.top_k).sigmoid() + 0.25
        return self.x(tokens), ids.int(), shares

    def logits(self, tokens, dtype=torch.float32):
        """Logits whose choice of experts does not hang on how a score is rounded."""
        logits = self.randn(2 * tokens + 8, self.config.routed_experts).to(dtype)
        bias = self.weights.correction_bias
        if bias is not None:
            nudge = 2e-4 * self.randn(len(bias))
            for shift in (nudge, nudge.roll(1)):
                up, down = (route(self.config, logits, bias + n)[0] for n in (shift, -shift))
                logits = logits[(up.sort().values == down.sort().values).all(dim=1)]
        return logits[:tokens].clone()

    def exact(self, x, ids, shares):
        return exact(self.config, self.weights, x, ids, shares)

    def exact_from_logits(self, x, logits, padding=None):
        return self.exact(x, *route(self.config, logits, self.weights.correction_bias, padding))

    def assert_right(self, result, expected, tokens):
        backend = self.layer.resolution.backend_for(tokens)
        limit = self.format.error_limit(backend.QUANTIZES_ACTIVATIONS)
        batches = f"{backend.name} in batches of {tokens}"
        assert result.shape == expected.shape
        assert result.dtype == activation_dtype(self.config)
        error = relative_error(result, expected)
        assert error <= limit, batches
        allowed = ROW_SCATTER * limit * expected.norm(dim=1)
        wrong_rows = ((result - expected).norm(dim=1) > allowed).nonzero().flatten().tolist()
        assert not wrong_rows, batches

    def check(self, make_inputs, *token_counts, call=None, oracle=None):
        """Compare `call` with `oracle` on `make_inputs(tokens)`, for each token count."""
        call, oracle = call or self.layer, oracle or self.exact
        inputs, results = [], {}
        for tokens in self.sizes(*token_counts):
            batches = [make_inputs(tokens) for _ in range(-(-POOLED_ROWS // tokens))]
            results[tokens] = torch.cat([call(*batch).clone() for batch in batches])
            inputs += batches
        # All in one call, since the oracle's time goes by experts more than by rows.
        expected = oracle(*map(torch.cat, zip(*inputs, strict=True)))
        shares = expected.split([len(result) for result in results.values()])
        for (tokens, result), share in zip(results.items(), shares, strict=True):
            self.assert_right(result, share, tokens)

    def check_logits(self, make_inputs, *token_counts, call=None):
        call = call or self.layer.forward_logits
        self.check(make_inputs, *token_counts, call=call, oracle=self.exact_from_logits)

    def logit_inputs(self, tokens):
        return self.x(tokens), self.logits(tokens)

    def both_calls(self, tokens):
        """The call with ids and the call with logits, each with inputs."""
        yield self.layer, self.inputs(tokens)
        yield self.layer.forward_logits, self.logit_inputs(tokens)


def in_fp8(x):
    """Codes, and a scale for every 128 values."""
    groups = pad(x.float(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1) / E4M3_MAX
    return (groups / scales[..., None]).flatten(-2)[..., : x.shape[-1]].to(E4M3), scales


def fill_with_nan(weights, experts):
    """Four-bit codes have no NaN, but 0xFF is one in every type of scale."""
    for tensor in weights.w13, weights.w2, weights.w13_scale, weights.w2_scale:
        if tensor is not None:
            tensor.view(torch.uint8)[experts] = 0xFF


def captured(function, *examples):
    """`function` as a CUDA graph that copies its arguments in. The CPU just calls it again."""
    inputs = [tensor.clone() for tensor in examples]
    graph = torch.cuda.CUDAGraph() if inputs[0].is_cuda else None
    if graph:
        with torch.cuda.graph(graph):
            output = function(*inputs)

    def replay(*arguments):
        for static, argument in zip(inputs, arguments, strict=True):
            static.copy_(argument)
        if graph is None:
            return function(*inputs)
        graph.replay()
        return output.clone()

    return replay
