"""Writes and reads the files of a small model."""

import json

from safetensors.torch import save_file

from moe_backends.models.checkpoint import read_weights
from moe_backends.models.description import read_config
from moe_backends.models.files import ModelFiles

EXPERTS, HIDDEN, SIZE = 3, 256, 128
CONFIG = {
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "hidden_size": HIDDEN,
    "moe_intermediate_size": SIZE,
}


def save(folder, layers, **entries):
    """One file a layer, with an index if there are several."""
    (folder / "config.json").write_text(json.dumps(CONFIG | entries))
    file_of = {}
    for layer, tensors in layers.items():
        filename = f"part-{layer}.safetensors" if len(layers) > 1 else "model.safetensors"
        named = {
            f"model.layers.{layer}.mlp.{name}": tensor.contiguous().clone()
            for name, tensor in tensors.items()
        }
        save_file(named, folder / filename)
        file_of |= dict.fromkeys(named, filename)
    if len(layers) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))


def read(model, **options):
    files = ModelFiles(model)
    return read_weights(files, read_config(files), **options)
