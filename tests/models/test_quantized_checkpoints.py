"""Checkpoints that other code packed mean to us what that code says they mean."""

import itertools

import pytest
import torch

from moe_backends import create_moe
from moe_backends.formats import get_format, relative_error
from moe_backends.models.description import read_config, shard
from moe_backends.models.errors import ModelError
from moe_backends.models.files import ModelFiles
from tests.support.checkpoints import EXPERTS, HIDDEN, read, save

compressed_tensors = pytest.importorskip("compressed_tensors")
quant_utils = pytest.importorskip("vllm.model_executor.layers.quantization.utils.quant_utils")

SIZE = 384
SHAPES = {"gate_proj": (SIZE, HIDDEN), "up_proj": (SIZE, HIDDEN), "down_proj": (HIDDEN, SIZE)}


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def random_scales(*shape):
    return (0.5 + torch.rand(shape)) / 64


def compressed(format, **weights):
    """Each writer is a config, and a function from a shape to tensors and their dense value."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    args = scheme.weights

    def write(rows, columns):
        dense = torch.randn(rows, columns) * random_scales(1) + random_scales(rows, 1)
        if args.type == "int":
            dense = dense.bfloat16()
        groups = (
            dense.view(1, 1, -1)
            if args.strategy == "tensor"
            else dense.view(rows, -1, args.group_size or columns)
        )
        state, overall = {"weight": dense}, None
        if args.strategy == "tensor_group":
            overall = state["weight_global_scale"] = generate_gparam(dense.min(), dense.max())
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, overall)
        state |= {"weight_scale": scale, "weight_zero_point": zero}
        compressor = BaseCompressor.get_value_from_registry(format)
        stored = compressor.compress(state, scheme)
        if args.type == "float":
            # Their decompressor for FP4 rounds to bfloat16.
            return stored, fake_quantize(dense, scale, zero, args, global_scale=overall)
        wide = stored | {"weight_scale": stored["weight_scale"].float()}
        return stored, compressor.decompress(wide, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, write


def compressed_int4(group_size, symmetric):
    return compressed("pack-quantized", num_bits=4, group_size=group_size, symmetric=symmetric)


def compressed_fp4(name, **weights):
    return compressed(f"{name}-pack-quantized", type="float", num_bits=4, **weights)


def packed_by_vllm(method, group_size, **entries):
    from vllm.scalar_type import scalar_types

    symmetric = entries.get("sym", False)

    def write(rows, columns):
        kind = scalar_types.uint4b8 if symmetric else scalar_types.uint4
        dense = torch.randn(columns, rows).half() / 16
        rounded, codes, scales, zeros = quant_utils.quantize_weights(
            dense, kind, group_size, not symmetric
        )
        zeros = torch.full(scales.shape, 8) if symmetric else zeros
        value = (codes - zeros.repeat_interleave(group_size, 0)) * scales.float().repeat_interleave(
            group_size, 0
        )
        # vLLM's own value is this one, rounded to float16.
        assert torch.equal(value.half(), rounded)
        if method == "awq":
            stored = {
                "qweight": quant_utils.awq_pack(codes, 4, *codes.shape),
                "qzeros": quant_utils.awq_pack(zeros, 4, *zeros.shape),
            }
        else:
            less = entries.get("checkpoint_format") != "gptq_v2"
            stored = {
                "qweight": quant_utils.gptq_pack(codes, 4, *codes.shape),
                "qzeros": quant_utils.pack_cols(zeros - int(less), 4, *zeros.shape),
                "g_idx": torch.arange(columns) // group_size,
                "bias": torch.zeros(rows),
            }
        return stored | {"scales": scales}, value.T

    return {"quant_method": method, "bits": 4, "group_size": group_size} | entries, write


def fp8(stated, per_row=False):
    def write(rows, columns):
        weight = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
        scale = random_scales(rows) if per_row else random_scales()
        stored = {"weight": weight, "weight_scale": scale, "input_scale": random_scales()}
        return stored, quant_utils.scaled_dequantize(weight, scale.view(-1, 1))

    return stated, write


def modelopt_nvfp4():
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils

    def write(rows, columns):
        tensors = (
            random_bytes(rows, columns // 2),
            random_bytes(rows, columns // 16, high=127).view(torch.float8_e4m3fn),
            random_scales() / 16,
        )
        value = nvfp4_emulation_utils.dequantize_to_dtype(*tensors, torch.float32, swizzle=False)
        return dict(zip(["weight", "weight_scale", "weight_scale_2"], tensors, strict=True)), value

    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, write


def deepseek_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def write(rows, columns):
        blocks = random_bytes(1, rows, columns // 32, 16)
        scales = random_bytes(1, rows, columns // 32, low=115, high=125)
        stored = {
            "weight": blocks.view(torch.int8).view(rows, -1),
            "scale": scales[0].view(torch.float8_e8m0fnu),
        }
        return stored, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T

    return {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}, write


WRITERS = {
    "compressed fp8_channel": compressed("float-quantized", type="float", strategy="channel"),
    "compressed fp8_tensor": compressed("float-quantized", type="float", strategy="tensor"),
    "compressed int4": compressed_int4(32, symmetric=True),
    "compressed asymmetric int4": compressed_int4(128, symmetric=False),
    "compressed mxfp4": compressed_fp4("mxfp4", group_size=32, scale_dtype=torch.uint8),
    "compressed nvfp4": compressed_fp4(
        "nvfp4", strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
    ),
    "gptq int4": packed_by_vllm("gptq", 128, sym=True),
    "gptq asymmetric int4": packed_by_vllm("gptq", 64, sym=False),
    "gptq_v2 int4": packed_by_vllm("gptq", 32, sym=False, checkpoint_format="gptq_v2"),
    "awq int4": packed_by_vllm("awq", 128, version="GEMM"),
    "static fp8_tensor": fp8({"quant_method": "fp8", "activation_scheme": "static"}),
    "modelopt fp8_channel": fp8({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, per_row=True),
    "modelopt nvfp4": modelopt_nvfp4(),
    "deepseek mxfp4": deepseek_mxfp4(),
}


def write_checkpoint(folder, writer, **changes):
    """Returns each expert's dense matrices. `changes` alter the tensors of one projection."""
    torch.manual_seed(0)
    stated, write = WRITERS[writer]
    tensors, dense = {}, {}
    for expert, name in itertools.product(range(EXPERTS), SHAPES):
        stored, dense[expert, name] = write(*SHAPES[name])
        if (expert, name) == (1, "up_proj"):
            stored |= {key: change(stored[key]) for key, change in changes.items()}
        tensors |= {f"experts.{expert}.{name}.{key}": value for key, value in stored.items()}
    save(folder, {0: tensors}, moe_intermediate_size=SIZE, quantization_config=stated)
    return dense


@pytest.mark.parametrize("tp_size", [1, 4])
@pytest.mark.parametrize("writer", WRITERS)
def test_the_stored_values_are_kept(tmp_path, writer, tp_size):
    dense = write_checkpoint(tmp_path, writer)
    config, size = shard(read_config(ModelFiles(tmp_path)), tp_size), SIZE // tp_size
    assert writer.endswith(config.quant)
    layer = create_moe(config, "reference", "cpu")
    layer.load_weights(*read(tmp_path, tp_size=tp_size))

    # NVFP4 has three factors, whose product in float32 depends on their order.
    rounding = 2**-22 if config.quant == "nvfp4" else 0
    for expert in range(EXPERTS):
        gate, up, down = (dense[expert, name] for name in SHAPES)
        theirs = torch.cat([gate[:size], up[:size]]), down[:, :size]
        ours = get_format(config.quant).dequantize(config, layer.state_dict(), expert)
        torch.testing.assert_close(ours, theirs, rtol=rounding, atol=0)

    x = torch.randn(8, HIDDEN).bfloat16()
    gate, up = (x.float() @ theirs[0].T).chunk(2, dim=1)
    expected = 2 * (torch.nn.functional.silu(gate) * up) @ theirs[1].T
    result = layer(x, torch.full((8, 2), expert), torch.ones(8, 2))
    assert relative_error(result, expected) < 2**-8


@pytest.mark.parametrize(
    ("writer", "changes", "message"),
    [
        ("gptq int4", {"g_idx": lambda groups: groups.flip(0)}, "is in activation order"),
        ("gptq int4", {"bias": lambda bias: bias + 1}, "has a bias"),
        ("gptq int4", {"scales": lambda scales: scales[:1]}, r"scale of \[384, 1\]"),
        ("gptq asymmetric int4", {"qzeros": lambda zeros: zeros | 15}, "stored as 15"),
        ("awq int4", {"scales": lambda scales: scales.float() / 3}, "cannot be held exactly"),
        ("awq int4", {"qweight": lambda codes: codes.long()}, "holds torch.int64"),
        ("deepseek mxfp4", {"scale": lambda scales: scales.float()}, "holds torch.float32"),
        ("modelopt nvfp4", {"weight_scale": lambda s: s.view(torch.uint8)}, "torch.uint8 cannot"),
        ("static fp8_tensor", {"weight_scale": lambda s: s.expand(SIZE)}, r"says \[1, 1\]"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, writer, changes, message):
    write_checkpoint(tmp_path, writer, **changes)
    with pytest.raises(ModelError, match=message):
        read(tmp_path)
