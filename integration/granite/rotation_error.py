"""NVFP4's error on a real layer, with and without the Hadamard rotation. It needs no GPU.

Usage: python -m integration.granite.rotation_error MODEL
"""

import sys

import torch

from moe_backends import MoEConfig, create_moe
from moe_backends.backends.reference import exact
from moe_backends.formats import get_format, relative_error
from moe_backends.models.checkpoint import read_weights
from moe_backends.models.files import ModelFiles
from moe_backends.routing import route
from moe_backends.trials.inputs import random_calls

TOKENS = 1024


def main(model: str) -> None:
    dense_config = MoEConfig.from_pretrained(model)
    dense = read_weights(ModelFiles(model), dense_config)
    ((x, logits),) = random_calls(dense_config, TOKENS, 0.0, torch.device("cpu"))
    expected = exact(dense_config, dense, x, *route(dense_config, logits))
    for hadamard in False, True:
        config = dense_config.model_copy(update={"quant": "nvfp4", "hadamard": hadamard})
        moe = create_moe(config, "reference", "cpu")
        moe.load_weights(dense.w13, dense.w2, quantize=True)
        experts = (
            get_format("nvfp4").dequantize(config, moe.state_dict(), expert)
            for expert in range(config.num_experts)
        )
        w13, w2 = map(torch.stack, zip(*experts, strict=True))
        print(
            f"hadamard={hadamard}: w13 {relative_error(w13, dense.w13):.4f}, "
            f"w2 {relative_error(w2, dense.w2):.4f}, "
            f"output {relative_error(moe.forward_logits(x, logits), expected):.4f}"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
