"""The MOEB_* environment variables."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_cache_path
from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

FastPath = Literal["fused_routing", "dependent_launch", "densegemm", "small_tiles"]


def _split(names: object) -> object:
    return names.replace(",", " ").split() if isinstance(names, str) else names


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MOEB_", env_ignore_empty=True, frozen=True)

    cache_dir: Path = Field(default_factory=lambda: user_cache_path("moe-backends"))
    """Where compiled kernels are kept."""
    disable: Annotated[frozenset[FastPath], NoDecode, BeforeValidator(_split)] = frozenset()
    """Fast paths to switch off, separated by commas."""


@cache
def settings() -> Settings:
    """The environment's settings, read once."""
    return Settings()
