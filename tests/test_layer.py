import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_backends import create_moe
from moe_backends.formats import FORMATS
from tests.support.case import Case
from tests.support.fakes import SMALL, fake, small

CONFIG = small(quant="fp8_block", num_global_experts=6, bias=True)


@pytest.fixture
def case():
    return Case(CONFIG, "reference", "cpu")


def unloaded():
    return create_moe(CONFIG, "reference", "cpu")


def test_a_call_before_loading_says_so(case):
    with pytest.raises(RuntimeError, match="load_weights"):
        unloaded()(*case.inputs(2))
    with pytest.raises(RuntimeError, match="load_weights"):
        unloaded().forward_logits(*case.logit_inputs(2))


def test_kernels_are_prepared_when_the_layer_is_built(install):
    backend = fake("only", 10)
    install(backend)
    assert len(create_moe(SMALL, device="cpu")._runner.backends[backend].prepared) == 1


def test_loading_copies_in_place(case):
    addresses = [tensor.data_ptr() for tensor in case.layer.buffers()]
    weights, inputs = case.random_weights(), case.inputs(9)
    case.layer.load_weights(**weights)
    expected = case.layer(*inputs)
    weights["w2_scale"].zero_()
    assert [tensor.data_ptr() for tensor in case.layer.buffers()] == addresses
    assert expected.any() and torch.equal(case.layer(*inputs), expected)


def test_a_layer_built_in_inference_mode_loads_outside_it(case):
    with torch.inference_mode():
        layer = unloaded()
    layer.load_weights(*case.weights)
    case.check(case.inputs, 9, call=layer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w2_scale": None}, r"w2_scale is missing, expected float32 \[4, 1, 1\]"),
        ({"w2": torch.zeros(4, 32, 16)}, "w2 is float32 .* expected float8_e4m3fn"),
        ({"w2_scale": torch.ones(1, 1, 1)}, r"w2_scale is float32 \[1, 1, 1\]"),
        ({"correction_bias": torch.zeros(6)}, "correction_bias is given"),
        ({"expert_map": torch.arange(6).int()}, "expert_map holds 4, expected -1 to 3"),
        ({"expert_map": torch.full((6,), -2).int()}, "expert_map holds -2"),
    ],
)
def test_a_refused_load_changes_nothing(case, changes, message):
    inputs = case.inputs(9)
    before = case.layer(*inputs)
    with pytest.raises(ValueError, match=message):
        case.layer.load_weights(**case.random_weights() | changes)
    if "correction_bias" not in changes:
        with pytest.raises(ValueError, match=message):
            case.layer.load_state_dict(case.random_weights() | changes)
    assert torch.equal(case.layer(*inputs), before)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip_inside_a_model(case, assign):
    model = torch.nn.Sequential(unloaded())
    model.load_state_dict(torch.nn.Sequential(case.layer).state_dict(), assign=assign)
    case.check(case.inputs, 9, call=model[0])


def test_part_of_a_state_dict_updates_only_a_loaded_layer(case):
    part = {"w2_bias": torch.ones(4, 32, dtype=torch.bfloat16)}
    case.layer.load_state_dict(part, strict=False)
    assert case.layer.w2_bias.eq(1).all()
    with pytest.raises(ValueError, match="w13 is missing"):
        unloaded().load_state_dict(part, strict=False)


def test_a_copy_has_weights_of_its_own(case):
    inputs = case.inputs(9)
    expected, twin = case.layer(*inputs), copy.deepcopy(case.layer)
    case.layer.load_weights(**case.random_weights())
    assert torch.equal(twin(*inputs), expected)


def test_a_layer_survives_pickling():
    case = Case(SMALL, "reference", "cpu")
    case.check(case.inputs, 9, call=pickle.loads(pickle.dumps(case.layer)))


def test_a_dropped_layer_frees_its_weights(case):
    case.layer(*case.inputs(2))
    w13 = weakref.ref(case.layer.w13)
    del case.layer
    gc.collect()
    assert w13() is None


def test_moving_or_casting_is_refused(case):
    assert case.layer.to("cpu") is case.layer
    for target in ("meta", torch.float16):
        with pytest.raises(RuntimeError, match="create_moe again"):
            torch.nn.Sequential(case.layer).to(target)


def test_asking_for_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="finds no GPU"):
        create_moe(SMALL, device="cuda")


def test_layers_of_one_shape_share_compiled_code_but_not_weights(case):
    other = unloaded()
    other.load_weights(**case.random_weights())
    inputs = case.inputs(5)
    torch.compiler.reset()
    call = torch.compile(lambda layer: layer(*inputs), fullgraph=True, backend="aot_eager")
    assert torch.equal(call(case.layer), case.layer(*inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(call(other), other(*inputs))


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.builds(
        small,
        num_experts=st.integers(2, 9),
        hidden_size=st.integers(8, 70),
        intermediate_size=st.integers(1, 70),
        quant=st.sampled_from(list(FORMATS)),
        scale_block=st.sampled_from([32, 64]),
        activation=st.sampled_from(["swiglu", "geglu", "relu2"]),
        bias=st.booleans(),
    ),
    st.integers(1, 20),
)
def test_a_tokens_output_does_not_depend_on_its_batch(config, tokens):
    case = Case(config, "reference", "cpu")
    x, logits = case.logit_inputs(tokens)
    alone = [case.layer.forward_logits(x[[row]], logits[[row]]) for row in range(tokens)]
    case.assert_right(torch.cat(alone), case.exact_from_logits(x, logits), tokens)
