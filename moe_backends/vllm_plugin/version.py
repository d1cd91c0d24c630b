"""On a vLLM that we have not tested, explain why the flag is refused and change nothing else."""

import re
import sys
from functools import wraps
from typing import Any

import vllm

from moe_backends.vllm_plugin.flag import PREFIX, requested_backend

TESTED_RELEASE = "0.36"


def is_tested() -> bool:
    return vllm.__version__.startswith(f"{TESTED_RELEASE}.")


def refuse_flag() -> None:
    """Raise now if the command line has our flag, and later if `LLM(...)` is given it."""
    # vLLM's parser might reject the value before any engine is configured.
    if re.search(rf"--moe[-_]backend[= ]{PREFIX}", " ".join(sys.argv), re.IGNORECASE):
        raise _untested()

    # A process that configures an engine loads its plugins from this module.
    engine_args: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    stock = getattr(engine_args, "create_engine_config", None)
    if stock is None:
        return

    @wraps(stock)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if requested_backend(str(getattr(self, "moe_backend", None))):
            raise _untested()
        return stock(self, *args, **kwargs)

    engine_args.create_engine_config = create_engine_config


def _untested() -> RuntimeError:
    return RuntimeError(
        f"--moe-backend {PREFIX} needs vLLM {TESTED_RELEASE}, and this is vLLM {vllm.__version__}. "
        f"Install 'vllm=={TESTED_RELEASE}.*', upgrade moe-backends, or leave the flag out."
    )
