"""What each model family's code does where its config.json is silent.

The keys are fields of `LayerKeys`, and a value in the file wins over the one here.
"""

_Defaults = dict[str, object]

_RENORMALIZED: _Defaults = {"renormalize": True}
_PLAIN: _Defaults = {"renormalize": False}
_BIASED_SIGMOID: _Defaults = {"scoring": "sigmoid", "correction_bias": True}
_DEEPSEEK_V3 = _BIASED_SIGMOID | {"num_groups": 8, "top_groups": 4, "scale": 2.5}
_GPT_OSS_SWIGLU: _Defaults = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 7.0}

FAMILY_DEFAULTS: dict[str, _Defaults] = {
    "afmoe": _BIASED_SIGMOID,
    "deepseek_v2": _PLAIN,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": {
        "scoring": "sqrtsoftplus",
        "correction_bias": True,
        "scale": 1.5,
        "swiglu_limit": 10.0,
    },
    "dots1": _BIASED_SIGMOID | _PLAIN,
    "ernie4_5_moe": {"correction_bias": True},
    "exaone_moe": _BIASED_SIGMOID | {"scale": 2.5},
    "flex_olmo": _PLAIN,
    "glm4_moe": _BIASED_SIGMOID,
    "glm4_moe_lite": _BIASED_SIGMOID | {"scale": 1.8},
    "glm4v_moe": _BIASED_SIGMOID,
    "glm_moe_dsa": _BIASED_SIGMOID | {"scale": 2.5},
    "gpt_oss": _GPT_OSS_SWIGLU,
    "granitemoe": _RENORMALIZED,
    "granitemoehybrid": _RENORMALIZED,
    "granitemoeshared": _RENORMALIZED,
    "hunyuan_v1_moe": _RENORMALIZED,
    "jamba": _PLAIN,
    "kimi_k2": _BIASED_SIGMOID,
    "kimi_linear": _BIASED_SIGMOID | {"scale": 2.446},
    "lfm2_moe": _BIASED_SIGMOID,
    # The sigmoid of the top logits, which are the top sigmoids.
    "llama4": _PLAIN | {"scoring": "sigmoid", "router_weight_on_input": True},
    "mimo_v2_flash": _BIASED_SIGMOID,
    "minimax": _RENORMALIZED,
    "minimax_m2": _BIASED_SIGMOID,
    "minimax_m3_vl": _BIASED_SIGMOID | _GPT_OSS_SWIGLU | {"scale": 2.0},
    "mixtral": _RENORMALIZED,
    "nemotron_h": _BIASED_SIGMOID | {"activation": "relu2"},
    "olmoe": _PLAIN,
    "qwen2_moe": _PLAIN,
    "qwen3_5_moe": _RENORMALIZED,
    "qwen3_moe": _PLAIN,
    "qwen3_next": _RENORMALIZED,
    "qwen3_vl_moe": _RENORMALIZED,
    "solar_open": _BIASED_SIGMOID,
}

# In the other families, `intermediate_size` is that of the dense layers.
ONE_INTERMEDIATE_SIZE = {
    "flex_olmo",
    "gpt_oss",
    "granitemoe",
    "granitemoehybrid",
    "granitemoeshared",
    "hunyuan_v1_moe",
    "jamba",
    "llama4",
    "minimax",
    "minimax_m2",
    "minimax_m3_vl",
    "mixtral",
    "olmoe",
}

# The experts' format in a quantized checkpoint that does not state `expert_dtype`.
EXPERT_DTYPES = {"deepseek_v4": "fp4"}

# Their experts have biases, and gate and up rows alternate in the tensor that holds both.
GPT_OSS_EXPERTS = {"gpt_oss"}

# These files look ordinary, so reading them by their keys would give a wrong layer.
INEXPRESSIBLE = {
    "longcat_flash": "experts that return their input",
    "phimoe": "the sparse mixer for routing",
}
