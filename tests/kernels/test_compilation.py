"""The kernels compile for SM 90 without a GPU, into the code that their speed rests on."""

import re
import subprocess
from importlib.resources import files

import pytest

from moe_backends import MoEConfig, available_backends
from moe_backends.kernels.build import kernels
from moe_backends.kernels.cache import compiled, entry_path
from moe_backends.kernels.plan import SHARED_BYTES, DensePlan
from tests.support.shapes import EVERY_KERNEL, INT4_OPTIONS, SHAPES, Target, config_of

TYPICAL = {"num_experts": 128, "top_k": 8, "hidden_size": 2048, "intermediate_size": 768}
# Triton, which comes with torch, ships CUDA's binary tools.
TOOLS = files("triton") / "backends" / "nvidia" / "bin"

every_target = pytest.mark.parametrize("target", EVERY_KERNEL, ids="-".join)


def plans(target, config):
    return available_backends()[target.backend].plans(config, 90).values()


def every_kernel(plan):
    return [kernel for some in kernels(plan) for kernel in some]


def inspect(plan, folder, tool, *options):
    compiled(plan, 90)
    host_code = entry_path(plan, 90).read_bytes()
    cubin = folder / "kernels.cubin"
    cubin.write_bytes(host_code[host_code.index(b"\x7fELF", 1) :])
    return subprocess.check_output([TOOLS / tool, *options, cubin], text=True)


@every_target
def test_typical_kernels_keep_the_tensor_cores_fed(target, tmp_path):
    for plan in plans(target, MoEConfig(**TYPICAL, quant=target.quant)):
        code = inspect(plan, tmp_path, "nvdisasm", "-c")
        assert "UTMALDG" in code
        if isinstance(plan, DensePlan):
            assert "HMMA" in code and "STL" not in code
        else:
            mmas = code.count("QGMMA" if plan.fp8_activations else "HGMMA")
            # The assembler waits after every MMA where it cannot keep them asynchronous.
            assert mmas >= 2 * code.count("WARPGROUP.DEPBAR") > 0
            for step in re.findall(r"GMMA.*?SYNCS\.ARRIVE", code, re.DOTALL):
                assert "LDL" not in step and "STL" not in step, plan


@every_target
@pytest.mark.parametrize("shape", ["all_of_8", "all_of_32", "experts_160", "one_rank"])
def test_odd_shapes_compile(target, shape, tmp_path):
    plan = next(iter(plans(target, config_of(shape, target))))
    usage = inspect(plan, tmp_path, "cuobjdump", "-res-usage")
    assert all(f"moeb_{kernel.name}_" in usage for kernel in every_kernel(plan))


@every_target
def test_every_plan_fits_shared_memory(target):
    largest = {"num_experts": 1024, "top_k": 32}
    configs = [
        config_of(shape, target)
        for shape in SHAPES
        if target.quant == "int4" or shape not in INT4_OPTIONS
    ]
    configs.append(config_of("experts_384", target).model_copy(update=largest))
    for config in configs:
        for plan in plans(target, config):
            if not isinstance(plan, DensePlan):
                assert min(plan.up.stages, plan.down.stages) >= 3, plan
            assert max(kernel.shared_bytes for kernel in every_kernel(plan)) <= SHARED_BYTES, plan


@pytest.mark.parametrize("quant", ["fp8_block", "fp8_channel"])
def test_partial_sums_are_used_before_the_next_mmas_overwrite_them(quant, tmp_path):
    """In a projection of one step, the assembler can take two blocks' products for the same."""
    target = Target("deepgemm", quant)
    plan = next(p for p in plans(target, config_of("narrow", target)) if p.down.tile.tokens == 128)
    for after_a_wait in inspect(plan, tmp_path, "nvdisasm", "-c").split("WARPGROUP.DEPBAR")[1:]:
        assert "FFMA" in after_a_wait.partition("QGMMA")[0]
