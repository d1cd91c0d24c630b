"""Every plan is right, and each fast path is taken until its switch is set."""

from itertools import pairwise

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from moe_backends import MoEConfig, available_backends
from moe_backends.arch import device_sm, pick_device
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.cutlass import CutlassMoE
from moe_backends.backends.deepgemm import DeepGemmMoE
from moe_backends.kernels.plan import GroupedGemm, GroupedPlan, ResidentGemm, Tile
from moe_backends.kernels.projection import Projection
from moe_backends.tuning import lookup
from tests.support.case import captured
from tests.support.shapes import (
    DENSE,
    EVERY_KERNEL,
    GROUPED,
    INT4_OPTIONS,
    SHAPES,
    Target,
    config_of,
    on,
)

AUTO = [Target("auto", "fp8_block")]
hopper_only = pytest.mark.skipif(device_sm(pick_device()) != 90, reason="needs SM 90's kernels")


@on("common", "experts_160", "one_expert", "experts_384", "narrow", targets=EVERY_KERNEL)
def test_both_ends_of_every_plan(case):
    limits = list(case.backend.plans(case.config, case.sm))[:-1]
    case.check(case.inputs, *limits, *(limit + 1 for limit in limits))


def impose(monkeypatch, backend, up_tile, down_tile):
    def plans(_, config, sm):
        fp8 = backend.QUANTIZES_ACTIVATIONS
        up, down = (Projection(config, is_up, fp8) for is_up in (True, False))
        return {UNLIMITED: GroupedPlan(GroupedGemm(up, up_tile), GroupedGemm(down, down_tile))}

    monkeypatch.setattr(backend, "plans", classmethod(plans))


@on("all_of_32", "common", targets=GROUPED[:1], worker="-operand")
@hopper_only
def test_16_bit_weights_as_operand_b(new_case, monkeypatch):
    impose(monkeypatch, CutlassMoE, Tile(384, (128,), "B"), Tile(256, (128,), "B"))
    case = new_case()
    case.check(case.inputs, 3, 1100, 5000)


@pytest.mark.parametrize("blocks", [1, 132, 1000])
@on("common", "relu2", targets=[GROUPED[2], Target("deepgemm", "fp8_channel")], worker="-pairs")
@hopper_only
def test_pairs_of_blocks_on_both_sides_of_each_edge(new_case, monkeypatch, blocks):
    paired = Tile(256, (128, 144), "B", read_once=True, cluster=2)
    impose(monkeypatch, DeepGemmMoE, paired, Tile(256, (128,), "B"))
    case = new_case()
    case.impose_blocks(monkeypatch, blocks)

    def on_the_first_experts(tokens):
        x, ids, shares = case.inputs(tokens)
        return x, torch.arange(ids.shape[1], device=ids.device).expand_as(ids), shares

    edges = (1, 64, 128, 256, 272, 288, 512, 576, 3500)
    case.check(on_the_first_experts, *edges, *(edge + 1 for edge in edges))
    case.check(case.inputs, 2700)


@pytest.mark.parametrize("blocks", [1, 7, 1000])
@on("common", "narrow", targets=GROUPED + DENSE)
def test_any_number_of_blocks_gives_the_same_bits(case, monkeypatch, blocks):
    batches = [case.inputs(tokens) for tokens in case.sizes(3, 100, 300, 9000)]
    expected = [case.layer(*batch) for batch in batches]
    case.impose_blocks(monkeypatch, blocks)
    for batch, result in zip(batches, expected, strict=True):
        assert torch.equal(case.layer(*batch), result)


@on("narrow", targets=GROUPED[::2])
def test_resident_rows_give_the_same_bits_beside_other_work(case):
    busy, side = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream()
    for tokens in (1500, 5000, 9000, 25_000):
        case.check(case.inputs, tokens)
        case.check_logits(case.logit_inputs, tokens)
        x, ids, shares = case.inputs(tokens)
        ids[::3, 0], ids[1::2, 1] = -1, 7
        first = case.layer(x, ids, shares)
        case.assert_right(first, case.exact(x, ids, shares), tokens)
        for turn in range(30):
            # Other values in between, so that a stale band could not pass for a fresh one.
            case.layer(-x, ids, shares)
            if turn % 3 == 0:
                with torch.cuda.stream(side):
                    busy @ busy
            assert torch.equal(case.layer(x, ids, shares), first)
    torch.cuda.synchronize()


def launches(case, tokens):
    """The kernels of one call from logits, in the order that they started."""
    inputs = case.logit_inputs(tokens)
    replay = captured(case.layer.forward_logits, *inputs)
    replay(*inputs)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        replay(*inputs)
        torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type.name == "CUDA" and "Mem" not in e.name]
    return sorted(events, key=lambda event: event.time_range.start)


def names(events):
    return [event.name.removeprefix("moeb_").rpartition("_")[0] for event in events]


def overlap(events):
    return any(b.time_range.start < a.time_range.end for a, b in pairwise(events))


@on("common", targets=AUTO, worker="-paths")
@hopper_only
def test_fast_paths_are_on_by_default(new_case):
    case = new_case()
    dense, chained, apart = (launches(case, tokens) for tokens in (2, 40, 1000))
    assert names(dense) == ["dense_up", "dense_down"]
    assert names(chained) == ["sort", "grouped_chain"]
    assert names(apart) == ["route", "sort", "convert", "grouped_up", "grouped_down", "combine"]
    assert overlap(dense) and overlap(chained) and overlap(apart)


@on("common", targets=[Target("auto", "mxfp4")], worker="-paths")
def test_a_small_batch_converts_its_input_in_the_launch_that_sorts(new_case):
    assert names(launches(new_case(), 30)) == ["sort", "grouped_chain"]


@on("common", targets=AUTO, worker="-paths")
def test_switches_turn_fast_paths_off(new_case, set_env):
    set_env(MOEB_DISABLE="fused_routing,densegemm,dependent_launch,chained_launch")
    ours = [event for event in launches(new_case(), 2) if event.name.startswith("moeb_")]
    assert names(ours) == ["sort", "grouped_up", "grouped_down", "combine"]
    assert not overlap(ours)


@pytest.mark.parametrize("target", GROUPED, ids="-".join)
def test_small_tiles_serve_small_batches_until_switched_off(target, set_env):
    config = SHAPES["common"].model_copy(update={"quant": target.quant})
    plans = available_backends()[target.backend].plans
    first = next(iter(plans(config, 90).values()))
    assert first.up.tile.tokens == first.down.tile.tokens == 32
    set_env(MOEB_DISABLE="small_tiles")
    assert all(plan.up.tile.tokens > 32 for plan in plans(config, 90).values())


def plan_for(backend, tokens, *sizes, quant="fp8_block"):
    fields = ("num_experts", "top_k", "hidden_size", "intermediate_size")
    config = MoEConfig(**dict(zip(fields, sizes, strict=True)), quant=quant)
    return lookup.plan_for(backend.plans(config, 90), tokens)


def test_pairs_serve_experts_of_two_tiles_until_switched_off(set_env):
    assert plan_for(DeepGemmMoE, 8192, 256, 8, 7168, 256).up.tile.cluster == 2
    set_env(MOEB_DISABLE="paired_blocks")
    assert plan_for(DeepGemmMoE, 8192, 256, 8, 7168, 256).up.tile.cluster == 1


def test_the_cost_model_makes_the_choices_that_were_measured_best():
    assert plan_for(DeepGemmMoE, 8192, 128, 8, 2048, 768).up.tile.cluster == 1
    assert plan_for(DeepGemmMoE, 8192, 256, 8, 2048, 512).up.tile.tokens == 144
    assert plan_for(DeepGemmMoE, 8192, 512, 10, 4096, 128).up.tile.cluster == 2
    assert isinstance(plan_for(DeepGemmMoE, 2048, 512, 10, 4096, 128).down, ResidentGemm)
    assert plan_for(CutlassMoE, 8192, 128, 8, 4096, 192, quant="none").up.tile.weight_rows == 384
    assert plan_for(CutlassMoE, 8192, 8, 2, 4096, 7168, quant="none").up.tile.tokens == 192
    assert plan_for(CutlassMoE, 2048, 256, 6, 4096, 512, quant="mxfp4").up.tile.tokens == 96
    assert plan_for(CutlassMoE, 8192, 256, 6, 4096, 512, quant="mxfp4").up.tile.tokens == 128


@on("narrow", targets=GROUPED[::2], worker="-paths")
@hopper_only
def test_narrow_experts_combine_in_the_down_projection_until_switched_off(new_case, set_env):
    assert names(launches(new_case(), 2000))[-2:] == ["grouped_up", "resident_down"]
    set_env(MOEB_DISABLE="resident_combine")
    assert names(launches(new_case(), 2000))[-2:] == ["grouped_down", "combine"]


@pytest.mark.parametrize("target", EVERY_KERNEL, ids="-".join)
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape not in INT4_OPTIONS])
def test_plans_cover_rising_token_counts_with_rising_scratch(shape, target):
    config, backend = config_of(shape, target), available_backends()[target.backend]
    limits = list(backend.plans(config, 90))
    assert limits == sorted(limits) and limits[-1] == backend.MAX_TOKENS
    edges = sorted(limit + step for limit in limits[:-1] for step in (0, 1))
    sizes = list(map(backend(config, 90).scratch_bytes, edges))
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("hidden", [256, 1024, 1280, 2880])
def test_no_band_is_empty(hidden):
    down = plan_for(CutlassMoE, 8192, 32, 8, hidden, 1024, quant="none").down
    assert (down.bands - 1) * down.band_tiles < down.tiles <= down.bands * down.band_tiles
