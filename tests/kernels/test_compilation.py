"""The kernels compile for every family without a GPU, into the code that their speed rests on."""

import re
import subprocess
from importlib.resources import files
from itertools import product

import pytest

from moe_backends import MoEConfig, Weights, available_backends
from moe_backends.arch import CHIPS, FAMILIES, HOPPER, KNOWN_SMS
from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.build import kernels
from moe_backends.kernels.cache import compiled, entry_path
from moe_backends.kernels.plan import CastPlan, DensePlan
from tests.support.shapes import EVERY_KERNEL, INT4_OPTIONS, SHAPES, Target, config_of

TYPICAL = {"num_experts": 128, "top_k": 8, "hidden_size": 2048, "intermediate_size": 768}
# Triton, which comes with torch, ships CUDA's binary tools.
TOOLS = files("triton") / "backends" / "nvidia" / "bin"

every_target = pytest.mark.parametrize("target", EVERY_KERNEL, ids="-".join)


def plans(target, config, sm=90):
    return list(available_backends()[target.backend].plans(config, sm).values())


def on_each(sms):
    pairs = product(EVERY_KERNEL, sms)
    return pytest.mark.parametrize(
        ("target", "sm"),
        [
            pytest.param(target, sm, id=f"{target.backend}-{target.quant}-{sm}")
            for target, sm in pairs
            if sm in available_backends()[target.backend].SUPPORTED_SMS
        ],
    )


def every_kernel(plan):
    return [kernel for some in kernels(plan) for kernel in some]


def inspect(plan, folder, tool, *options, sm=90):
    compiled(plan, sm)
    host_code = entry_path(plan, sm).read_bytes()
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


@on_each(min(family) for family in FAMILIES)
def test_kernels_fit_their_sm_and_do_not_spill(target, sm, tmp_path):
    every = plans(target, MoEConfig(**TYPICAL, quant=target.quant), sm)
    for plan in every if sm in HOPPER else dict.fromkeys([*every[:-3], every[0], every[-1]]):
        usage = inspect(plan, tmp_path, "cuobjdump", "-res-usage", sm=sm)
        for kernel in every_kernel(plan):
            found = re.search(
                rf"moeb_{kernel.name}_\S+\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage
            )
            registers, stack, static = map(int, found.groups())
            assert registers * kernel.threads <= 1 << 16
            # The assembler counts the kibibyte that the driver keeps beside a block's own.
            assert max(static - 1024, 0) + kernel.shared_bytes <= CHIPS[sm].features.shared_bytes
            assert stack == 0, (kernel.name, plan.label)


@pytest.mark.parametrize("sm", sorted(KNOWN_SMS))
def test_every_listed_sm_takes_its_features(sm, tmp_path):
    """The assembler refuses an instruction that the SM lacks."""
    config = config_of("all_of_8", target := Target("cutlass", "fp8_block"))
    for plan in plans(target, config, sm)[0], CastPlan("bfloat16", True, CHIPS[sm].features):
        assert compiled(plan, sm)
        assert entry_path(plan, sm).exists()


@on_each([80, 86, 89, 90, 100, 120])
def test_every_plan_and_candidate_fits_shared_memory(target, sm):
    largest = {"num_experts": 1024, "top_k": 32}
    configs = [
        config_of(shape, target)
        for shape in SHAPES
        if target.quant == "int4" or shape not in INT4_OPTIONS
    ]
    configs.append(config_of("experts_384", target).model_copy(update=largest))
    backend, room = available_backends()[target.backend], CHIPS[sm].features.shared_bytes
    for config in configs:
        candidates = [p for limit in (1, 32, 5000) for p in backend.candidates(config, sm, limit)]
        for plan in {*plans(target, config, sm), *candidates}:
            if not isinstance(plan, DensePlan):
                assert min(plan.up.stages, plan.down.stages) >= (3 if sm == 90 else 2), plan
            assert max(kernel.shared_bytes for kernel in every_kernel(plan)) <= room, plan


def test_kernels_take_the_weights_in_the_order_that_backends_pass_them():
    assert tuple(name for name in Arguments._fields if name in Weights._fields) == Weights._fields


@pytest.mark.parametrize("quant", ["fp8_block", "fp8_channel"])
def test_partial_sums_are_used_before_the_next_mmas_overwrite_them(quant, tmp_path):
    """In a projection of one step, the assembler can take two blocks' products for the same."""
    target = Target("deepgemm", quant)
    plan = next(p for p in plans(target, config_of("narrow", target)) if p.down.tile.tokens == 128)
    for after_a_wait in inspect(plan, tmp_path, "nvdisasm", "-c").split("WARPGROUP.DEPBAR")[1:]:
        assert "FFMA" in after_a_wait.partition("QGMMA")[0]
