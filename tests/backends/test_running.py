"""CUDA graphs, streams, torch.compile, reloaded weights and the MOEB_DISABLE switches."""

from typing import get_args

import pytest
import torch

from moe_backends import FallbackWarning, available_backends, create_moe
from moe_backends.arch import ADA, AMPERE
from moe_backends.resolution import Resolution
from moe_backends.runner import Runner
from moe_backends.settings import FastPath
from moe_backends.trials import self_check
from moe_backends.trials.inputs import random_weights
from moe_backends.trials.probe import Probe
from tests.support.case import captured
from tests.support.shapes import (
    CPU,
    DENSE,
    EVERY_FORMAT,
    EVERY_KERNEL,
    GPU_REFERENCE,
    GROUPED,
    Target,
    on,
)

AUTO = [Target("auto", "none"), Target("auto", "fp8_block")]


@on("common", targets=EVERY_FORMAT + GPU_REFERENCE)
def test_new_token_counts_are_captured_without_a_warm_up(case):
    case.layer(*case.inputs(2))
    for tokens in case.sizes(11, 77, 1500):
        case.check(case.inputs, tokens, call=captured(case.layer, *case.inputs(tokens)))
        replay = captured(case.layer.forward_logits, *case.logit_inputs(tokens))
        case.check_logits(case.logit_inputs, tokens, call=replay)


@on("common", targets=EVERY_KERNEL)
def test_no_call_compiles(new_case, monkeypatch):
    fresh = new_case()
    monkeypatch.setattr("cutlass.cute.compile", lambda *_, **__: pytest.fail("a call compiled"))
    # With a full cache, a late kernel would be loaded and not compiled.
    monkeypatch.setattr("moe_backends.backends.compiled.compiled", lambda *_: pytest.fail("loads"))
    fresh.check(fresh.inputs, 6, 23, 100, 333, 5000)


@on("common", targets=EVERY_FORMAT + GPU_REFERENCE)
def test_a_small_graph_survives_a_large_eager_call(case):
    inputs = case.inputs(4)
    case.layer(*inputs)
    replay = captured(case.layer, *inputs)
    before = replay(*inputs)
    case.check(case.inputs, 9000)
    torch.cuda.empty_cache()
    assert torch.equal(replay(*inputs), before)
    case.check(case.inputs, 4, call=replay)


@on("common", "one_rank", targets=EVERY_FORMAT + GPU_REFERENCE)
def test_a_replay_uses_reloaded_weights_and_moved_experts(case):
    for tokens in case.sizes(8, 600):
        inputs = case.logit_inputs(tokens)
        before = case.layer.forward_logits(*inputs)
        replay = captured(case.layer.forward_logits, *inputs)
        case.layer.load_weights(**case.random_weights())
        assert not torch.equal(replay(*inputs), before)
        case.check_logits(case.logit_inputs, tokens, call=replay)


@on("common", targets=EVERY_FORMAT)
def test_two_layers_on_two_streams_beside_one_that_fills_the_gpu(case, new_case):
    streams = torch.get_device_module(case.device)
    other = new_case()
    other.layer.load_weights(**other.random_weights())
    noise = case.randn(*[8192 if case.device.type == "cuda" else 8] * 2).bfloat16()
    filler = streams.Stream()
    for tokens in case.sizes(3, 900):
        jobs = [(each.layer, case.inputs(tokens), streams.Stream(), []) for each in (case, other)]
        streams.synchronize()
        for _ in range(10):
            with streams.stream(filler):
                noise @ noise
            for layer, inputs, stream, results in jobs:
                with streams.stream(stream):
                    results.append(layer(*inputs))
        streams.synchronize()
        for layer, inputs, _, results in jobs:
            expected = layer(*inputs)
            assert all(torch.equal(result, expected) for result in results)


@on("common")
def test_each_output_feeds_the_next_call(case):
    def chain(x, logits, wait=lambda: None):
        for _ in range(4):
            x = case.layer.forward_logits(x, logits)
            wait()
        return x

    for tokens in case.sizes(1, 32, 700):
        x, logits = case.logit_inputs(tokens)
        expected = chain(4 * x, logits, torch.get_device_module(case.device).synchronize)
        assert expected.any()
        assert torch.equal(captured(chain, x, logits)(4 * x, logits), expected)


@on("common", targets=EVERY_KERNEL)
def test_no_input_is_read_before_the_kernel_that_writes_it_has_ended(case):
    from tests.support.slow_copy import slow_copy

    for tokens in case.sizes(4, 32, 700):
        for call, inputs in case.both_calls(tokens):
            expected = call(*inputs)
            # One buffer for all inputs, so that the kernel just before ours writes every one.
            source = torch.cat([tensor.flatten().view(torch.uint8) for tensor in inputs])
            target = torch.zeros_like(source)
            parts = target.split([tensor.nbytes for tensor in inputs])
            late = [p.view(t.dtype).view(t.shape) for p, t in zip(parts, inputs, strict=True)]
            slow_copy[(1,)](source, target, len(source), NANOSECONDS=5_000_000, BLOCK=4096)
            assert torch.equal(call(*late), expected), tokens


def check_compiled(case, compiler):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend=compiler)
    def block(x, ids, shares, logits):
        return -case.layer(x, ids, shares), -case.layer.forward_logits(x, logits)

    for index, tokens in enumerate(case.sizes(9, 20, 700)):
        x, ids, shares = case.inputs(tokens)
        logits = case.logits(tokens)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            from_ids, from_logits = block(x, ids, shares, logits)
        assert torch.equal(from_ids, -case.layer(x, ids, shares))
        assert torch.equal(from_logits, -case.layer.forward_logits(x, logits))


@on("common")
def test_one_traced_graph_serves_every_token_count(case):
    check_compiled(case, "aot_eager")


@on("common", targets=GPU_REFERENCE, worker="-inductor")
def test_inductor(case):
    check_compiled(case, "inductor")


@pytest.mark.parametrize("switch", get_args(FastPath))
@on("common", targets=GROUPED + DENSE + CPU[:1], worker="-switches")
def test_each_switch_leaves_a_right_layer(new_case, switch, set_env):
    set_env(MOEB_DISABLE=switch)
    plain = new_case()
    plain.check(plain.inputs, 1, 20, 700)
    plain.check_logits(plain.logit_inputs, 1, 20, 700)


@on("common", targets=AUTO)
def test_auto_is_right_on_both_sides_of_each_handover(case):
    starts = [tokens.start for _, tokens in case.layer.resolution.spans[1:]]
    edges = [start - step for start in starts for step in (1, 0)]
    if not edges and case.sm in AMPERE | ADA:
        pytest.skip(f"{case.backend.name} serves every batch on SM {case.sm}")
    assert edges
    case.check(case.inputs, *edges)
    case.check_logits(case.logit_inputs, *edges)


@on("common", targets=[each for each in EVERY_KERNEL if each.backend == "cutlass"])
def test_the_fallback_for_a_backend_that_the_sm_lacks_is_checked_and_right(
    new_case, no_override, monkeypatch
):
    case = new_case()
    sms = {name: each.SUPPORTED_SMS for name, each in available_backends().items()}
    lacking = [name for name in sms if sms[name] and case.sm not in sms[name]]
    if not lacking:
        pytest.skip(f"SM {case.sm} has every backend; MOEB_PROFILE=80 lacks two")
    monkeypatch.setattr(self_check, "_checked", {})
    for name in lacking:
        with pytest.warns(FallbackWarning, match=f"{name} cannot.*SM {case.sm}") as caught:
            case.layer = create_moe(case.config, name)
        assert [each.category for each in caught].count(FallbackWarning) == 1
        assert list(self_check._checked.values()) == [{}]
        case.reset()
        case.check(case.inputs, 1, 700)


@on("common", targets=EVERY_KERNEL)
def test_the_autotuners_buffers_suit_each_kernel_at_a_few_tokens(case):
    plan = next(iter(case.backend.plans(case.config, case.sm).values()))
    runner = Runner(case.config, Resolution.of(case.backend, plan), case.sm)
    runner.prepare()
    weights = random_weights(case.config, case.device)
    for tokens in (1, 2, 3, 5):
        assert Probe(case.config, weights, tokens).fault(runner) is None
