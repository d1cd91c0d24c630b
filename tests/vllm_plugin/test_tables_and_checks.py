"""Tuned tables, and the check at load, on a pretended GPU."""

import pytest

from moe_backends import UnsupportedError, available_backends, factory
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.cutlass import CutlassMoE
from moe_backends.formats import relative_error
from moe_backends.routing import route
from moe_backends.runner import Runner
from moe_backends.trials import self_check
from moe_backends.trials.self_check import wrong_backends
from moe_backends.tuning.table import Choice, Key, Range, Table
from moe_backends.vllm_plugin import ranks, selection
from tests.vllm_plugin.engine import BF16, ROUTINGS, batch, build, error_limit, router_options
from tests.vllm_plugin.ranks import each_rank

GPU = "Some GPU"
SMALL = BF16.model_copy(update={"num_experts": 7, "hidden_size": 64, "intermediate_size": 32})
UNNORMALIZED = ROUTINGS["softmax_unnormalized"]


@pytest.fixture
def pretend_gpu(monkeypatch, set_env, tmp_path):
    set_env(MOEB_TABLE_DIR=str(tmp_path))
    for module in (factory, ranks):
        monkeypatch.setattr(module, "gpu_name", lambda sm: GPU)
    return lambda sm: monkeypatch.setattr(selection, "device_sm", lambda device: sm)


def uneven_ranks(**options):
    configs = each_rank(2, "moeb", enable_expert_parallel=True)
    return [build(each, SMALL, tp_size=2, **options) for each in configs]


def share(experts):
    return SMALL.model_copy(update={"num_experts": experts, "num_global_experts": 7})


def write_table(folder, config, place):
    """It gives all batches to one of `cutlass`'s candidates."""
    key = Key.of(config, 90, GPU)
    plan = CutlassMoE.candidates(config, 90, UNLIMITED)[place]
    choice = Choice(backend="cutlass", plan=plan.label, microseconds=1)
    Table(version=1, key=key, ranges=(Range(last=None, choices=(choice,)),)).write(
        folder / key.file_name
    )
    return plan.label


@pytest.mark.parametrize("tuned_shares", [(4, 3), (4,)])
def test_each_rank_gets_the_plans_of_its_own_table_with_its_own_routing(
    logged, monkeypatch, pretend_gpu, tmp_path, tuned_shares
):
    pretend_gpu(90)
    monkeypatch.setattr(Runner, "prepare", lambda self: None)
    labels = {count: [write_table(tmp_path, share(count), count)] for count in tuned_shares}
    for layer in uneven_ranks(**router_options(UNNORMALIZED)):
        runner = layer.finish_loading().method.served.runner
        assert runner.config.routing == UNNORMALIZED
        assert {plan.config for plan in runner.backends[CutlassMoE]._plans} == {runner.config}
        tuned = runner.resolution.tuned.get(CutlassMoE, {}).values()
        assert [plan.label for plan in tuned] == labels.get(runner.config.num_experts, [])
    assert not logged("WARNING")


@pytest.mark.filterwarnings("error::moe_backends.errors.TableWarning")
@pytest.mark.parametrize("experts", [4, 3])
def test_a_damaged_table_is_one_warning_in_vllms_log(logged, pretend_gpu, tmp_path, experts):
    pretend_gpu(90)
    (tmp_path / Key.of(share(experts), 90, GPU).file_name).write_text("{")
    assert all(layer.is_ours for layer in uneven_ranks())
    (warning,) = logged("WARNING")
    assert "is not used, and the cost model chooses" in warning


@pytest.fixture
def spoil(cuda_platform, kernels, monkeypatch, pretend_gpu):
    """On an SM that needs the check, makes a backend wrong for some configs."""
    pretend_gpu(120)
    monkeypatch.setattr(self_check, "wrong_backends", wrong_backends)
    monkeypatch.setattr(self_check, "_checked", {})

    def spoil(name, is_affected):
        backend = available_backends()[name]
        right = backend.run

        def run(self, call):
            right(self, call)
            if self.name == name and is_affected(self.config):
                call.out.neg_()

        monkeypatch.setattr(backend, "run", run)

    return spoil


def test_a_wrong_backend_gives_way_to_another_of_ours(logged, spoil):
    spoil("small", lambda config: True)
    assert {each.method.served.resolution.describe() for each in uneven_ranks()} == {"grouped"}
    (warning,) = logged("WARNING")
    assert "small: it failed its check on SM 120" in warning


@pytest.mark.parametrize("experts", [4, 3])
def test_all_ranks_go_to_vllm_if_one_share_is_wrong(logged, spoil, experts):
    spoil("grouped", lambda config: config.num_experts == experts)
    assert not any(layer.is_ours for layer in uneven_ranks())
    (warning,) = logged("WARNING")
    assert "vLLM's own kernels" in warning and "grouped: it failed its check" in warning


def test_vllm_routes_if_only_fused_routing_is_wrong(logged, set_env, spoil):
    spoil("grouped", lambda config: config.routing == UNNORMALIZED)
    options = router_options(UNNORMALIZED)
    layers = [build(config=SMALL, **options).load() for _ in range(2)]
    assert not any(layer.method.is_monolithic for layer in layers)
    (warning,) = logged("WARNING")
    assert "vLLM routes in our place: grouped: it failed its check" in warning

    layer, (x, logits) = layers[0], batch(12, SMALL)
    ids, shares = route(SMALL, logits)
    result = layer.method.apply(layer.experts, x, shares, ids, None, None)
    assert relative_error(result, layer.exact(x, ids, shares)) < error_limit(layer, 12)

    set_env(MOEB_STRICT="1")
    with pytest.raises(UnsupportedError, match=r"MOEB_STRICT.*failed its check"):
        build(config=SMALL, **options).load()
