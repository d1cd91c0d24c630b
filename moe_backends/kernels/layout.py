"""Places buffers in shared memory or in scratch. Plain data."""

from typing import Any


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size


class Layout:
    """Named buffers, one after the other, each of `fixed + per_token * tokens` bytes."""

    def __init__(self, **sizes: int | tuple[int, int]) -> None:
        self._starts: dict[str, tuple[int, int]] = {}
        self.fixed = self.per_token = 0
        for name, size in sizes.items():
            fixed, per_token = (size, 0) if isinstance(size, int) else size
            self._starts[name] = self.fixed, self.per_token
            self.fixed += round_up(fixed, 16)
            self.per_token += round_up(per_token, 16)

    def size(self, tokens: int) -> int:
        return self.fixed + self.per_token * tokens

    def offset(self, name: str, tokens: Any = 0) -> Any:
        fixed, per_token = self._starts[name]
        return fixed + per_token * tokens
