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


def test_constants_of_the_activation_are_read(read):
    def constants(config):
        return config.model_dump(
            exclude_defaults=True, exclude=PLAIN.model_fields_set | {"routing"}
        )

    gpt_oss = {"swiglu_alpha": 1.702, "swiglu_beta": 1, "swiglu_limit": 7}
    assert constants(read(model_type="gpt_oss", hidden_act="silu")) == gpt_oss | {"bias": True}
    assert constants(read(model_type="minimax_m3_vl_text", hidden_act="swigluoai")) == gpt_oss
    kimi = {
        "model_type": "kimi_linear",
        "activation_situ_beta": 4,
        "activation_situ_linear_beta": 25,
    }
    situ = {"activation": "situ", "situ_beta": 4, "situ_linear_beta": 25}
    assert constants(read(**kimi, hidden_act="situ")) == situ
    assert constants(read(**kimi, hidden_act="silu")) == {}


def test_an_unknown_family_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match="model type brand_new is not known"):
        assert read(model_type="brand_new") == PLAIN


FP8_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel"}
FP8_BLOCKS = FP8_CHANNELS | {"strategy": "block", "block_structure": [128, 128]}
INT4_GROUPS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq", "w_bit": 4, "q_group_size": 64}


def mixed(**algorithms):
    layers = {f"model.layers.0.{name}": {"quant_algo": each} for name, each in algorithms.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("stated", "quant"),
    [
        (BLOCK_FP8, "fp8_block"),
        ({"quant_method": "fp8"}, "fp8_tensor"),
        (BLOCK_FP8 | {"store_dtype": "mxfp4"}, "mxfp4"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_algo": "FP8_PB_WO", "group_size": None}, "fp8_block"),
        (mixed(experts="W4A16_NVFP4", shared_experts="FP8"), "nvfp4"),
        (mixed(self_attn="FP8"), "none"),
        (GPTQ | {"dynamic": {"-:.*shared_expert.*": {}}}, "int4"),
        (GPTQ | {"dynamic": {"-:.*experts.*": {}}}, "none"),
        (BLOCK_FP8 | {"ignored_layers": ["model.layers.0.mlp.experts"]}, "fp8_block"),
        ({"quant_algo": "NVFP4", "exclude_modules": ["*.mlp.experts*"]}, "none"),
        (compressed(("Linear", INT4_GROUPS | {"actorder": "static"})), "int4"),
        (compressed(("Linear", INT4_GROUPS)) | {"ignore": ["re:.*shared_experts.*"]}, "int4"),
        (compressed(("Linear", INT4_GROUPS)) | {"ignore": ["re:.*mlp.experts.*"]}, "none"),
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


def test_expert_dtype_counts_alone_but_not_after_another_tool(read):
    assert read(expert_dtype="fp4").quant == "mxfp4"
    assert read(model_type="deepseek_v4").quant == "none"
    assert (
        read(model_type="deepseek_v4", expert_dtype="fp4", quantization_config=AWQ).quant == "int4"
    )


@pytest.mark.parametrize(
    ("stated", "dtype", "expected"),
    [
        (GPTQ, "float16", (128, False, None)),
        (GPTQ | {"sym": False, "group_size": 32}, "bfloat16", (32, True, "float16")),
        (AWQ, "float32", (64, True, "float16")),
        (compressed(("Linear", INT4_GROUPS | {"symmetric": False})), "bfloat16", (32, True, None)),
        (compressed(("Linear", INT4_GROUPS)), "float32", (32, False, "float32")),
    ],
)
def test_int4_options(read, stated, dtype, expected):
    config = read(quantization_config=stated, dtype=dtype)
    assert (config.group_size, config.zero_points, config.scale_dtype) == expected


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (GPTQ | {"desc_act": True}, "activation order"),
        (GPTQ | {"group_size": -1}, "groups of a whole row"),
        (GPTQ | {"checkpoint_format": "marlin"}, "packed for marlin"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}, "`dynamic` rules"),
        (GPTQ | {"dynamic": {"-:experts(": {}}}, "no regular expression"),
        (AWQ | {"version": "gemv"}, "packed for gemv"),
        (AWQ | {"zero_point": False}, "without zero points"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "groups of 32"),
        ({"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}, "scale encoding csf"),
        ({"quant_algo": "NVFP4_AWQ"}, "'nvfp4_awq' is not supported"),
        (mixed(**{"a.experts": "FP8", "b.experts": "NVFP4"}), "a mix of fp8_tensor and nvfp4"),
        (compressed(("Linear", INT4_GROUPS | {"actorder": "group"})), "activation order"),
        (compressed(("Linear", INT4_GROUPS | {"group_size": 16})), "groups of 16"),
        (compressed(("Linear", FP8_CHANNELS | {"symmetric": False})), "with zero points"),
        (
            compressed(("Linear", INT4_GROUPS))
            | {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}},
            "at run time",
        ),
    ],
)
def test_a_variant_that_would_be_misread_is_refused(read, stated, message):
    with pytest.raises(ModelError, match=message):
        read(quantization_config=stated)


@pytest.mark.parametrize(("tp_size", "size"), [(1, 2880), (2, 1440), (4, 736), (8, 384)])
def test_the_first_rank_takes_whole_fp4_groups(tp_size, size):
    assert MoEConfig.from_pretrained("gpt-oss-120b", tp_size).intermediate_size == size


def test_the_format_can_stand_in_its_own_file(read, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert read().quant == "fp8_tensor"
    assert read(quantization_config={"quant_method": "modelopt"}).quant == "fp8_tensor"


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
        ({"hidden_act": "swigluoai"}, "activation 'swigluoai' is not supported"),
        ({"hidden_act": "gelu", "swiglu_alpha": 2}, "swiglu_alpha needs the activation swiglu"),
        ({"model_type": "phimoe"}, "sparse mixer"),
        ({"quantization_config": "fp8"}, "expected a JSON object"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not supp"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "8 bits is not supported"),
        ({"quantization_config": BLOCK_FP8 | {"weight_block_size": [1, 32]}}, r"\(1, 32\)"),
        ({"quantization_config": compressed(("a", FP8_BLOCKS), ("b", INT4_GROUPS))}, "a mix of"),
        ({"tp_size": 8, "quantization_config": GPTQ}, "blocks of int4 to under 32"),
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
