import pytest
import torch

from moe_backends import Weights, resolve
from moe_backends import runner as runner_module
from moe_backends.backends.base import UNLIMITED
from moe_backends.formats import get_format
from moe_backends.runner import Runner
from tests.support.fakes import SMALL, fake

Few = fake("few", 20, MAX_TOKENS=8, ROUTES_LOGITS=True, scratch_bytes=lambda _, n: 1000 * n)
Many = fake("many", 10, scratch_bytes=lambda _, n: 16 * n)
WEIGHTS = Weights(**get_format("none").random(SMALL, "cpu"))


@pytest.fixture
def runner(install):
    install(Few, Many)
    return Runner(SMALL, resolve(SMALL), None)


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def uint8(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def arguments(tokens=3, **changes):
    ids, shares = torch.zeros(tokens, 2, dtype=torch.int64), bf16(tokens, 2)
    usual = {"x": bf16(tokens, 32), "weights": WEIGHTS, "topk_ids": ids, "topk_weights": shares}
    return usual | changes


def logits(tokens=3, **changes):
    return {"topk_ids": None, "topk_weights": None, "logits": bf16(tokens, 4)} | changes


def test_each_backend_prepares_and_serves_its_own_span(runner):
    runner.prepare()
    for tokens in (0, 8, 9):
        runner.run(**arguments(tokens))
    few, many = runner.backends[Few], runner.backends[Many]
    assert (few.prepared, many.prepared) == ([range(1, 9)], [range(9, UNLIMITED + 1)])
    assert [(len(c.x), len(c.scratch)) for c in few.calls + many.calls] == [(8, 8000), (9, 144)]


def test_scratch_is_sized_for_the_hungriest_span(runner):
    sizes = [runner.max_scratch_bytes(tokens) for tokens in (0, 3, 100, 1000)]
    assert sizes == [0, 3000, 8000, 16000]


def test_a_backend_gets_packed_tensors_without_history(runner):
    x = bf16(3 * 32 + 1)[1:].view(3, 32)
    shares = bf16(2, 3).requires_grad_().t()
    runner.run(**arguments(x=x, topk_weights=shares))
    (call,) = runner.backends[Few].calls
    assert call.topk_weights.dtype is torch.float32
    for tensor in (call.x, call.out, call.topk_weights):
        assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.requires_grad


def test_packed_tensors_and_given_buffers_are_not_copied(runner):
    given = arguments(out=bf16(3, 32), scratch=uint8(3000))
    assert runner.run(**given) is given["out"]
    (call,) = runner.backends[Few].calls
    assert all(getattr(call, name) is given[name] for name in ("x", "topk_ids", "out", "scratch"))


@pytest.mark.parametrize(
    ("backend", "tokens", "disable", "fused"),
    [(Few, 3, "", True), (Few, 3, "fused_routing", False), (Many, 9, "", False)],
)
def test_who_routes(runner, set_env, backend, tokens, disable, fused):
    set_env(MOEB_DISABLE=disable)
    padding = torch.arange(tokens) == 1
    runner.run(**arguments(tokens, **logits(tokens), padding=padding))
    (call,) = runner.backends[backend].calls
    if fused:
        assert call.logits is not None and call.padding is padding and call.topk_ids is None
    else:
        assert call.logits is call.padding is None
        assert call.topk_ids[:2].tolist() == [[0, 1], [-1, -1]]


SHARED = uint8(4000)
INSIDE_SHARED = SHARED[2992:3184].view(torch.bfloat16).view(3, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": bf16(3, 31)}, r"x is bfloat16 \[3, 31\] on cpu, expected bfloat16 \[tokens, 32\]"),
        ({"x": bf16(1, 3, 32)}, r"x is bfloat16 \[1, 3, 32\]"),
        ({"x": bf16(3, 32).half()}, "x is float16 .* expected bfloat16"),
        ({"x": bf16(3, 32).to("meta")}, "x is .* on meta, expected .* on cpu"),
        ({"x": [1.0]}, "x is a list"),
        ({"topk_ids": None}, r"topk_ids is missing, expected int32 or int64 \[3, 2\]"),
        ({"topk_ids": bf16(3, 2)}, "topk_ids is bfloat16"),
        ({"topk_weights": bf16(3, 1)}, r"topk_weights is bfloat16 \[3, 1\]"),
        ({"topk_weights": uint8(3, 2)}, "topk_weights is uint8"),
        ({"padding": uint8(3).bool()}, "padding goes with logits"),
        ({"logits": bf16(3, 4)}, "not both"),
        (logits(logits=bf16(3, 5)), r"router_logits is bfloat16 \[3, 5\].* \[3, 4\]"),
        (logits(padding=uint8(3)), "padding is uint8 .* expected bool"),
        ({"out": bf16(4, 32)}, r"out is bfloat16 \[4, 32\]"),
        ({"out": bf16(32, 3).t()}, "out has strides"),
        ({"x": INSIDE_SHARED, "out": INSIDE_SHARED}, "out overlaps x"),
        ({"scratch": uint8(2999)}, r"scratch is uint8 \[2999\].* \[3000 or more\]"),
        ({"scratch": bf16(3000)}, "scratch is bfloat16"),
        ({"scratch": uint8(4000)[8:]}, "scratch is 8 bytes off"),
        ({"scratch": SHARED, "out": INSIDE_SHARED}, "scratch overlaps"),
        ({"scratch": SHARED, "x": INSIDE_SHARED}, "scratch overlaps"),
        ({"weights": WEIGHTS._replace(w13=None)}, "w13 is missing"),
        ({"weights": WEIGHTS._replace(w2=bf16(4, 16, 32).mT)}, "w2 has strides"),
        ({"weights": WEIGHTS._replace(w2=WEIGHTS.w2.to("meta"))}, "w2 is .* on meta"),
        ({"weights": WEIGHTS._replace(w2_bias=bf16(4, 32))}, "w2_bias is given"),
    ],
)
def test_a_wrong_tensor_never_reaches_a_backend(runner, changes, message):
    runner.run(**arguments(0))
    with pytest.raises(ValueError, match=message):
        runner.run(**arguments(**changes))
    assert not runner.backends[Few].calls


def test_kernels_never_get_weights_from_another_kind_of_device(install):
    install(fake("hopper", 10, SUPPORTED_SMS=frozenset({90})))
    with pytest.raises(ValueError, match="w13 is on cpu, expected a GPU of SM 90"):
        Runner(SMALL, resolve(SMALL, sm=90), 90).run(**arguments())


def test_the_same_weights_are_checked_once(runner, monkeypatch):
    checked = []
    monkeypatch.setattr(get_format("none"), "check", lambda *args: checked.append(args))
    runner.run(**arguments(3))
    runner.run(**arguments(9))
    assert len(checked) == 1


def test_remembered_token_counts_are_bounded(runner, monkeypatch):
    monkeypatch.setattr(runner_module, "_MAX_PLANS", 5)
    assert [runner.scratch_bytes(n) for n in range(9, 30)] == [16 * n for n in range(9, 30)]
    assert len(runner._plans) <= 5


def test_fp8_rows_go_only_with_ids_and_to_a_backend_that_takes_them(runner, monkeypatch):
    fp8 = {"x": bf16(3, 32).to(torch.float8_e4m3fn), "x_scale": torch.ones(3, 1)}
    with pytest.raises(ValueError, match="takes no FP8 rows"):
        runner.run(**arguments(**fp8))
    monkeypatch.setattr(Few, "TAKES_FP8_ROWS", True)
    refusals = {
        "x_scale goes with topk_ids": logits(3),
        "x is bfloat16": {"x": bf16(3, 32)},
        r"x_scale is float32 \[3, 2\]": {"x_scale": torch.ones(3, 2)},
    }
    for message, changes in refusals.items():
        with pytest.raises(ValueError, match=message):
            runner.run(**arguments(**fp8 | changes))
    assert runner.run(**arguments(**fp8)).dtype is torch.bfloat16
    assert runner.backends[Few].calls[-1].x_scale is fp8["x_scale"]
