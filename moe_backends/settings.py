"""The MOEB_* environment variables."""

import os
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_cache_path, user_data_path
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from moe_backends.arch import KNOWN_SMS

FastPath = Literal[
    "fused_routing",
    "dependent_launch",
    "densegemm",
    "small_tiles",
    "chained_launch",
    "paired_blocks",
    "resident_combine",
    "fused_cast",
    "tuned_tables",
]

OVERRIDE_VARIABLE = "MOEB_OVERRIDE"
"""Carries `use_backend` to child processes. Unlike `Settings`, it changes at run time."""


def _split(names: object) -> object:
    return names.replace(",", " ").split() if isinstance(names, str) else names


def _known_sm(sm: int) -> int:
    if sm not in KNOWN_SMS:
        raise ValueError(f"choose from {', '.join(map(str, sorted(KNOWN_SMS)))}")
    return sm


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MOEB_", env_ignore_empty=True, frozen=True)

    cache_dir: Path = Field(default_factory=lambda: user_cache_path("moe-backends"))
    """Where compiled kernels are kept."""
    table_dir: Path = Field(default_factory=lambda: user_data_path("moe-backends") / "tables")
    """Where tuned tables are kept."""
    disable: Annotated[frozenset[FastPath], NoDecode, BeforeValidator(_split)] = frozenset()
    """Fast paths to switch off, separated by commas."""
    strict: bool = False
    """Whether every fallback is an error."""
    profile: Annotated[int, AfterValidator(_known_sm)] | None = None
    """For tests: an SM whose instructions, shared memory and SM count an H100 keeps to."""


@cache
def settings() -> Settings:
    """The environment's settings, read once."""
    valid = [*(f"MOEB_{field.upper()}" for field in Settings.model_fields), OVERRIDE_VARIABLE]
    for name in os.environ:
        if name.upper().startswith("MOEB_") and name.upper() not in valid:
            raise ValueError(f"unknown setting {name}; choose from {', '.join(valid)}")
    return Settings()
