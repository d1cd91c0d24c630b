import pytest

from moe_backends import Routing
from moe_backends.settings import settings
from tests.support.fakes import small


def test_switches_are_split_at_commas(set_env):
    set_env(MOEB_DISABLE="fused_routing, small_tiles")
    assert settings().disable == {"fused_routing", "small_tiles"}


@pytest.mark.parametrize(
    ("variables", "valid"),
    [({"MOEB_DISABLE": "fused"}, "fused_routing"), ({"MOEB_DISABEL": "x"}, "MOEB_DISABLE")],
)
def test_a_misspelt_setting_lists_the_valid_ones(set_env, variables, valid):
    set_env(**variables)
    with pytest.raises(ValueError, match=valid):
        settings()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant": "fp8"}, "fp8_block"),
        ({"experts": 4}, "experts"),
        ({"hidden_size": 0}, "greater than 0"),
        ({"top_k": 5}, "top_k 5 is above the 4"),
        ({"routing": Routing(num_groups=3)}, "3 groups do not divide 4"),
        ({"routing": Routing(num_groups=2, top_groups=3)}, "top_groups 3"),
        ({"routing": Routing(num_groups=4)}, "top_k 2 is above the 1"),
        ({"num_global_experts": 3}, "below num_experts"),
        ({"activation": "relu2", "swiglu_limit": 7}, "needs a gated activation"),
        ({"activation": "situ", "swiglu_limit": 7}, "takes no swiglu_limit"),
        ({"activation": "geglu", "swiglu_beta": 1}, "swiglu_beta needs the activation swiglu"),
        ({"situ_linear_beta": 25}, "situ_linear_beta needs the activation situ, not swiglu"),
        ({"activation": "situ", "situ_beta": 0}, "greater than 0"),
        ({"quant": "mxfp4", "zero_points": True}, "zero_points needs the quant int4"),
        ({"quant": "int4", "group_size": 16}, "32, 64 or 128"),
    ],
)
def test_a_config_that_means_nothing_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        small(**changes)
