"""The random Hadamard rotation of every 16 values. Plain data."""

import hashlib

ROTATED = 16
LAYER_SEED = 0
"""Of the weights and activations of a layer with `hadamard`."""


def flipped_signs(seed: int) -> int:
    """A bit for each of the 16 values, set where it is negated first. Stored weights rest on it."""
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:2], "little")
