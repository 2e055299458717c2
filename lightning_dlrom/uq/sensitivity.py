"""Sobol sensitivity indices of the law's leading coordinates, from the surrogate alone."""

from collections.abc import Mapping

import numpy as np

from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.uq.propagation import Quantity, values_of
from lightning_dlrom.uq.reduced import ReducedMap

# The default samples: at most so many, and this fraction of the evaluations that are affordable.
MOST_SAMPLES, AFFORDABLE_SHARE = 2048, 16


def sobol_indices(
    surrogate: ReducedMap,
    space: Space,
    quantities: Mapping[str, Quantity] | None = None,
    modes: int = 10,
    n_samples: int | None = None,
    seed: int = 0,
) -> dict[str, dict[str, Array]]:
    """The "first" and "total" indices of each mode, for the whole "solution" (in its norm) and each quantity.

    The first is the share of the variance that a mode explains alone (Saltelli's estimator); the total
    includes its interactions (Jansen's). They are not corrected for the surrogate's error.

    Args:
        surrogate: The approximation, with the law.
        space: Of the solutions.
        quantities: Functions of one solution, by name.
        modes: How many of the law's leading standard normal numbers get indices.
        n_samples: Each takes `modes` + 2 evaluations. By default they are 2048, or fewer of a dear surrogate.
        seed: Of the samples.

    Returns:
        `indices[name]["first"]` and `indices[name]["total"]`, each of shape (modes,).
    """
    quantities, rng = dict(quantities or {}), np.random.default_rng([seed, 2])
    surrogate = surrogate.narrowed(modes)
    n_samples = n_samples or min(MOST_SAMPLES, surrogate.affordable_samples() // AFFORDABLE_SHARE)
    modes, count = min(modes, surrogate.sampler.dimension), 2 ** int(np.ceil(np.log2(n_samples)))
    gram = space.gram if surrogate.basis is None else surrogate.basis @ (space.gram @ surrogate.basis.T)

    def evaluate(xi: Array) -> Array:
        coefficients = surrogate.reduced(xi)
        blocks = np.array_split(coefficients, -(-len(xi) * space.size // 2**20)) if quantities else []
        found = [values_of(quantities, surrogate.expand(block), space.shape) for block in blocks]
        return np.hstack([coefficients, np.concatenate(found)]) if found else coefficients

    def inner(a: Array, b: Array) -> Array:
        size = gram.shape[0]
        return np.append(np.vdot(a[:, :size].T, gram @ b[:, :size].T), (a[:, size:] * b[:, size:]).sum(axis=0))

    variance, centre = np.zeros(1 + len(quantities)), None
    first, total = np.zeros((2, modes, len(variance)))
    for xi in surrogate.points(count, rng):
        other = rng.standard_normal(xi.shape)
        at_xi, at_other = evaluate(xi), evaluate(other)
        centre = at_xi.mean(axis=0) if centre is None else centre
        variance += inner(at_xi - at_other, at_xi - at_other) / 2
        changes = [evaluate(np.where(np.arange(xi.shape[1]) == i, other, xi)) - at_xi for i in range(modes)]
        first += np.array([inner(at_other - centre, change) for change in changes])
        total += np.array([inner(change, change) / 2 for change in changes])
    scale = np.where(variance > 0, variance, 1.0)
    # Sampling noise can put an estimate outside the range that the true index must lie in.
    total = (total / scale).clip(0, 1)
    first = (first / scale).clip(0, total)
    return {name: {"first": first[:, i], "total": total[:, i]} for i, name in enumerate(["solution", *quantities])}
