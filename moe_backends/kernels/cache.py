"""Keeps compiled layers on disk, by plan, source, compiler version and SM."""

import hashlib
import logging
import platform
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from moe_backends.kernels.plan import CastPlan, Plan
from moe_backends.settings import settings

logger = logging.getLogger(__name__)

_SYMBOL = "moeb_layer"
_DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def toolchain() -> str:
    """Changes whenever a plan may compile to other code."""
    kernels = Path(__file__).parent
    constants = (kernels.parent / name for name in ("hadamard.py", "formats/nvfp4.py"))
    sources = [path.read_bytes() for path in (*sorted(kernels.rglob("*.py")), *constants)]
    versions = [version(name) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi")]
    return f"{hashlib.sha256(b''.join(sources)).hexdigest()} {versions} {platform.machine()}"


def entry_path(plan: Plan | CastPlan, sm: int) -> Path:
    key = hashlib.sha256(f"{plan!r} {toolchain()}".encode()).hexdigest()[:32]
    return settings().cache_dir / f"sm{sm}-{key}.o"


@cache
def compiled(plan: Plan | CastPlan, sm: int) -> Callable[..., None]:
    """The plan's function of a stream's handle and its arguments."""
    import cutlass.cute

    path = entry_path(plan, sm)
    if not _is_whole(path):
        from moe_backends.kernels.build import build

        function = None
        try:
            # Private, since whoever can write here can run code as this user.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_whole(path):
                    function = build(plan, sm)
                    _write(function, path)
        except OSError as error:
            logger.warning("Kernels will be compiled at every start: %s", error)
            return function or build(plan, sm)
    return cutlass.cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


def _is_whole(path: Path) -> bool:
    """An entry ends in the digest of its object code, so a damaged one is never loaded."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def _write(function: Any, path: Path) -> None:
    draft = path.with_suffix(".draft.o")
    function.export_to_c(str(draft), function_name=_SYMBOL)
    code = draft.read_bytes()
    draft.write_bytes(code + hashlib.sha256(code).digest())
    draft.replace(path)
