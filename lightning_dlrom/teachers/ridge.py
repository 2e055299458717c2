"""Kernel ridge regression of fields on fields, tuned by leaving one example out at a time.

An example has one or more views x₁, x₂, …, such as a coarse solution and an input. The kernel is

    k = CONSTANT + (1 + slope ⟨x₁, x₁′⟩) (1 + Σⱼ ‖xⱼ − xⱼ′‖² / ℓⱼ²)^−½.

With A = (K + noise I)⁻¹ and targets Y, leaving out example i gives the error (AY)ᵢ / Aᵢᵢ, so tuning takes no refit.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from lightning_dlrom.assessment.scores import score, sizes
from lightning_dlrom.snapshots import Frame, Side
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.teachers.modes import FLOOR

# What is tried. Lengths are in units of a view's spread, and an infinite one ignores that view.
SLOPES, LENGTHS, NOISES = (0.0, 1.0), (1.0, 3.0, 10.0, 30.0, np.inf), (1e-9, 1e-7, 1e-5, 1e-3, 1e-2, 1e-1, 1.0, 100.0)
# Large, so that the targets' mean is not shrunk.
CONSTANT = 100.0
# The most examples that tune.
TUNING = 160


def as_side(rows: Array, space: Space) -> Side:
    """Rows as a training split, for its statistics."""
    return Side(rows, space, {"train": np.arange(len(rows))})


def at_most(rows: Indices, count: int) -> Indices:
    """Some rows in increasing order. They are a fixed random choice, since files are often sorted by a parameter."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])


class Likeness(NamedTuple):
    """⟨x, y⟩ and ‖x − y‖², with a row for each x and a column for each y."""

    products: Array
    squares: Array


class View:
    """Compares rows with some examples, in a frame's coordinates: about a mean, and with all fields equal."""

    def __init__(self, examples: Array, frame: Frame) -> None:
        self._frame = frame
        _, self._weighted, self._squares = self._centred(examples)

    def _centred(self, rows: Array) -> tuple[Array, Array, Array]:
        x = (rows - self._frame.offset) / self._frame.unit
        weighted = x @ self._frame.gram
        return x, weighted, np.einsum("ij,ij->i", x, weighted)

    def __call__(self, rows: Array) -> Likeness:
        x, _, squares = self._centred(rows)
        products = x @ self._weighted.T
        return Likeness(products, (squares[:, None] + self._squares - 2 * products).clip(0))


def _kernel(views: list[Likeness], slope: float, lengths: tuple[float, ...]) -> Array:
    squares = sum(view.squares / length**2 for view, length in zip(views, lengths, strict=True))
    return CONSTANT + (1 + slope * views[0].products) / np.sqrt(1 + squares)


class Ridge:
    """The tuned regression.

    Args:
        views: The examples in each view, with its space.
        targets: A flat row for each example.
        outputs: Has the examples' solutions as its training split. Errors are scored against those.
        scales: What each target has been divided by, if anything.

    Attributes:
        error: The score, with each example left out.
    """

    def __init__(
        self, views: list[tuple[Array, Space]], targets: Array, outputs: Side, scales: Array | float = 1.0
    ) -> None:
        self._views = [View(rows, as_side(rows, space).frame) for rows, space in views]
        self._mean = targets.mean(axis=0)
        among = [view(rows) for view, (rows, _) in zip(self._views, views, strict=True)]
        some = at_most(np.arange(len(targets)), TUNING)
        among_some = [Likeness(*(matrix[np.ix_(some, some)] for matrix in view)) for view in among]
        scaled = (targets[some] - self._mean) * outputs.frame.weights
        products = scaled @ (outputs.space.gram @ scaled.T)
        norms = np.concatenate([sizes(outputs, block) for block in outputs.blocks("train")])[some]
        scales = np.broadcast_to(scales, len(targets))[some]

        errors = {}
        for slope, lengths in product(SLOPES, product(LENGTHS, repeat=len(views))):
            values, vectors = np.linalg.eigh(_kernel(among_some, slope, lengths))
            for noise in NOISES:
                inverse = vectors / (values.clip(0) + noise) @ vectors.T
                left_out = np.sqrt(np.abs((inverse @ products * inverse).sum(axis=1))) / inverse.diagonal()
                errors[slope, lengths, noise] = score(scales * left_out, norms, FLOOR)
        (self._slope, self._lengths, noise), self.error = min(errors.items(), key=lambda item: item[1])
        matrix = _kernel(among, self._slope, self._lengths) + noise * np.eye(len(targets))
        self._weights = np.linalg.solve(matrix, targets - self._mean)

    def __call__(self, *rows: Array) -> Array:
        """The targets of new examples, given in each view."""
        among = [view(each) for view, each in zip(self._views, rows, strict=True)]
        return self._mean + _kernel(among, self._slope, self._lengths) @ self._weights
