"""A few numbers that tell one array from another, up to round-off."""

import numpy as np

from lightning_dlrom.spaces import Array


def sketch(values: Array) -> list[float]:
    """The norm of an array and four fixed random projections of it: enough to tell it from another."""
    flat = np.ravel(values)
    rng = np.random.default_rng(0)
    return [float(np.linalg.norm(flat)), *(float(flat @ rng.standard_normal(flat.size)) for _ in range(4))]


def same_sketches(first: list[float], second: list[float], tolerance: float = 1e-8) -> bool:
    """Whether sketches, laid end to end, are of arrays that agree to a relative tolerance."""
    if len(first) != len(second):
        return False
    a, b = np.reshape(first, (-1, 5)), np.reshape(second, (-1, 5))
    return bool((np.abs(a - b) <= tolerance * np.maximum(a[:, :1], b[:, :1])).all())
