"""Every plan is right, and each fast path is taken until its switch is set."""

from itertools import pairwise

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from moe_backends import MoEConfig, available_backends
from moe_backends.backends import compiled
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.cutlass import CutlassMoE
from moe_backends.kernels.plan import GroupedPlan, Tile
from tests.support.case import captured
from tests.support.shapes import DENSE, GROUPED, SHAPES, Target, config_of, on

AUTO = [Target("auto", "fp8_block")]


@on("common", "experts_160", "one_expert", "experts_384", "narrow", targets=GROUPED + DENSE)
def test_both_ends_of_every_plan(case):
    limits = list(case.backend.plans(case.config))[:-1]
    case.check(case.inputs, *limits, *(limit + 1 for limit in limits))


@pytest.mark.parametrize("weight_rows", [128, 256])
@on("all_of_32", "common", targets=GROUPED[:1], worker="-operand")
def test_16_bit_weights_as_operand_b(new_case, monkeypatch, weight_rows):
    tile = Tile(weight_rows, (128,), weights_operand="B")
    plans = classmethod(lambda _, config: {UNLIMITED: GroupedPlan(config, tile, tile)})
    monkeypatch.setattr(CutlassMoE, "plans", plans)
    case = new_case()
    case.check(case.inputs, 3, 1100, 5000)


@pytest.mark.parametrize("blocks", [1, 7, 1000])
@on("common", "narrow", targets=GROUPED + DENSE)
def test_any_number_of_blocks_gives_the_same_bits(case, monkeypatch, blocks):
    batches = [case.inputs(tokens) for tokens in case.sizes(3, 300, 9000)]
    expected = [case.layer(*batch) for batch in batches]
    monkeypatch.setattr(compiled, "_multiprocessors", lambda device: blocks)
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
def test_fast_paths_are_on_by_default(new_case):
    case = new_case()
    dense, grouped = launches(case, 2), launches(case, 40)
    assert names(dense) == ["dense_up", "dense_down"]
    assert names(grouped) == ["route", "sort", "grouped_up", "grouped_down", "combine"]
    assert overlap(dense) and overlap(grouped)


@on("common", targets=AUTO, worker="-paths")
def test_switches_turn_fast_paths_off(new_case, set_env):
    set_env(MOEB_DISABLE="fused_routing,densegemm,dependent_launch")
    ours = [event for event in launches(new_case(), 2) if event.name.startswith("moeb_")]
    assert names(ours) == ["sort", "grouped_up", "grouped_down", "combine"]
    assert not overlap(ours)


@pytest.mark.parametrize("target", GROUPED, ids="-".join)
def test_small_tiles_serve_small_batches_until_switched_off(target, set_env):
    config = SHAPES["common"].model_copy(update={"quant": target.quant})
    plans = available_backends()[target.backend].plans
    first, *rest = plans(config).values()
    assert first.up_tile.tokens == first.down_tile.tokens == 32
    set_env(MOEB_DISABLE="small_tiles")
    assert list(plans(config).values()) == rest


@on("narrow", targets=GROUPED[::2], worker="-paths")
def test_narrow_experts_combine_in_the_down_projection_until_switched_off(new_case, set_env):
    assert names(launches(new_case(), 2000))[3:] == ["resident_down"]
    set_env(MOEB_DISABLE="resident_combine")
    assert names(launches(new_case(), 2000))[3:] == ["grouped_down", "combine"]


@pytest.mark.parametrize("target", GROUPED + DENSE, ids="-".join)
@pytest.mark.parametrize("shape", SHAPES)
def test_plans_cover_rising_token_counts_with_rising_scratch(shape, target):
    config, backend = config_of(shape, target), available_backends()[target.backend]
    limits = list(backend.plans(config))
    assert limits == sorted(limits) and limits[-1] == backend.MAX_TOKENS
    edges = sorted(limit + step for limit in limits[:-1] for step in (0, 1))
    sizes = [backend(config, 90).scratch_bytes(tokens) for tokens in edges]
    assert sizes == sorted(sizes)


def test_no_band_is_added_that_saves_no_scratch():
    config = MoEConfig(num_experts=32, top_k=8, hidden_size=1024, intermediate_size=512)
    assert CutlassMoE.plans(config)[UNLIMITED].bands == 2
