"""Whether a surrogate's errors look like noise that was added to each value, as in measurements."""

import numpy as np
from scipy.spatial import KDTree

from lightning_dlrom.assessment.coordinates import some_rows
from lightning_dlrom.spaces import Array, Field

# Errors at neighbouring nodes are unrelated below the first correlation, and solutions are smooth above the second.
UNRELATED, SMOOTH = 0.35, 0.8
# A Gaussian's kurtosis is 3. Errors that sit at a front are as rough as noise, but theirs is far above this.
MOST_KURTOSIS = 7.0
# The fewest and the most nodes that are read.
FEWEST_NODES, MOST_NODES = 16, 2000


def looks_like_noise(field: Field, errors: Array, deviations: Array) -> bool:
    """Whether errors are everywhere, and unrelated from one node to the next, though the solutions are smooth.

    Args:
        field: Without positions, its values are taken to lie in a row.
        errors: Flat rows.
        deviations: Those of the same solutions from the mean.
    """
    count = len(field.nodes)
    if count < FEWEST_NODES:
        return False
    positions, some = field.nodes if field.nodes.shape[1] else np.arange(count)[:, None], some_rows(count, MOST_NODES)
    neighbours = KDTree(positions).query(positions[some], k=2)[1][:, 1]

    def correlation(rows: Array) -> float:
        here, there = rows[:, field.dofs[..., some]], rows[:, field.dofs[..., neighbours]]
        return float(2 * (here * there).sum() / ((here**2 + there**2).sum() or 1.0))

    squares = errors[:, field.dofs[..., some]] ** 2
    is_everywhere = (squares**2).mean() < MOST_KURTOSIS * squares.mean() ** 2
    return bool(is_everywhere and abs(correlation(errors)) < UNRELATED and correlation(deviations) > SMOOTH)
