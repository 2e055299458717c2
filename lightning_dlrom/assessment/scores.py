"""The error by which candidates are compared."""

import numpy as np

from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Array


def sizes(outputs: Side, rows: Array) -> Array:
    """‖v‖ of each flat row, where all fields count equally and the solutions vary by about 1."""
    return outputs.space.norm(rows * outputs.frame.weights)


def score(errors: Array, norms: Array, floor: float) -> float:
    """The mean of ‖e‖ / max(‖u‖, floor · mean ‖u‖), times mean ‖u‖.

    It ranks as the relative error does. With `sizes` it is a share of the solutions' spread, whatever their offset.
    """
    return float(np.nan_to_num(np.mean(terms(errors, norms, floor)), nan=np.inf, posinf=np.inf))


def terms(errors: Array, norms: Array, floor: float) -> Array:
    """What `score` is the mean of. The last axis runs over the samples."""
    level = norms.mean() or 1.0
    return errors * level / np.maximum(norms, floor * level)
