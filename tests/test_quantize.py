"""`quantize_nvfp4`, and `load_weights(quantize=True)`."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from moe_backends import MoEConfig, create_moe, quantize_nvfp4, resolve
from moe_backends.formats import FORMATS, get_format, relative_error
from moe_backends.formats.nibbles import from_e2m1, unpack
from moe_backends.formats.rotation import rotate, unrotate
from moe_backends.hadamard import flipped_signs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = [(64, 64), (96, 96), (128, 128), (192, 192), (1024, 4096), (16,), (3, 5, 48)]
SIZES_OF_A_LAYER = {"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 64}
both_forms = pytest.mark.parametrize("hadamard", [False, True])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def values_of(cast, columns):
    scales = cast.scales.float().repeat_interleave(16, dim=-1)[..., :columns]
    return from_e2m1(unpack(cast.codes, columns)) * scales * cast.global_scale


def assert_same_bits(one, other):
    for a, b in zip(one, other, strict=True):
        assert a.shape == b.shape and a.dtype == b.dtype
        assert torch.equal(*(t.cpu().reshape(-1).view(torch.uint8) for t in (a, b)))


def test_the_rotation_is_sylvesters_matrix_after_fixed_signs():
    matrix = torch.ones(1, 1)
    for _ in range(4):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    signs = torch.tensor([-1.0 if flipped_signs(7) >> at & 1 else 1 for at in range(16)])
    x = normal(5, 16)
    torch.testing.assert_close(rotate(x, 7), (x * signs) @ matrix / 4)
    torch.testing.assert_close(unrotate(rotate(x, 7), 7), x)
    # Layers that were saved with rotated weights rest on this.
    assert flipped_signs(0) == 0xEC5F != flipped_signs(1)


def test_each_value_gets_the_nearest_code_and_ties_the_even_one():
    x = torch.tensor(
        [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.26, -0.74, 1.3, 2.4, 2.6, 4.9, 5.1, 0]
    )
    nearest = [6, 0, 1, 1, 2, 2, 4, 4, -0.5, -0.5, 1.5, 2, 3, 4, 6, 0]
    cast = quantize_nvfp4(x * 448)
    assert cast.global_scale == 1 and cast.scales.float().tolist() == [448]
    assert from_e2m1(unpack(cast.codes)).tolist() == nearest


@both_forms
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", SIZES)
def test_the_cast_stands_for_its_input(device, shape, hadamard):
    x = normal(*shape).bfloat16().to(device)
    values = values_of(quantize_nvfp4(x, hadamard, seed=3), shape[-1])
    assert relative_error(unrotate(values, 3) if hadamard else values, x) < 0.13


@pytest.mark.gpu
@both_forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_and_apart_and_on_the_cpu_give_the_same_bits(dtype, hadamard, set_env):
    inputs = [normal(*shape) for shape in SIZES]
    # Scales of every exponent, subnormal and zero ones too, and many exact ties.
    inputs.append(normal(4096, 16) * torch.logspace(-9, 3, 4096)[:, None])
    inputs += [(normal(512, 64) * 8).round() / 4, torch.zeros(2, 32), normal(8, 32) * 1e-38]
    inputs = [x.to(dtype) for x in inputs]
    fused = [quantize_nvfp4(x.cuda(), hadamard, seed=5) for x in inputs]
    set_env(MOEB_DISABLE="fused_cast")
    for x, cast in zip(inputs, fused, strict=True):
        assert_same_bits(cast, quantize_nvfp4(x.cuda(), hadamard, seed=5))
        assert_same_bits(cast, quantize_nvfp4(x, hadamard, seed=5))


@pytest.mark.gpu
def test_the_fused_kernel_runs_where_it_can_and_steps_aside_elsewhere(set_env):
    def fuses(x):
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            cast = quantize_nvfp4(x)
            torch.cuda.synchronize()
        assert_same_bits(cast, quantize_nvfp4(x.cpu()))
        return any("moeb_nvfp4_cast" in event.name for event in trace.events())

    x = normal(64, 96).bfloat16().cuda()
    assert fuses(x) and fuses(x.T)
    assert not any(map(fuses, (x.float(), x[:, :40], x.flatten()[1:33])))
    set_env(MOEB_DISABLE="fused_cast")
    assert not fuses(x)


@both_forms
@pytest.mark.parametrize("device", DEVICES)
def test_zeros_no_rows_and_values_that_are_not_finite(device, hadamard):
    x = torch.zeros(4, 32, dtype=torch.bfloat16, device=device)
    assert not values_of(quantize_nvfp4(x, hadamard), 32).any()
    assert quantize_nvfp4(x[:0], hadamard).codes.shape == (0, 16)
    for bad in torch.nan, torch.inf:
        x[1, 3] = bad
        assert not quantize_nvfp4(x, hadamard).global_scale.isfinite()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(4, 16, dtype=torch.int32), "x is int32"),
        (torch.tensor(1.0), r"x is float32 \[\]"),
        ([1.0], "x is a list"),
        (torch.zeros(4, 24), "rows of 24; hadamard needs a multiple of 16"),
    ],
)
def test_a_wrong_input_is_named(x, message):
    with pytest.raises(ValueError, match=message):
        quantize_nvfp4(x, hadamard=True)


def dense_weights():
    return (normal(4, 128, 128) / 11).bfloat16(), (normal(4, 128, 64) / 8).bfloat16()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [*({"quant": quant} for quant in FORMATS), {"quant": "nvfp4", "hadamard": True}]
)
def test_a_layer_quantizes_dense_weights(device, options):
    config, (w13, w2) = MoEConfig(**SIZES_OF_A_LAYER, **options), dense_weights()
    layer, format = create_moe(config, "reference", device), get_format(config.quant)
    layer.load_weights(w13, w2, quantize=True)
    stored, expected = layer.state_dict(), format.quantize(config, w13, w2)
    assert_same_bits([stored[name] for name in expected], expected.values())
    for values, dense in zip(format.dequantize(config, stored, 3), (w13, w2), strict=True):
        assert relative_error(values.cpu(), dense[3]) < 0.15


def test_quantize_refuses_what_it_would_ignore_or_misread():
    layer = create_moe(MoEConfig(**SIZES_OF_A_LAYER, quant="nvfp4"), "reference", "cpu")
    layer.load_weights(*dense_weights(), quantize=True)
    with pytest.raises(ValueError, match="w2_scale is given, but quantize=True computes it"):
        layer.load_weights(*dense_weights(), w2_scale=layer.w2_scale, quantize=True)
    with pytest.raises(ValueError, match=r"w13 is uint8 .* expected bfloat16 \[4, 128, 128\]"):
        layer.load_weights(layer.w13, layer.w2, quantize=True)


def test_only_backends_that_rotate_activations_take_rotated_weights():
    config = MoEConfig(**SIZES_OF_A_LAYER, quant="nvfp4", hadamard=True)
    assert "Hadamard" in resolve(config, sm=90).rejections["densegemm"]
    with pytest.raises(ValueError, match="hadamard needs the quant nvfp4"):
        MoEConfig(**SIZES_OF_A_LAYER, hadamard=True)
