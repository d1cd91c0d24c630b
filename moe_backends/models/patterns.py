"""Whether a quantization tool's pattern for module names is about the routed experts."""

import re
from fnmatch import fnmatchcase

from moe_backends.models.errors import ModelError

_ROUTED_EXPERTS = re.compile(r"(?<!shared_)experts")
# No model has this layer or expert, so only a pattern for all of them matches.
_SAMPLES = [
    f"model.layers.98765.{block}.experts.98765.{projection}"
    for block in ("mlp", "block_sparse_moe", "feed_forward", "mixer", "ffn")
    for projection in ("down_proj", "w2")
]


def names_experts(pattern: str) -> bool:
    return bool(_ROUTED_EXPERTS.search(pattern))


def matches_all_experts(pattern: str) -> bool:
    """`pattern` is a regular expression after `re:`, or else a part of a name with wildcards."""
    if not names_experts(pattern):
        return False
    if not pattern.startswith("re:"):
        return any(fnmatchcase(name, f"*{pattern}*") for name in _SAMPLES)
    try:
        return any(re.match(pattern.removeprefix("re:"), name) for name in _SAMPLES)
    except re.error as error:
        raise ModelError(f"{pattern!r} is no regular expression: {error}") from error
