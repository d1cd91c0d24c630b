import json

import pytest

from moe_backends.config import MoEConfig, Routing
from moe_backends.models.errors import ModelError
from moe_backends.models.files import bundled_models

SIZES = {
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "hidden_size": 256,
    "moe_intermediate_size": 384,
}
PLAIN = MoEConfig(num_experts=16, top_k=4, hidden_size=256, intermediate_size=384)
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def read(tmp_path):
    def read(tp_size=1, base=SIZES, **entries):
        (tmp_path / "config.json").write_text(json.dumps(base | entries))
        return MoEConfig.from_pretrained(tmp_path, tp_size)

    return read


def compressed(*schemes):
    groups = {
        f"group_{index}": {"targets": [target], "weights": weights}
        for index, (target, weights) in enumerate(schemes)
    }
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("num_experts", "num_local_experts"),
        ("num_experts", "n_routed_experts"),
        ("num_experts", "moe_num_experts"),
        ("num_experts_per_tok", "num_experts_per_token"),
        ("num_experts_per_tok", "top_k_experts"),
        ("num_experts_per_tok", "moe_top_k"),
        ("num_experts_per_tok", "moe_k"),
        ("moe_intermediate_size", "intermediate_size"),
    ],
)
def test_spellings_read_alike(read, usual, other):
    assert read(**{usual: None, other: SIZES[usual]}) == PLAIN


def test_keys_of_other_parts_of_the_model_are_not_mistaken(read):
    assert read(intermediate_size=9999, top_k=50, scale=3, n_groups=8) == PLAIN


def test_sizes_listed_by_layer_must_agree(read):
    assert read(num_experts_per_tok=None, moe_topk=[4, 4]) == PLAIN
    with pytest.raises(ModelError, match=r"moe_intermediate_size is \[384, 128\]"):
        read(moe_intermediate_size=[384, 128])


def test_the_text_part_of_a_multimodal_model_wins(read):
    outer = {"hidden_size": 64, "torch_dtype": "float16", "quantization_config": BLOCK_FP8}
    config = read(base=outer, text_config=SIZES | {"model_type": "qwen3_5_moe_text", "dtype": None})
    assert config == PLAIN.model_copy(update={"dtype": "float16", "quant": "fp8_block"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_line_ends_read_alike(tmp_path, encoding):
    path = tmp_path / "saved [on windows].json"
    path.write_text(json.dumps(SIZES, indent=2), encoding, newline="\r\n")
    assert MoEConfig.from_pretrained(path) == PLAIN


@pytest.mark.parametrize(
    ("entries", "routing"),
    [
        ({"model_type": "mixtral"}, Routing()),
        ({"model_type": "olmoe"}, Routing(renormalize=False)),
        ({"model_type": "olmoe", "norm_topk_prob": True}, Routing()),
        (
            {"model_type": "deepseek_v2", "topk_method": "greedy", "n_group": 8},
            Routing(renormalize=False),
        ),
        (
            {"model_type": "deepseek_v3", "routed_scaling_factor": 2},
            Routing(scoring="sigmoid", correction_bias=True, num_groups=8, top_groups=4, scale=2),
        ),
        ({"model_type": "lfm2_moe", "use_expert_bias": False}, Routing(scoring="sigmoid")),
        ({"model_type": "llama4_text"}, Routing(scoring="sigmoid", renormalize=False)),
    ],
)
def test_routing_is_the_familys_unless_the_file_states_it(read, entries, routing):
    assert read(**entries).routing == routing


def test_options_of_the_experts_are_kept(read):
    assert read(model_type="llama4_text").router_weight_on_input
    assert read(model_type="deepseek_v4").swiglu_limit == 10
    assert read(hidden_activation="gelu_pytorch_tanh").activation == "geglu_tanh"
    assert read(model_type="nemotron_h", moe_latent_size=64).hidden_size == 64


def test_an_unknown_family_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match="model type brand_new is not known"):
        assert read(model_type="brand_new") == PLAIN


FP8_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel"}
FP8_BLOCKS = FP8_CHANNELS | {"strategy": "block", "block_structure": [128, 128]}
INT4_GROUPS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    ("stated", "quant"),
    [
        (BLOCK_FP8, "fp8_block"),
        ({"quant_method": "fp8"}, "fp8_tensor"),
        (BLOCK_FP8 | {"store_dtype": "mxfp4"}, "mxfp4"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "gptq", "bits": 4}, "int4"),
        (compressed(("Linear", FP8_CHANNELS)), "fp8_channel"),
        (compressed(("Linear", FP8_BLOCKS)), "fp8_block"),
        (compressed(("Linear", FP8_BLOCKS), ("re:.*experts.*", INT4_GROUPS)), "int4"),
    ],
)
def test_weight_formats(read, stated, quant):
    assert read(quantization_config=stated).quant == quant


@pytest.mark.parametrize(("stated", "quant"), [(None, "mxfp4"), ("fp8", "fp8_block")])
def test_experts_can_differ_in_format_from_the_rest(read, stated, quant):
    config = read(model_type="deepseek_v4", quantization_config=BLOCK_FP8, expert_dtype=stated)
    assert config.quant == quant


def test_the_format_can_stand_in_its_own_file(read, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert read().quant == "fp8_tensor"


@pytest.mark.parametrize(
    ("tp_size", "size", "block"), [(1, 384, 128), (3, 128, 128), (2, 192, 64), (4, 96, 32)]
)
def test_a_split_fp8_block_becomes_smaller_blocks(read, tp_size, size, block):
    config = read(tp_size, quantization_config=BLOCK_FP8)
    assert (config.intermediate_size, config.scale_block) == (size, block)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"num_experts": None}, "dense model"),
        ({"num_experts": 0}, "dense model"),
        ({"num_experts_per_tok": None}, "num_experts_per_tok is missing"),
        ({"hidden_size": None}, "hidden_size is missing"),
        (
            {"model_type": "qwen3_moe", "moe_intermediate_size": None, "intermediate_size": 6144},
            "moe_intermediate_size is missing",
        ),
        ({"hidden_size": 10**12}, "hidden_size is 1000000000000"),
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"num_experts": "many"}, "num_experts is 'many'"),
        ({"num_experts_per_tok": 17}, "top_k 17 is above the 16 experts"),
        ({"scoring_func": "tanh"}, "scoring_func is 'tanh'.*sigmoid"),
        ({"hidden_act": "mish"}, "activation 'mish' is not supported"),
        ({"model_type": "gpt_oss", "hidden_act": "silu"}, "clamped SwiGLU with biases"),
        ({"quantization_config": "fp8"}, "valid dictionary"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not supp"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "8 bits is not supported"),
        ({"quantization_config": BLOCK_FP8 | {"weight_block_size": [1, 32]}}, r"\(1, 32\)"),
        ({"quantization_config": compressed(("a", FP8_BLOCKS), ("b", INT4_GROUPS))}, "a mix of"),
        ({"tp_size": 5}, "5 ranks cannot share"),
        ({"tp_size": 0}, "0 ranks cannot share"),
        ({"tp_size": 8, "quantization_config": BLOCK_FP8}, "use fewer ranks"),
    ],
)
def test_a_layer_that_cannot_be_read_says_why(read, entries, message):
    with pytest.raises(ModelError, match=message):
        read(**entries)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not valid JSON"), (b"\x80\x81", "not valid JSON"), (b"[]", "JSON object")],
)
def test_a_malformed_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=f"config.json .*{message}"):
        MoEConfig.from_pretrained(tmp_path)


def test_a_model_that_is_not_there(tmp_path):
    with pytest.raises(ModelError, match=r"has no config\.json"):
        MoEConfig.from_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"not a folder.*qwen3-30b"):
        MoEConfig.from_pretrained(tmp_path / "absent")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", bundled_models())
def test_bundled_shapes_are_of_known_families(name):
    config = MoEConfig.from_pretrained(name.upper())
    assert config.top_k < config.num_experts
    assert config.quant == "fp8_block" or not name.endswith("-fp8")
