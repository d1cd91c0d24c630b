"""Extreme values, stale memory, and the same bits every time."""

import torch

from moe_backends.arch import device_sm
from moe_backends.layer import Runner
from tests.support.case import captured
from tests.support.shapes import EVERY_FORMAT, GROUPED, on

TOKENS = (1, 32, 700)


@on("common", targets=EVERY_FORMAT)
def test_zero_tokens_and_zero_groups(case):
    def with_zeros(tokens):
        x, ids, shares = case.inputs(tokens)
        x[:, : min(128, x.shape[1] // 2)] = 0
        x[case.randn(tokens) > 0.5] = 0
        return x, ids, shares

    case.check(with_zeros, *TOKENS)


@on("common", targets=EVERY_FORMAT)
def test_huge_rows_beside_tiny_rows(case):
    def scaled_rows(tokens):
        x, ids, shares = case.inputs(tokens)
        return x * torch.where(case.randn(tokens, 1) > 0, 1e4, 1e-4).to(x.dtype), ids, shares

    case.check(scaled_rows, *TOKENS)


@on("common", targets=EVERY_FORMAT)
def test_huge_values_beside_tiny_values(case):
    def scaled_values(tokens):
        x, ids, shares = case.inputs(tokens)
        return x * torch.where(case.randn(*x.shape) > 0, 1e4, 1e-4).to(x.dtype), ids, shares

    case.check(scaled_values, *TOKENS)


@on("common", targets=EVERY_FORMAT)
def test_gate_and_up_of_very_different_sizes(case):
    config = case.config
    experts = range(config.num_experts)
    dense = [case.format.dequantize(config, case.weights, expert) for expert in experts]
    w13, w2 = map(torch.stack, zip(*dense, strict=True))
    w13[:, config.intermediate_size :] *= 0.0037
    case.layer.load_weights(**case.format.quantize(config, w13, w2 * 91))
    case.check(case.inputs, *TOKENS)


@on("common", "experts_160", "one_rank", targets=EVERY_FORMAT)
def test_stale_scratch_changes_nothing_and_nothing_is_written_outside(case):
    runner = Runner(case.config, case.layer.resolution, device_sm(case.device))
    runner.prepare()
    guard = 4096
    for tokens in case.sizes(1, 5, 32, 129, 700):
        x, ids, shares = case.inputs(tokens)
        logits = case.logits(tokens)
        for route in ({"topk_ids": ids, "topk_weights": shares}, {"logits": logits}):
            expected = runner.run(x, case.weights, **route)
            # 0xFF is a NaN in every floating type and -1 as a count; 0x7F is a large count.
            for stale in (0x00, 0x7F, 0xFF):
                buffers = [
                    torch.full((size + 2 * guard,), stale, dtype=torch.uint8, device=case.device)
                    for size in (x.nbytes, runner.scratch_bytes(tokens))
                ]
                out, scratch = (buffer[guard:-guard] for buffer in buffers)
                out = out.view(x.dtype).view(x.shape)
                runner.run(x, case.weights, **route, out=out, scratch=scratch)
                assert torch.equal(out, expected), (tokens, stale)
                for buffer in buffers:
                    assert (buffer[:guard] == stale).all() and (buffer[-guard:] == stale).all()


@on("common", targets=EVERY_FORMAT)
def test_the_same_bits_eager_and_replayed_beside_other_work(case):
    streams = torch.get_device_module(case.device)
    side, noise = streams.Stream(), case.randn(*[2048 if case.device.type == "cuda" else 8] * 2)
    repeats = 100 if case.device.type == "cuda" else 2
    for tokens in case.sizes(4, 700):
        for call, inputs in case.both_calls(tokens):
            first, replay = call(*inputs), captured(call, *inputs)
            changed = first.new_zeros((), dtype=torch.bool)
            for _ in range(repeats):
                with streams.stream(side):
                    noise @ noise
                changed |= (call(*inputs) != first).any() | (replay(*inputs) != first).any()
            assert not changed, tokens
    streams.synchronize()


@on("all_of_8", "all_of_32", targets=GROUPED[2:])
def test_small_blocks_that_repeat_the_scales_of_larger_ones(case):
    """As in a shard. The last experts keep scales of their own, so steps of both kinds occur."""
    repeats = 128 // case.config.scale_block
    for scales in case.layer.w13_scale[:-2], case.layer.w2_scale[:-2]:
        scales.copy_(scales[..., ::repeats].repeat_interleave(repeats, -1)[..., : scales.shape[-1]])
    case.check(case.inputs, 5, 200, 700)
