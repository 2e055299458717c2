"""The kernel peers with the lists of their settings, and the search along those lists."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse as sp

from benchmarks.peers import kernel, libraries
from benchmarks.peers.transforms import Predictor, Setting, root_weights, training_rows, with_validation
from lightning_dlrom.assessment.errors import ErrorTally
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array, Field, Space

# A search sees so many POD coordinates of each output field. The regressions are linear in them, and the rest is
# what they predict worst, so it hardly changes which setting wins.
SEARCHED_MODES = 128
# The final POD may add this share of the error that the search found, which adds 0.5% to it in the mean square.
POD_SHARE = 0.1
# A step must lower the error to this share, so that the search does not wander on a plateau.
PROGRESS = 0.99


def compressed(snapshots: Snapshots) -> Snapshots:
    """The set with each output field replaced by its leading POD coordinates, so that a trial takes milliseconds."""
    from sklearn.utils.extmath import randomized_svd

    outputs = snapshots.outputs
    weighted = outputs.take(np.arange(len(outputs.rows))) * root_weights(outputs)
    coordinates, fields = np.empty((len(weighted), 0)), {}
    for name, field in outputs.space.fields.items():
        values = weighted[:, field.dofs.ravel()]
        modes = randomized_svd(values[outputs.splits["train"]], SEARCHED_MODES, n_iter=2, random_state=0)[2]
        dofs = coordinates.shape[1] + np.arange(len(modes))
        fields[name] = Field(dofs.reshape(1, 1, -1), np.empty((len(modes), 0)))
        coordinates = np.hstack([coordinates, values @ modes.T])
    space = Space(sp.eye_array(coordinates.shape[1], format="csr"), coordinates.shape[1:], fields, "vector")
    return replace(snapshots, outputs=Side(coordinates, space, outputs.splits))


def searched(error: Callable[[Setting], float], choices: dict[str, list[Any]]) -> tuple[Setting, float]:
    """From the middles, try each option's whole list in turn, and then take steps while any helps.

    A step may move two options that follow each other, since a longer kernel wants a smaller ridge, for example.

    Returns:
        The best setting found, and its error.
    """

    def setting(place: tuple[int, ...]) -> Setting:
        return {key: values[i] for (key, values), i in zip(choices.items(), place, strict=True)}

    def better(place: tuple[int, ...], trials: list[tuple[int, ...]]) -> tuple[int, ...]:
        inside = [trial for trial in trials if all(0 <= i < n for i, n in zip(trial, lengths, strict=True))]
        best = min(inside, key=at, default=place)
        return best if at(best) < PROGRESS * at(place) else place

    at, lengths = cache(lambda place: error(setting(place))), list(map(len, choices.values()))
    best, before = tuple((length - 1) // 2 for length in lengths), None
    for axis, length in enumerate(lengths):
        best = better(best, [(*best[:axis], i, *best[axis + 1 :]) for i in range(length)])
    while best != before:
        before = best
        for axis in range(len(lengths) - 1):
            pairs = product(range(best[axis] - 1, best[axis] + 2), range(best[axis + 1] - 1, best[axis + 1] + 2))
            best = better(best, [(*best[:axis], *pair, *best[axis + 2 :]) for pair in pairs])
    return setting(best), at(best)


@dataclass(frozen=True)
class KernelPeer:
    """A peer that is fitted in closed form.

    Attributes:
        fit: Takes the snapshots, the seconds and a setting.
        choices: The values that the search may give each option.
        profile: Its kernel, if leave-one-out can judge a setting. Otherwise the validation split does.
    """

    fit: Callable[..., Predictor]
    choices: dict[str, list[Any]]
    profile: kernel.Profile | None = None

    def tuned(self, snapshots: Snapshots, figure: str = "relative") -> Setting:
        """The setting with the least error by that figure, found without the test and calibration splits."""
        small = compressed(snapshots if self.profile is None else with_validation(snapshots))

        def error(setting: Setting) -> float:
            tally = ErrorTally(small.outputs.space, small.outputs.mean)
            try:
                with warnings.catch_warnings(action="ignore"):
                    tally.add(*self._held_out(small, setting))
            except ValueError:  # The system is singular, or a polynomial has more terms than there are snapshots.
                return np.inf
            return tally.overall()[figure] or np.inf

        choices = self.choices
        if snapshots.inputs.space.element == "parameters":
            choices = {**choices, "rank": [snapshots.inputs.space.size], "power": [0]}
        setting, least = searched(error, choices)
        return {**setting, "tolerance": max(POD_SHARE * least, libraries.FINEST_TOLERANCE)}

    def _held_out(self, snapshots: Snapshots, setting: Setting) -> tuple[Array, Array]:
        """Some solutions, and what a fit that has not seen them predicts."""
        if self.profile is not None:
            return training_rows(snapshots.outputs), kernel.leave_one_out(self.profile, snapshots, **setting)
        predict = self.fit(snapshots, 0.0, tolerance=libraries.FINEST_TOLERANCE, **setting)
        validation = snapshots.inputs.splits["val"]
        return snapshots.outputs.take(validation), predict(snapshots.inputs.take(validation))


# Inputs have a mean square length of 1, which sets the scale of the lengths. Features are searched first, since too
# few of them look like noise, and lead to a long kernel that more of them then cannot improve.
FEATURES: dict[str, list[Any]] = {
    "amplitude": [True, False],
    "rank": [4, 8, 16, 32, 64, 128, 256],
    "power": [-0.6, -0.3, -0.15, 0, 0.15, 0.3, 0.5],
}
RIDGE_REGRESSION: dict[str, list[Any]] = {
    **FEATURES,
    "length": [0.12, 0.18, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 5.6, 8, 11, 16, 32],
    "ridge": [1e-13, 1e-11, 1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1],
}
KERNEL_PEERS = {
    "tuned kernel": KernelPeer(kernel.tuned_kernel, RIDGE_REGRESSION, kernel.inverse_multiquadric),
    "POD + kernel ridge": KernelPeer(
        libraries.kernel_ridge,
        {
            **FEATURES,
            "gamma": [0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 1.0],
            "alpha": [1e-12, 1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2],
        },
    ),
    "EZyRB POD-RBF": KernelPeer(
        libraries.ezyrb_rbf,
        {
            **FEATURES,
            "kernel": ["cubic", "thin_plate_spline", "multiquadric", "inverse_multiquadric", "gaussian"],
            "epsilon": [0.03, 0.05, 0.1, 0.2, 0.3, 0.6, 1.2, 2.5, 5, 10],
            "smooth": [1e-11, 1e-9, 1e-7, 1e-5, 1e-3, 1e-2, 1e-1],
        },
    ),
    "EZyRB POD-GPR": KernelPeer(
        libraries.ezyrb_gpr,
        {**FEATURES, "nu": [1.5, 2.5, np.inf], "length": [2, 3, 5, 8, 15, 30, 60], "noise": [1e-12, 1e-8, 1e-6, 1e-4]},
    ),
    "pyMOR": KernelPeer(libraries.pymor, RIDGE_REGRESSION, kernel.gaussian),
}
