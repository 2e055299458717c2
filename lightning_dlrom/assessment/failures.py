"""Learns where solves fail, from the inputs that failed and those that did not."""

import numpy as np
import scipy.optimize
from scipy.special import expit
from torch import nn

from lightning_dlrom.assessment.coordinates import Coordinates, some_rows
from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.assessment.holes import CENTRES, SQUASH
from lightning_dlrom.nn.guard import Affine, Balls, Likely
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array

# The least distance that float32 tells from none, since distances come from differences of squares.
SAME_POINT = 0.002
# Enough units to enclose a few regions, and few enough to fit in a tenth of a second.
UNITS, ITERATIONS = 12, 300
MOST_ROWS = 4096
# Penalties on the weights, in units of one row's log-likelihood: for a sharp edge, and for a region among many
# coordinates that do not matter.
PENALTIES = (0.03, 0.3, 1.5)
FOLDS = 3
# Added to a squared weight, so that the penalty has a gradient at zero.
SMOOTHING = 1e-4


def failure_checks(snapshots: Snapshots, coordinates: Coordinates) -> list[nn.Module]:
    """Checks of coordinates that flag each input whose solve failed, and the regions where solves mostly do."""
    if snapshots.failed_inputs is None or not len(snapshots.failed_inputs):
        return []
    failed = on_arrays(coordinates.layer)(np.array(snapshots.failed_inputs, np.float64))
    failed = failed[np.isfinite(failed).all(axis=1)]
    if not len(failed):
        return []
    metric = SQUASH * np.eye(failed.shape[1])
    points = Balls(metric, np.tanh(failed[some_rows(len(failed), CENTRES)] @ metric), SAME_POINT, flag_inside=True)
    succeeded = coordinates.seen
    if (true := snapshots.without_labels) is not None:  # A teacher labels inputs on which the solver would fail, too.
        blocks = (block for split in ("train", "val") for block in true.inputs.blocks(split))
        succeeded = np.vstack([on_arrays(coordinates.layer)(block) for block in blocks])
    return [points, *filter(None, [_region_check(succeeded, failed)])]


def _region_check(succeeded: Array, failed: Array) -> Likely | None:
    """Flags where a solve is likelier to fail than not, by a classifier with one hidden layer.

    There is none if cross-validation finds that failures do not depend on the input, as when a cluster's node dies.
    """
    kept = [rows[some_rows(len(rows), MOST_ROWS)] for rows in (succeeded, failed)]
    x, y = np.concatenate(kept), np.repeat([0.0, 1.0], [len(rows) for rows in kept])
    fold = np.arange(len(x)) % FOLDS

    def mistakes(penalty: float) -> int:
        wrong = 0
        for held in (fold == number for number in range(FOLDS)):
            layers = _classifier(x[~held], y[~held], penalty)
            wrong += int(np.sum((_forward(layers, x[held])[1] > 0) != y[held]))
        return wrong

    fewest, penalty = min((mistakes(penalty), penalty) for penalty in PENALTIES)
    if fewest >= y.sum():  # No better than flagging nothing.
        return None
    first, shifts, second, level = _classifier(x, y, penalty)
    return Likely(nn.Sequential(Affine(first, shifts), nn.Tanh(), Affine(second[:, None], level)))


def _forward(layers: list[Array], x: Array) -> tuple[Array, Array]:
    """The hidden units h = tanh(xA + a), and the log odds h·b + c."""
    first, shifts, second, level = layers
    hidden = np.tanh(x @ first + shifts)
    return hidden, hidden @ second + level


def _classifier(x: Array, y: Array, penalty: float) -> list[Array]:
    """(A, a, b, c) that minimise the cross-entropy plus penalty · (Σᵢ |row i of A| + |b|² / UNITS).

    The first term of the penalty is a group lasso, which drops the coordinates that do not matter.
    """
    splits = np.cumsum([x.shape[1] * UNITS, UNITS, UNITS])

    def unpacked(weights: Array) -> list[Array]:
        first, *others = np.split(weights, splits)
        return [first.reshape(-1, UNITS), *others]

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        first, _, second, _ = layers = unpacked(weights)
        hidden, odds = _forward(layers, x)
        lengths = np.sqrt(np.square(first).sum(axis=1, keepdims=True) + SMOOTHING)
        loss = np.sum(np.logaddexp(0, odds) - y * odds) + penalty * (lengths.sum() + second @ second / UNITS)
        outer = expit(odds) - y
        inner = outer[:, None] * second * (1 - hidden**2)
        gradients = [
            x.T @ inner + penalty * first / lengths,
            inner.sum(axis=0),
            outer @ hidden + 2 * penalty * second / UNITS,
            outer.sum(),
        ]
        return loss, np.concatenate([np.ravel(gradient) for gradient in gradients])

    start = np.random.default_rng(0).standard_normal(splits[-1] + 1)
    start[: splits[0]] /= np.sqrt(x.shape[1])
    found = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS}
    )
    return unpacked(found.x)
