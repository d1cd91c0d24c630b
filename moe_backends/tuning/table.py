"""What the autotuner stores."""

import hashlib
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from moe_backends.backends.base import UNLIMITED
from moe_backends.config import MoEConfig, Routing


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def write(self, path: Path) -> None:
        """Readers see the old file or the new one, never a part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, suffix=".draft") as folder:
            draft = Path(folder, path.name)
            draft.write_text(self.model_dump_json(indent=1, exclude_defaults=True) + "\n", "utf-8")
            draft.chmod(0o644)
            draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_text("utf-8-sig"))


class Key(Stored):
    gpu: str
    sm: int
    layer: MoEConfig

    @classmethod
    def of(cls, config: MoEConfig, sm: int, gpu: str) -> Self:
        """How a layer routes has no bearing on its best plans."""
        return cls(gpu=gpu, sm=sm, layer=config.model_copy(update={"routing": Routing()}))

    @property
    def file_name(self) -> str:
        # Defaults are left out, so that a new option renames no table.
        fields = sorted(self.layer.model_dump(exclude_defaults=True).items())
        digest = hashlib.sha256(repr(fields).encode()).hexdigest()[:12]
        return f"{re.sub(r'[^a-z0-9]+', '-', self.gpu.lower())}-sm{self.sm}-{digest}.json"


class Choice(Stored):
    backend: str
    plan: str
    microseconds: float


class Range(Stored):
    last: PositiveInt | None
    """The most tokens, or None for no limit."""
    choices: tuple[Choice, ...] = Field(min_length=1)
    """The best plan of each backend. `auto` takes the first."""

    @property
    def limit(self) -> int:
        return self.last or UNLIMITED


class Table(Stored):
    version: Literal[1]
    key: Key
    ranges: tuple[Range, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        limits = [each.limit for each in self.ranges]
        if limits != sorted(set(limits)) or limits[-1] != UNLIMITED:
            raise ValueError("ranges must rise, and only the last may have no limit")
        return self
