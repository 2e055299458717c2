"""The modes that teachers work in: those of the training solutions together with their tangents."""

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.assessment.scores import sizes
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spectra import Spectrum, pod_of_few

# The most modes, and the most vectors that they are found from.
MOST_MODES, MOST_VECTORS = 512, 1536
# Errors and samples are taken relative to a solution's norm, but to no less than this share of the mean norm.
FLOOR = 0.05


def modes_of_samples(outputs: Side, tangents: dict[int, Array]) -> Spectrum:
    """The POD of whole samples, in the norm that weighs all fields equally."""
    return _repeated(_pod(outputs, tangents, outputs.space.size), outputs, outputs.space.size)


def modes_of_states(outputs: Side, tangents: dict[int, Array]) -> Spectrum:
    """The same for the single states of trajectories.

    Fields in one space share their modes. The rate of a displacement is then a velocity that the modes hold, and a
    projected wave keeps its energy. With modes of its own for each, it blows up.
    """
    size = outputs.space.size // len(outputs.space.field().dofs)
    return _repeated(_pod(outputs, tangents, size // copies(outputs.space)), outputs, size)


def copies(space: Space) -> int:
    """How many fields share each mode of a state: all of a trajectory's if they lie in one space, and else one."""
    first, *others = space.fields.values()
    are_alike = all(f.dofs.shape == first.dofs.shape and np.array_equal(f.nodes, first.nodes) for f in others)
    return len(space.fields) if are_alike and space.times is not None else 1


def _pod(outputs: Side, tangents: dict[int, Array], size: int) -> Spectrum:
    """That of the weighted samples and tangents, cut into pieces of a size."""
    train, weights = outputs.splits["train"], outputs.frame.weights
    norms = sizes(outputs, outputs.take(train))
    levels = np.maximum(norms, FLOOR * norms.mean() or 1.0)
    count = (len(train) + sum(map(len, tangents.values()))) * outputs.space.size // size
    blocks = []
    for row, level in zip(train.tolist(), levels, strict=True):
        samples = np.vstack([outputs.take(np.array([row])), *tangents.get(row, ())]) * (weights / level)
        blocks.append(_mixed(samples.reshape(-1, size), MOST_VECTORS / count, seed=row))
    return pod_of_few(np.vstack(blocks), outputs.space.gram[:size, :size], MOST_MODES)


def _mixed(vectors: Array, share: float, seed: int) -> Array:
    """A share of as many rows, with about the same second moments: random mixtures, in which the large ones survive."""
    if share >= 1:
        return vectors
    count = int(np.ceil(share * len(vectors)))
    return np.random.default_rng(seed).standard_normal((count, len(vectors))) @ vectors / np.sqrt(count)


def _repeated(pieces: Spectrum, outputs: Side, size: int) -> Spectrum:
    """Each mode in the place of each piece of a vector of that size, and in physical units."""
    count, weights = size // len(pieces.modes), outputs.frame.weights[:size]
    modes = np.einsum("ab,nr->anrb", np.eye(count), pieces.modes).reshape(size, -1) / weights[:, None]
    scaling = sp.diags_array(weights)
    gram = sp.csr_array(scaling @ outputs.space.gram[:size, :size] @ scaling)
    return Spectrum(np.repeat(pieces.values, count), modes, count * pieces.total, gram)
