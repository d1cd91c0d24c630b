"""A safetensors checkpoint's tensors by name, whichever file holds each."""

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe_backends.models.errors import ModelError
from moe_backends.models.files import ModelFiles, read_json

_SINGLE_FILE = "model.safetensors"


class Tensors:
    """Fetches a file when a tensor in it is first asked for, and maps it without reading it."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._opened: dict[str, safe_open] = {}
        if index := files.find(f"{_SINGLE_FILE}.index.json"):
            self.file_of: dict[str, str] = read_json(index).get("weight_map", {})
        else:
            self.file_of = dict.fromkeys(self._open(_SINGLE_FILE).keys(), _SINGLE_FILE)

    def holds(self, *names: str) -> bool:
        return any(name in self.file_of for name in names)

    def first(self, *names: str) -> Tensor:
        """The tensor under the first of its possible names that the checkpoint has."""
        for name in names:
            if name in self.file_of:
                try:
                    return self._open(self.file_of[name]).get_tensor(name)
                except SafetensorError as error:
                    raise ModelError(f"{self.file_of[name]}: {error}") from error
        raise ModelError(f"{self._files.name} has no tensor named {' or '.join(names)}")

    def _open(self, filename: str) -> safe_open:
        if filename not in self._opened:
            path = self._files.require(filename)
            try:
                self._opened[filename] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ModelError(f"{path} is not a whole safetensors file: {error}") from error
        return self._opened[filename]
