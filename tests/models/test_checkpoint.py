import pytest
import torch

from moe_backends.models.errors import ModelError
from tests.support.checkpoints import EXPERTS, HIDDEN, SIZE, read, save

BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def per_expert(w13, w2, names=("gate_proj", "up_proj", "down_proj"), suffix=".weight"):
    return {
        f"experts.{expert}.{name}{suffix}": matrix
        for expert in range(len(w2))
        for name, matrix in zip(names, [*w13[expert].chunk(2), w2[expert]], strict=True)
    }


def fused(w13, w2, suffix=""):
    return {f"experts.gate_up_proj{suffix}": w13, f"experts.down_proj{suffix}": w2}


LAYOUTS = {
    "per expert": per_expert,
    "numbered": lambda w13, w2: per_expert(w13, w2, ("w1", "w3", "w2")),
    "fused": fused,
    "fused and transposed": lambda w13, w2: fused(w13.mT, w2.mT),
    "granite": lambda w13, w2: {"input_linear.weight": w13, "output_linear.weight": w2},
}


def random_weights(dtype=torch.bfloat16, size=SIZE):
    w13, w2 = torch.randn(EXPERTS, 2 * size, HIDDEN), torch.randn(EXPERTS, HIDDEN, size)
    return w13.to(dtype), w2.to(dtype)


@pytest.mark.parametrize("size", [HIDDEN // 2, HIDDEN], ids=["square w13", "square w2"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_read_alike(tmp_path, layout, size):
    w13, w2 = random_weights(size=size)
    save(tmp_path, {0: LAYOUTS[layout](w13, w2)}, moe_intermediate_size=size)
    weights = read(tmp_path)
    assert torch.equal(weights.w13, w13)
    assert torch.equal(weights.w2, w2)


@pytest.mark.parametrize(("stored", "used"), [("float16", "float16"), ("float32", "bfloat16")])
def test_weights_take_the_layers_dtype(tmp_path, stored, used):
    w13, w2 = random_weights(getattr(torch, stored))
    save(tmp_path, {0: fused(w13, w2)}, dtype=stored)
    torch.testing.assert_close(read(tmp_path).w2, w2.to(getattr(torch, used)), rtol=0, atol=0)


def dequantize(weight, scale):
    side = weight.shape[-1] // scale.shape[-1]
    return weight.float() * torch.kron(scale, torch.ones(1, side, side))


@pytest.mark.parametrize("tp_size", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("layout", "suffix"), [(per_expert, ".weight_scale_inv"), (fused, "_scale_inv")]
)
def test_an_fp8_shard_means_the_same_numbers(tmp_path, layout, suffix, tp_size):
    w13, w2 = random_weights(torch.float8_e4m3fn, size=384)
    scales = torch.rand(EXPERTS, 6, 2), torch.rand(EXPERTS, 2, 3)
    tensors = layout(w13, w2) | layout(*scales, suffix=suffix)
    save(tmp_path, {0: tensors}, moe_intermediate_size=384, **BLOCK_FP8)

    part, size = read(tmp_path, tp_size=tp_size), 384 // tp_size
    gate, up = dequantize(w13, scales[0]).chunk(2, dim=1)
    expected_w13 = torch.cat([gate[:, :size], up[:, :size]], dim=1)
    assert torch.equal(dequantize(part.w13, part.w13_scale), expected_w13)
    assert torch.equal(dequantize(part.w2, part.w2_scale), dequantize(w2, scales[1])[..., :size])


@pytest.mark.parametrize("count", [1, EXPERTS])
def test_one_fused_fp8_scale_serves_gate_and_up(tmp_path, count):
    scales = torch.rand(2, count)
    tensors = fused(*random_weights(torch.float8_e4m3fn)) | fused(*scales, "_weight_scale")
    save(tmp_path, {0: tensors}, quantization_config={"quant_algo": "FP8"})
    weights = read(tmp_path)
    assert torch.equal(weights.w13_scale, scales[0, :, None, None].expand(EXPERTS, 2, 1))
    assert torch.equal(weights.w2_scale, scales[1, :, None, None].expand(EXPERTS, 1, 1))


def test_only_the_files_of_the_layer_are_downloaded(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    downloaded = set()

    def download(name, filename):
        if not (tmp_path / filename).exists():
            raise hub.errors.LocalEntryNotFoundError(filename)
        downloaded.add(filename)
        return tmp_path / filename

    monkeypatch.setattr(hub, "hf_hub_download", download)
    w13, w2 = random_weights()
    dense = {"down_proj.weight": w2[0]}
    save(tmp_path, {0: dense, 2: per_expert(w13, w2), 10: per_expert(-w13, -w2)})

    assert torch.equal(read("owner/model").w2, w2)
    assert downloaded == {"config.json", "model.safetensors.index.json", "part-2.safetensors"}
    assert torch.equal(read("owner/model", layer=10).w2, -w2)
    with pytest.raises(ModelError, match="has no experts; these do: 2, 10"):
        read("owner/model", layer=0)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"hidden_size": 128}, r"config\.json says \[3, 256, 128\]"),
        ({"num_experts": 4}, r"holds a weight of \[3, 256, 256\]"),
        (BLOCK_FP8, "holds torch.bfloat16 weights"),
        ({"topk_method": "noaux_tc"}, "no tensor named .*e_score_correction_bias"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "their format is mxfp4"),
        (BLOCK_FP8 | {"moe_intermediate_size": 96}, "blocks that span gate and up"),
    ],
)
def test_weights_that_disagree_with_the_config(tmp_path, entries, message):
    save(tmp_path, {0: fused(*random_weights())}, **entries)
    with pytest.raises(ModelError, match=message):
        read(tmp_path)


def test_a_file_cut_short_is_named(tmp_path):
    save(tmp_path, {0: fused(*random_weights())})
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors is not a whole"):
        read(tmp_path)
