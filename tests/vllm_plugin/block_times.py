"""The flag costs no speed: the MoE blocks of vLLM's models, with real experts but few of them.

It needs the GPU to itself, so pytest collects this file only when it is named.
"""

import pytest

from moe_backends.trials.timing import Graph
from tests.vllm_plugin.blocks import MODELS, Block, inputs_of

pytestmark = [pytest.mark.gpu, pytest.mark.huge]

NOISE = 1.03
CALLS = 8


def microseconds(block, batches):
    return Graph(lambda: [block(*batch) for batch in batches][-1]).microseconds() / len(batches)


@pytest.mark.parametrize("name", MODELS)
def test_no_slower_than_triton(name):
    model = MODELS[name]
    blocks = [Block.random(model, flag, model.real).finish_loading() for flag in ("moeb", "triton")]
    assert hasattr(blocks[0].method, "served")
    slower = []
    for tokens in (2048, 128, 16, 1):
        batches = [inputs_of(model, model.real, tokens) for _ in range(CALLS)]
        ours, triton = (microseconds(block, batches) for block in blocks)
        print(f"\n{name}, {tokens} tokens: {ours:.1f} us, Triton {triton:.1f} us", end="")
        if ours > NOISE * triton:
            slower.append(tokens)
    assert not slower
