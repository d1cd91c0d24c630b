"""Finds a model's files: in a folder, among the bundled shapes, or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from moe_backends.models.errors import ModelError

_PACKAGE = Path(__file__).parents[1]
# The wheel holds configs/ inside the package; a checkout has it alongside.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.json)")


def bundled_models() -> dict[str, Path]:
    """The config.json of each bundled shape, by name."""
    return dict(sorted((path.stem, path) for path in (CONFIGS / "models").glob("*.json")))


class ModelFiles:
    """A folder, a config.json, a bundled name or a hub name, tried in that order."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        if not self.name:
            raise ModelError("the model's name is empty")
        self._folder: Path | None = None
        self._config_name = "config.json"
        self.holds_weights = True
        """False for a lone config.json or a bundled name, which give only a shape."""
        path = Path(os.path.expanduser(self.name))
        if not path.exists():
            path = bundled_models().get(self.name.lower(), path)
        if path.is_dir():
            self._folder = path
        elif path.exists():
            self._folder, self._config_name = path.parent, path.name
            self.holds_weights = False
        elif not _HUB_NAME.fullmatch(self.name):
            raise ModelError(
                f"{self.name} is not a folder, a file, a hub name (owner/model) or a bundled "
                f"shape ({', '.join(bundled_models())})"
            )

    def find(self, filename: str) -> Path | None:
        """Where the file is on this machine, downloaded if need be. None if there is none."""
        if self._folder is not None:
            return path if (path := self._folder / filename).exists() else None

        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename))
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ModelError(f"{self.name} is not a folder, and the hub says: {error}") from error

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        hint = "" if self._folder else ", or the hub cannot be reached"
        raise ModelError(f"{self.name} has no {filename}{hint}")

    def config(self) -> dict[str, Any]:
        return read_json(self.require(self._config_name))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content
