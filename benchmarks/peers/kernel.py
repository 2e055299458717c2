"""Kernel ridge regression between principal components, whose leave-one-out error has a closed form."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import inv

from benchmarks.peers.transforms import Predictor, Targets, features, training_rows
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array

Profile = Callable[[Array], Array]
"""A kernel as a function of s = |x − y|²/ℓ²."""


def inverse_multiquadric(s: Array) -> Array:
    """(1 + s)^−½."""
    return 1 / np.sqrt(1 + s)


def gaussian(s: Array) -> Array:
    """exp(−s/2)."""
    return np.exp(-s / 2)


def _squared_distances(x: Array, y: Array) -> Array:
    return ((x**2).sum(axis=1)[:, None] + (y**2).sum(axis=1) - 2 * x @ y.T).clip(0)


def _system(profile: Profile, x: Array, ridge: float) -> Array:
    return profile(_squared_distances(x, x)) + ridge * np.eye(len(x))


def leave_one_out(
    profile: Profile, snapshots: Snapshots, rank: int, power: float, length: float, ridge: float, amplitude: bool
) -> Array:
    """Each training solution as the others predict it: yᵢ − (Ay)ᵢ/Aᵢᵢ with A = (K + λI)⁻¹, which is Rippa's formula."""
    x = features(snapshots.inputs, rank, power)(training_rows(snapshots.inputs)) / length
    targets, inverse = Targets(snapshots.outputs, amplitude), inv(_system(profile, x, ridge), assume_a="pos")
    return targets.restore(targets.rows - inverse @ targets.rows / inverse.diagonal()[:, None])


def on_features(regress: Callable[..., Predictor]) -> Callable[..., Predictor]:
    """A peer that takes snapshots, made of a regression from the inputs' features to the targets' rows."""

    def fit(
        snapshots: Snapshots, seconds: float, rank: int = 32, power: float = 0.0, amplitude: bool = False, **rest: Any
    ) -> Predictor:
        encode, targets = features(snapshots.inputs, rank, power), Targets(snapshots.outputs, amplitude)
        predict = regress(encode(training_rows(snapshots.inputs)), targets, **rest)
        return lambda rows: targets.restore(predict(encode(rows)).reshape(len(rows), -1))

    return fit


@on_features
def tuned_kernel(x: Array, targets: Targets, length: float, ridge: float, tolerance: float) -> Predictor:
    """An inverse multiquadric from the input's principal components to the output's."""
    from sklearn.utils.extmath import randomized_svd

    centres = x / length
    modes = randomized_svd(targets.rows, targets.rank(tolerance), n_iter=2, random_state=0)[2]
    weights = np.linalg.solve(_system(inverse_multiquadric, centres, ridge), targets.rows @ modes.T)
    return lambda rows: inverse_multiquadric(_squared_distances(rows / length, centres)) @ weights @ modes
