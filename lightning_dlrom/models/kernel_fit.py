"""The closed-form candidate: a kernel regression of POD coefficients, tuned and scored by cross-validation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.coordinates import some_rows
from lightning_dlrom.assessment.scores import score, sizes
from lightning_dlrom.models.features import applied, input_transform, stacked
from lightning_dlrom.models.held_out import folds
from lightning_dlrom.models.kernel_tuning import (
    MAX_SEPARATE,
    MOST_STEPS,
    PROFILES,
    by_gradients,
    by_likelihood,
    isotropic,
    likelier,
)
from lightning_dlrom.models.regression import BILINEAR, Kernel
from lightning_dlrom.nn.dense import Chart, InverseChart
from lightning_dlrom.nn.kernels import KernelSum
from lightning_dlrom.reduction import Basis, is_best_centred
from lightning_dlrom.snapshots import USUAL_RANK, Side, Snapshots
from lightning_dlrom.spaces import Array, Indices

# Cross-validation holds out so many cases, or more if the kernel is tuned only once, in at most so many folds.
CASES, RANKING_CASES, FOLDS = 24, 100, 8
# The most training snapshots that compare transforms, that rank profiles by likelihood, that fit the best of those,
# and that compare kernels. Each step then takes under a second.
QUICK, RANKING, LIKELY, THOROUGH = 400, 200, 500, 1600
# The most held-out snapshots that are read.
MOST_HELD_OUT = 256
# Input modes stop at the round-off of float32 or of their POD, or where a query would spend more on them than on
# the kernel.
FLOAT32_TOLERANCE, POD_TOLERANCE, INPUT_MODES = 1e-6, 1e-7, 256
# How many numbers stand for a solution in the bilinear term. Set on Darcy's validation split.
STATES = 48
# A bilinear term doubles the cost of a query, so it must leave at most this share of the error.
BILINEAR_WORTHWHILE = 0.95
# The factors on that term's weight and on the kernel's length, in the two kinds of step that are tried.
BILINEAR_STEPS = ((15.0, 1.0), (0.25, 2.0))

# A kernel that is tuned by likelihood on more snapshots has gained up to this factor.
MORE_SNAPSHOTS_GAIN = 2.0

Tuner = Callable[[Tensor, Tensor], Kernel]


@dataclass(frozen=True)
class Transforms:
    """What is done to the snapshots before a map sees them.

    Attributes:
        inputs: With the logarithm taken where it is to be.
        amplitude: Whether a log-amplitude is split off the solutions.
    """

    inputs: Side
    amplitude: bool


@dataclass(frozen=True)
class KernelFit:
    """A tuned kernel.

    Attributes:
        to_features: The layer from flat inputs to what the kernel sees.
        amplitude: Whether it regresses a log-amplitude and a shape.
        kernels: Its hyperparameters in each fold. The first, which saw no validation snapshot, is the one in use.
        bilinear: Whether it has products of input and solution too.
        errors: ‖e‖ and ‖u‖ of the held-out snapshots, for each fold.
    """

    to_features: nn.Module
    amplitude: bool
    kernels: list[Kernel]
    bilinear: bool
    errors: list[tuple[Array, Array]]

    def score(self, floor: float, count: int | None = None) -> float:
        """Its `scores.score` on the first so many folds, or on all."""
        errors, norms = np.hstack(self.errors[:count])
        return score(errors, norms, floor)

    def regression(self, x: Tensor, y: Tensor, targets: Tensor) -> KernelSum:
        """The regression of any targets on features x, for snapshots whose POD coefficients are y."""
        kernel = self.kernels[0]
        if not self.bilinear:
            return kernel.fit(x, targets)
        states = level_chart(y, self.amplitude)(y)[:, :STATES]
        return kernel.fit_bilinear(kernel.fit(x, states), x, states, targets)

    def shares(self, snapshots: Snapshots) -> Tensor:
        """The share of each training snapshot in the plain regression's answer to each validation input."""
        x = applied(self.to_features, snapshots.inputs, "train", augmented=True)
        return self.kernels[0].shares(x, applied(self.to_features, snapshots.inputs, "val"))


def level_chart(y: Tensor, amplitude: bool) -> Chart:
    """A chart that does not scale up small modes, so that each counts as it does in the error."""
    chart = Chart(y, amplitude)
    chart.scale.fill_(1.0)
    return chart


class CrossValidation:
    """Some snapshots as features and coefficients, on which kernels are tuned and scored fold by fold.

    Args:
        snapshots: The set. Only its training and validation splits are read.
        transforms: Of its inputs and solutions.
        dtype: Of the features.
        floor: Of the score.
        quick: Whether to take few snapshots and modes, which is enough to compare transforms.
    """

    def __init__(
        self, snapshots: Snapshots, transforms: Transforms, dtype: torch.dtype, floor: float, quick: bool = False
    ) -> None:
        self.snapshots, self.amplitude, self.floor, outputs = snapshots, transforms.amplitude, floor, snapshots.outputs
        input_modes, output_modes = (USUAL_RANK, USUAL_RANK) if quick else (INPUT_MODES, 2 * USUAL_RANK)
        tolerance = POD_TOLERANCE if dtype == torch.float64 else FLOAT32_TOLERANCE
        self.to_features = input_transform(transforms.inputs, input_modes, tolerance, dtype, False, {})
        self.basis = Basis.fit(outputs, output_modes, centred=is_best_centred(outputs, self.amplitude))
        held = [fold[some_rows(len(fold), MOST_HELD_OUT)] for fold in folds(snapshots, CASES, FOLDS)]
        train = outputs.splits["train"]
        self.rows = np.union1d(train[some_rows(len(train), QUICK if quick else THOROUGH)], np.concatenate(held))
        self.held = [torch.from_numpy(np.isin(self.rows, fold)) for fold in held]

    @cached_property
    def _all_held(self) -> list[Tensor]:
        """The rows that each fold holds out, followed by those of further folds."""
        further = folds(self.snapshots, RANKING_CASES, FOLDS)[len(self.held) :]
        return self.held + [torch.from_numpy(np.isin(self.rows, fold)) for fold in further]

    @cached_property
    def _columns(self) -> list[Tensor]:
        """x, y, ‖u‖ and the norm of what the basis misses."""
        inputs, outputs, analysis = self.snapshots.inputs, self.snapshots.outputs, self.basis.analysis(torch.float64)

        def columns(rows: Indices) -> list[Tensor]:
            u = outputs.take(rows)
            y, whole = analysis(torch.from_numpy(u)), torch.from_numpy(sizes(outputs, u - self.basis.frame.offset))
            missed = (whole**2 - y.square().sum(dim=1)).clamp_min(0).sqrt()
            return [
                self.to_features(torch.from_numpy(inputs.take(rows))).double(),
                y,
                torch.from_numpy(sizes(outputs, u)),
                missed,
            ]

        blocks = np.array_split(self.rows, 1 + len(self.rows) // self.snapshots.block_size)
        return stacked(map(columns, blocks), len(self.rows))

    def _seen(self, held: Tensor) -> tuple[Indices, Chart]:
        """The rows that a fold learns from, and the chart of their coefficients."""
        # Shuffled, since a tuner may read only the first rows, and files are often sorted by a parameter.
        seen = np.random.default_rng(0).permutation(np.flatnonzero(~held.numpy()))
        return seen, level_chart(self._columns[1][seen], self.amplitude)

    def tuned(self, tuner: Tuner, most: int | None = None, count: int | None = None) -> list[Kernel]:
        """A kernel for each fold or the first `count`, tuned on at most so many snapshots that it does not hold out."""
        x, y = self._columns[:2]
        return [tuner(x[seen[:most]], chart(y[seen[:most]])) for seen, chart in map(self._seen, self.held[:count])]

    def scored(self, kernels: list[Kernel], bilinear: bool = False) -> KernelFit:
        """The errors of each fold's kernel on what that fold holds out."""
        x, y, norms, missed = self._columns
        errors = []
        for kernel, held in zip(kernels, self._all_held, strict=False):
            seen, chart = self._seen(held)
            fit = KernelFit(self.to_features, self.amplitude, [kernel], bilinear, [])
            predicted = InverseChart(chart)(fit.regression(x[seen], y[seen], chart(y[seen]))(x[held]))
            errors.append((torch.hypot((predicted - y[held]).norm(dim=1), missed[held]).numpy(), norms[held].numpy()))
        return KernelFit(self.to_features, self.amplitude, kernels, bilinear, errors)

    @property
    def has_few_features(self) -> bool:
        """Whether the snapshots can tell a length and a warp for each feature."""
        return self._columns[0].shape[1] <= min(MAX_SEPARATE, len(self.rows) / 2)

    def merit(self, fit: KernelFit) -> float:
        """What kernels are ranked by, with the least first."""
        return fit.score(self.floor) / (BILINEAR_WORTHWHILE if fit.bilinear else 1.0)

    def quick_score(self) -> float:
        """The score of the simplest kernel."""
        return self.scored(self.tuned(isotropic)).score(self.floor)

    def by_gradients(self) -> KernelFit:
        """The best kernel whose metric comes from a first fit's gradients, with or without the bilinear term."""
        # A metric that is learnt from few snapshots may be worse than none.
        tunings = map(self.tuned, (by_gradients, isotropic) if len(self.rows) <= LIKELY else (by_gradients,))
        fits = [self.scored(kernels, bilinear) for kernels in tunings for bilinear in (False, True)]
        leader = min(fits, key=self.merit)
        return self._more_bilinear(leader) if leader.bilinear else leader

    def _more_bilinear(self, fit: KernelFit) -> KernelFit:
        """Give the bilinear term more weight, and then the radial one a greater length, for as long as that pays."""
        for weight, length in BILINEAR_STEPS:
            for _ in range(MOST_STEPS):
                kernels = [replace(k, bilinear=weight * k.bilinear, metric=k.metric / length) for k in fit.kernels]
                trial = self.scored(kernels, bilinear=True)
                if not self.merit(trial) < BILINEAR_WORTHWHILE * self.merit(fit):
                    break
                fit = trial
            if fit.kernels[0].bilinear == BILINEAR:
                break
        return fit

    def by_likelihood(self, profile: str) -> KernelFit:
        """The likeliest kernel of a profile, tuned in the first fold.

        Its score only ranks it among its kind. That needs no further tuning, and so can afford many more folds.
        """
        kernels = self.tuned(partial(by_likelihood, profile=profile), RANKING, count=1)
        return self.scored(kernels * len(self._all_held))

    def likelier(self, fit: KernelFit, most: int) -> KernelFit:
        """A kernel from `by_likelihood`, tuned further in each fold on at most so many snapshots."""
        return self.scored(self.tuned(partial(likelier, start=fit.kernels[0]), most))


def likeliest(validations: list[CrossValidation]) -> tuple[CrossValidation, KernelFit]:
    """The transforms and then the profile with the least held-out error, among kernels tuned by likelihood."""
    tried = [(each, each.by_likelihood(PROFILES[0])) for each in validations]
    validation, fit = min(tried, key=lambda pair: pair[0].merit(pair[1]))
    return validation, min(fit, *map(validation.by_likelihood, PROFILES[1:]), key=validation.merit)


def best_kernel(snapshots: Snapshots, transforms: Iterator[Transforms], dtype: torch.dtype, floor: float) -> KernelFit:
    """The kernel with the least held-out error.

    Args:
        snapshots: The set. Only its training and validation splits are read.
        transforms: Those to use, and then others that are tried if there are few features.
        dtype: Of the features.
        floor: Of the score.
    """
    first = CrossValidation(snapshots, next(transforms), dtype, floor)
    fits = [first.by_gradients()]
    if first.has_few_features:
        validation, start = likeliest([first, *(CrossValidation(snapshots, t, dtype, floor) for t in transforms)])
        if validation is not first:
            fits.append(validation.by_gradients())
        fits.append(likely := validation.likelier(start, RANKING))
        if len(first.rows) > RANKING and first.merit(likely) < MORE_SNAPSHOTS_GAIN * min(map(first.merit, fits)):
            fits.append(validation.likelier(likely, LIKELY))
    return min(fits, key=first.merit)
