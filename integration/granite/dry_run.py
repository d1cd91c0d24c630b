"""With no GPU: vLLM configures an engine for each folder and loads it, and we save the experts."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import granitemoe
from vllm.platforms import current_platform

from integration.granite.clients import OPTIONS, UNCOMPILED
from moe_backends.formats import get_format


def load(folder: Path, store: Path) -> Any:
    arguments = EngineArgs(model=str(folder), moe_backend="moeb_reference", **OPTIONS | UNCOMPILED)
    vllm_config = arguments.create_engine_config()
    with set_current_vllm_config(vllm_config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        return get_model(vllm_config=vllm_config)


def main(*folders: str) -> None:
    current_platform.device_type = "cpu"
    granitemoe.Attention = lambda *args, **kwargs: torch.nn.Identity()
    with TemporaryDirectory() as scratch:
        for folder in map(Path, folders):
            block = load(folder, Path(scratch, "store")).model.layers[0].block_sparse_moe
            served = block.experts.routed_experts.quant_method.served
            config = served.config
            decode, experts = get_format(config.quant).dequantize, range(config.num_experts)
            matrices = zip(*(decode(config, served.weights, each) for each in experts), strict=True)
            torch.save([torch.stack(each) for each in matrices], folder / "loaded.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
