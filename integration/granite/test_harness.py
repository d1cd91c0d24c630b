"""The parts of the Granite check that need no GPU, on a tiny random model."""

import subprocess
import sys

import pytest
import torch

from integration.granite import checkpoint
from integration.granite.clients import OPTIONS
from integration.granite.drive import score
from integration.granite.engine import ROOT
from integration.granite.workload import GRAPH_SIZES, WORKLOADS
from moe_backends import MoEConfig, resolve
from moe_backends.formats import relative_error

transformers = pytest.importorskip("transformers")

from integration.granite.reference import exact_logprobs, load_model, mean_error  # noqa: E402

VOCABULARY = 64


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    folder = tmp_path_factory.mktemp("tiny")
    transformers.GraniteMoeForCausalLM(config).bfloat16().save_pretrained(folder)
    return checkpoint.Checkpoint.read(folder)


class PlainEngine:
    """Answers as vLLM does, from transformers."""

    def __init__(self, source):
        self.model = load_model(source)

    @torch.no_grad()
    def generate(self, requests):
        answers = []
        for prompt, sampling in requests:
            tokens = prompt + sampling.get("trace_decode_token_ids", [0])
            table = self.model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(dim=-1)
            positions = [dict(enumerate(row)) for row in table.tolist()]
            answers.append((positions[: len(prompt) - 1], positions[len(prompt) - 1 :]))
        return answers


def test_only_a_right_engine_is_close_to_the_oracle(tiny):
    exact = exact_logprobs(tiny, "cpu")
    right, swapped = PlainEngine(tiny), PlainEngine(checkpoint.with_swapped_experts(tiny))
    for name in ("prefill", "decode_3"):
        assert mean_error(score(right, WORKLOADS[name], VOCABULARY), exact[name]) < 1e-4
        assert mean_error(score(swapped, WORKLOADS[name], VOCABULARY), exact[name]) > 0.1


def test_the_fp8_checkpoint_holds_the_oracles_values(tiny):
    fp8, exact = checkpoint.to_fp8(tiny)
    moe = "model.layers.0.block_sparse_moe."
    up = moe + "experts.3.up_proj.weight"
    values = fp8.tensors[up].float() * fp8.tensors[f"{up}_scale_inv"]
    assert torch.equal(values, exact.tensors[moe + checkpoint.W13][3, 128:])
    assert 0 < relative_error(values, tiny.tensors[moe + checkpoint.W13][3, 128:]) < 0.04


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_formats.py runs the engines here")
def test_vllm_loads_the_oracles_values_from_each_format(tiny, tmp_path):
    pytest.importorskip("vllm")
    from integration.granite.compressed import SCHEMES

    variants = {quant: checkpoint.to_compressed(tiny, quant) for quant in SCHEMES}
    folders = [stored.write(tmp_path / quant) for quant, (stored, _) in variants.items()]
    command = [sys.executable, "-m", "integration.granite.dry_run", *folders]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

    names = [f"model.layers.0.block_sparse_moe.{name}" for name in (checkpoint.W13, checkpoint.W2)]
    for quant, (_, exact) in variants.items():
        assert MoEConfig.from_pretrained(tmp_path / quant) == tiny.layer(quant)
        for name, loaded in zip(names, torch.load(tmp_path / quant / "loaded.pt"), strict=True):
            assert relative_error(loaded, exact.tensors[name]) < 1e-6
            assert 0.01 < relative_error(loaded, tiny.tensors[name]) < 0.15


@pytest.mark.parametrize("quant", ["none", "fp8_block"])
def test_the_workloads_reach_every_backend(quant):
    sizes = {"num_experts": 32, "top_k": 8, "hidden_size": 1024, "intermediate_size": 512}
    resolution = resolve(MoEConfig(quant=quant, **sizes), sm=90)
    batches = [
        min(size for size in GRAPH_SIZES if size >= each.requests)
        if each.steps
        else min(each.requests * each.prompt, OPTIONS["max_num_batched_tokens"])
        for each in WORKLOADS.values()
    ]
    assert set(map(resolution.backend_for, batches)) == {each for each, _ in resolution.spans}
