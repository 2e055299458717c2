"""The tail of the solver's Jacobian, which says how many directions of the input the solution depends on.

Let the law make its inputs of standard normal numbers ξ, let J = ∂u/∂ξ, and let λᵢ be the eigenvalues of E[JᵀMJ] with
the mass matrix M. By Poincaré's inequality for a Gaussian, some function of the first n eigendirections of ξ is within
√Σ_{i>n} λᵢ of u in the root mean square. Unlike the input's tail this has no unknown constant, and unlike the output's
it allows a nonlinear decoder.
"""

from collections.abc import Sequence

import numpy as np

from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Array, Indices

# So many differentiated solves give the tail to some tenths of itself. More than the second figure are not read.
ENOUGH_SAMPLES, MOST_SAMPLES = 8, 32
# Tangents are taken along at most so many axes of the law.
MOST_AXES = 100


def jacobian_tails(outputs: Side, tangents: Sequence[Array]) -> Array | None:
    """√Σ_{i>n} λᵢ in each field's own norm, with a row for each field and a column for n = 1, 2, …

    The directions are common to all fields, which count equally in them. Each sample is measured along the directions
    that the others give, so that few samples do not flatter the tail.

    Args:
        outputs: The solutions.
        tangents: For some samples, the solution's change along each axis of ξ, with the leading axes first.

    Returns:
        None for fewer than two samples.
    """
    if len(tangents) < 2:
        return None
    fields = [field.dofs.ravel() for field in outputs.space.fields.values()]
    # JᵀMJ by sample and field.
    products = np.array([_products(outputs, fields, rows) for rows in tangents])
    balanced = np.einsum("f,sfij->sij", outputs.frame.weights[[dofs[0] for dofs in fields]] ** 2, products)
    directions = np.linalg.eigh(balanced.sum(axis=0) - balanced)[1][:, None]  # The weakest comes first.
    squares = (directions * (products @ directions)).sum(axis=2).mean(axis=0)
    within_axes = np.cumsum(np.pad(squares[:, :-1], ((0, 0), (1, 0))), axis=1)[:, ::-1]
    return np.sqrt(within_axes.clip(0) + _beyond_axes(products)[:, None])


def _products(outputs: Side, fields: list[Indices], tangents: Array) -> list[Array]:
    weighted = (outputs.space.gram @ tangents.T).T
    return [tangents[:, dofs] @ weighted[:, dofs].T for dofs in fields]


def _beyond_axes(products: Array) -> Array:
    """For each field, what the axes without tangents are taken to add: as much as the later half of those with them.

    That is right if the i-th axis adds in proportion to 1 / i², and too much if its share falls faster.
    """
    by_axis: Array = np.einsum("sfii->fi", products) / len(products)
    return by_axis[:, MOST_AXES // 2 :].sum(axis=1) * (by_axis.shape[1] >= MOST_AXES)
