import subprocess
import sys
import warnings
from itertools import pairwise
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_backends import (
    FallbackWarning,
    MoEConfig,
    UnsupportedError,
    available_backends,
    create_moe,
    factory,
    resolve,
    use_backend,
)
from moe_backends.arch import FAMILIES, KNOWN_SMS
from moe_backends.backends.base import LAST_RESORT, UNLIMITED
from moe_backends.backends.reference import ReferenceMoE
from moe_backends.config import QuantMode
from moe_backends.errors import OverrideError
from moe_backends.factory import current_override, select
from moe_backends.formats import FORMATS
from tests.support.fakes import SMALL, fake

pytestmark = pytest.mark.usefixtures("no_override")

REQUESTS = ["auto", "cutlass", "deepgemm", "densegemm", "reference"]
UNKNOWN_SMS = [75, 130, 200]
HOPPER_ONLY = frozenset({90})


def layer(**changes):
    sizes = {"num_experts": 128, "top_k": 8, "hidden_size": 2048, "intermediate_size": 768}
    return MoEConfig(**sizes | changes)


def names(resolution):
    return [backend.name for backend, _ in resolution.spans]


def assert_valid(resolution, config, sm):
    counts = [tokens for _, tokens in resolution.spans]
    assert counts[0].start == 1 and counts[-1][-1] == UNLIMITED
    assert all(low.stop == high.start for low, high in pairwise(counts))
    for backend, tokens in resolution.spans:
        assert backend.rejection(config, sm) is None
        assert tokens[-1] <= backend.MAX_TOKENS
        assert resolution.backend_for(tokens[0]) is resolution.backend_for(tokens[-1]) is backend


@pytest.mark.parametrize("quant", FORMATS)
@pytest.mark.parametrize("name", REQUESTS)
def test_every_request_on_every_sm_gets_a_valid_backend_and_at_most_one_warning(name, quant):
    config = layer(quant=quant)
    for sm in [None, *KNOWN_SMS, *UNKNOWN_SMS]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resolution = resolve(config, name, sm)
            assert not caught
            assert select(config, name, sm) == resolution
        assert_valid(resolution, config, sm)

        if name == "auto":
            falls_back = sm is not None and "reference" in names(resolution)
        else:
            reason = available_backends()[name].rejection(config, sm)
            falls_back = reason is not None
            assert resolution.rejections == ({name: reason} if falls_back else {})
            assert (resolution.backend_for(1).name == name) != falls_back
        assert [each.category for each in caught] == [FallbackWarning] * falls_back
        if falls_back:
            for part in (name, *resolution.rejections.values(), *names(resolution)):
                assert part in str(caught[0].message)
            with pytest.raises(UnsupportedError, match="strict"):
                select(config, name, sm, strict=True)


def test_a_format_that_nothing_runs_is_an_error_with_every_reason(install):
    config, backends = layer(quant="int4"), [fake("first", 20), fake("second", 10)]
    install(*backends)
    for name in "auto", "first", "second":
        with pytest.raises(UnsupportedError) as raised:
            resolve(config, name, 90)
        for backend in backends:
            assert f"{backend.name}: {backend.rejection(config, 90)}" in str(raised.value)


def test_the_reference_runs_every_format():
    assert set(FORMATS) == set(get_args(QuantMode)) == ReferenceMoE.SUPPORTED_QUANT_MODES


@pytest.mark.parametrize("quant", ["none", "fp8_block"])
def test_hopper_runs_on_kernels_alone(quant):
    assert "reference" not in names(resolve(layer(quant=quant), sm=90))


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@pytest.mark.parametrize("quant", FORMATS)
def test_members_of_a_family_get_the_same_choice(family, quant):
    for name in REQUESTS:
        assert len({resolve(layer(quant=quant), name, sm).spans for sm in family}) == 1


@pytest.mark.parametrize("sm", UNKNOWN_SMS)
def test_an_unlisted_sm_gets_the_reference_and_a_warning(sm):
    with pytest.warns(FallbackWarning, match=f"SM {sm} is not in"):
        assert names(select(layer(), "auto", sm)) == ["reference"]


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ({"swiglu_limit": 7}, "clamp"),
        ({"swiglu_alpha": 1.702}, "alpha"),
        ({"swiglu_beta": 1}, "beta"),
        ({"activation": "situ"}, "situ"),
        ({"quant": "int4", "group_size": 128}, "group size of 128"),
        ({"quant": "int4", "zero_points": True}, "zero point"),
        ({"quant": "int4", "scale_dtype": "float16"}, "float16 scale in a bfloat16 layer"),
        ({"bias": True}, "bias"),
        ({"activation": "relu2"}, "relu2"),
        ({"router_weight_on_input": True}, "router weight"),
    ],
)
def test_an_option_is_refused_unless_a_backend_says_it_has_it(install, option, reason):
    install(fake("plain", 10, SUPPORTED_QUANT_MODES=frozenset(FORMATS)), ReferenceMoE)
    resolution = resolve(layer(**option), "plain", 90)
    assert reason in resolution.rejections["plain"]
    assert names(resolution) == ["reference"]


def test_layers_of_one_model_are_resolved_alone():
    fp8, bf16 = layer(quant="fp8_block"), layer()
    chosen = [resolve(each, "deepgemm", 90).backend_for(4096).name for each in (fp8, bf16, fp8)]
    assert chosen == ["deepgemm", "cutlass", "deepgemm"]


@pytest.mark.parametrize("spelling", ["DeepGEMM", "deep_gemm", "Deep-Gemm"])
def test_names_ignore_case_and_separators(spelling):
    assert resolve(layer(quant="fp8_block"), spelling, 90).backend_for(1).name == "deepgemm"


def test_a_misspelt_backend_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'cutlas'.*auto, cutlass, deepgemm, densegemm"):
        resolve(SMALL, "cutlas")


@pytest.fixture
def ladder(install):
    install(
        fake("densegemm", 30, range(1, 9), MAX_TOKENS=32, SUPPORTED_SMS=HOPPER_ONLY),
        fake("wide", 20, range(512, UNLIMITED + 1), SUPPORTED_SMS=frozenset({90, 100})),
        fake("middle", 10, SUPPORTED_SMS=HOPPER_ONLY),
        fake("shy", None, MAX_TOKENS=1),
        ReferenceMoE,
    )


@pytest.mark.parametrize(
    ("name", "sm", "description"),
    [
        ("auto", 90, "densegemm up to 8 tokens, middle up to 511, then wide"),
        ("auto", 100, "wide"),
        ("auto", None, "reference"),
        ("densegemm", 90, "densegemm up to 32 tokens, middle up to 511, then wide"),
        ("middle", 90, "middle"),
        ("shy", 100, "shy up to 1 token, then wide"),
        ("reference", 90, "reference"),
    ],
)
def test_spans_without_a_warning(ladder, name, sm, description):
    resolution = resolve(SMALL, name, sm)
    assert (resolution.describe(), resolution.fallback_message) == (description, None)


def test_a_disabled_backend_runs_only_when_named(ladder, set_env):
    set_env(MOEB_DISABLE="densegemm")
    assert names(resolve(SMALL, "auto", 90)) == ["middle", "wide"]
    assert "MOEB_DISABLE" in resolve(SMALL, "auto", 90).rejections["densegemm"]
    assert names(resolve(SMALL, "densegemm", 90))[0] == "densegemm"


def test_large_batches_with_no_backend_are_an_error_up_front(install):
    install(fake("short", 10, MAX_TOKENS=32))
    with pytest.raises(UnsupportedError, match="above 32 tokens"):
        resolve(SMALL)


_COUNTS = st.integers(0, 40)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.tuples(_COUNTS, _COUNTS, st.integers(1, 40) | st.just(UNLIMITED)), max_size=4))
def test_spans_follow_the_rule_for_any_set_of_backends(claims):
    kernels = [
        fake(f"kernel{rank}", 100 - rank, range(start, stop), MAX_TOKENS=limit)
        for rank, (start, stop, limit) in enumerate(claims)
    ]
    last = fake("last", LAST_RESORT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factory, "available_backends", lambda: {b.name: b for b in [last, *kernels]})
        resolution = resolve(SMALL, sm=90)
    assert_valid(resolution, SMALL, 90)
    assert (resolution.fallback_message is not None) == ("last" in names(resolution))
    for tokens in range(1, 45):
        able = [each for each in kernels if tokens <= each.MAX_TOKENS]
        keen = [each for each in able if tokens in each.best_tokens(SMALL)]
        assert resolution.backend_for(tokens) is [*keen, *able, last][0]


def test_create_moe_warns_once_at_the_callers_line():
    with pytest.warns(FallbackWarning, match="cutlass.*the CPU.*reference") as caught:
        moe = create_moe(SMALL, "cutlass", "cpu")
    assert [each.filename for each in caught] == [__file__]
    assert names(moe.resolution) == ["reference"]
    with pytest.raises(UnsupportedError, match="the CPU"):
        create_moe(SMALL, "cutlass", "cpu", strict=True)


def test_an_override_allows_no_fallback_and_no_handover(ladder):
    with use_backend("Dense_Gemm"):
        resolution = select(SMALL, "auto", 90)
        with pytest.raises(OverrideError, match="SM 100"):
            select(SMALL, "auto", 100)
        with pytest.raises(OverrideError, match="SM 100"):
            select(SMALL, "middle", 100)
    assert resolution.describe() == "densegemm up to 32 tokens"
    with pytest.raises(OverrideError, match="at most 32 tokens, not 33"):
        resolution.backend_for(33)


def test_an_override_leaves_a_named_backend_and_resolve_alone(ladder):
    with use_backend("wide"):
        assert names(select(SMALL, "reference", 90)) == ["reference"]
        assert names(resolve(SMALL, "auto", 90))[0] == "densegemm"


def test_overrides_nest_and_end_even_on_an_error():
    with use_backend("cutlass"):
        with pytest.raises(KeyError), use_backend("reference"):
            assert current_override() == "reference"
            raise KeyError
        assert current_override() == "cutlass"
    assert current_override() is None


def test_an_override_reaches_a_child_process_that_loads_nothing_heavy():
    script = (
        "import sys, moe_backends.factory as factory\n"
        "print(factory.current_override(), *{'torch', 'cutlass', 'vllm'} & set(sys.modules))"
    )
    with use_backend("reference"):
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["reference"]
