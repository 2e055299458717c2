"""The tricks that our models use, for the peers too: logarithms, equal units, principal components, log-amplitudes."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array

Predictor = Callable[[Array], Array]
Setting = dict[str, Any]

# The most principal components of an input field that a search may ask for.
MOST_COMPONENTS = 256
# Components with less than this share of the first one's variance are round-off.
ROUND_OFF = 1e-20


def training_rows(side: Side) -> Array:
    """The training split alone, without symmetric images."""
    return side.take(side.splits["train"])


def with_validation(snapshots: Snapshots) -> Snapshots:
    """The set whose training split holds the validation split too, as it does for our final model."""
    splits = snapshots.inputs.splits
    splits = {**splits, "train": np.union1d(splits["train"], splits["val"])}
    inputs, outputs = (Side(side.rows, side.space, splits) for side in (snapshots.inputs, snapshots.outputs))
    return replace(snapshots, inputs=inputs, outputs=outputs)


def root_weights(side: Side) -> Array:
    """The w for which |w·v| is about ‖v‖: the roots of the row sums of the mass matrix's sizes."""
    return np.sqrt(abs(side.space.gram).sum(axis=1))


@lru_cache(maxsize=1)
def _principal_components(side: Side) -> tuple[Array, Array]:
    """The rows that take a centred input to its principal components, and their variances."""
    from sklearn.utils.extmath import randomized_svd

    weights = side.frame.weights * root_weights(side)
    rows = (side.warp(training_rows(side)) - side.mean) * weights
    _, values, modes = randomized_svd(rows, min(MOST_COMPONENTS, *rows.shape), n_iter=2, random_state=0)
    kept = values**2 > ROUND_OFF * values[0] ** 2
    return modes[kept] * weights, values[kept] ** 2 / len(rows)


def features(inputs: Side, rank: int, power: float) -> Predictor:
    """What a careful user would feed a kernel, with a mean square length of 1.

    Args:
        inputs: Parameters are standardised. Fields give principal components, of their logarithm if lognormal.
        rank: The number of components.
        power: Each component is divided by this power of its deviation.
    """
    side = inputs.unskewed
    if side.space.element == "parameters":
        return lambda rows: (side.warp(rows) - side.mean) / side.frame.unit / side.space.size**0.5
    modes, variances = (part[:rank] for part in _principal_components(side))
    scales = variances ** (power / 2)
    scales *= np.sqrt((variances / scales**2).sum())
    return lambda rows: (side.warp(rows) - side.mean) @ modes.T / scales


class Targets:
    """What a kernel regresses: centred rows in which every field has size 1, so that errors there are relative ones.

    Args:
        outputs: The solutions.
        amplitude: Whether each field is split into u/‖u‖ and log‖u‖. It is not if some solution vanishes.

    Attributes:
        rows: The targets of the training split.
    """

    def __init__(self, outputs: Side, amplitude: bool) -> None:
        self.weights, self.field_of = root_weights(outputs), np.zeros(outputs.space.size, int)
        weighted, sizes = training_rows(outputs) * self.weights, []
        for number, field in enumerate(outputs.space.fields.values()):
            self.field_of[field.dofs.ravel()] = number
            sizes.append(np.linalg.norm(weighted[:, field.dofs.ravel()], axis=1))
        norms = np.stack(sizes, axis=1)
        self.amplitude, self.units = amplitude and norms.min() > 0, np.sqrt(np.mean(norms**2, axis=0))
        if self.amplitude:
            rows = np.hstack([weighted / norms[:, self.field_of], np.log(norms)])
        else:
            rows = weighted / self.units[self.field_of]
        self.mean = rows.mean(axis=0)
        self.rows = rows - self.mean

    def restore(self, rows: Array) -> Array:
        """The solutions that have these targets."""
        values, log_norms = np.split(rows + self.mean, [len(self.weights)], axis=1)
        sizes = np.exp(log_norms) if self.amplitude else self.units
        return values * sizes[..., self.field_of] / self.weights

    def rank(self, tolerance: float) -> int:
        """The fewest POD modes that leave a root mean square error of at most `tolerance`."""
        rows = self.rows if len(self.rows) < self.rows.shape[1] else self.rows.T
        tails = np.cumsum(np.linalg.eigvalsh(rows @ rows.T)) / len(self.rows)
        return max(1, int((tails > tolerance**2).sum()))
