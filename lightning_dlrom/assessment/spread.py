"""How errors differ between samples, fields and times, and how the bound covers them."""

from dataclasses import dataclass

import numpy as np

from lightning_dlrom.assessment.coordinates import cases_of
from lightning_dlrom.assessment.error_scale import errors_of
from lightning_dlrom.assessment.errors import Approximation, OwnShapes, field_norms, headline
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.bounds import DEFAULT_LEVEL, ROUND_OFF

# The most test samples whose coverage is counted.
MOST_COUNTED = 1000


@dataclass(frozen=True)
class Spread:
    """An approximation's errors on a split.

    Attributes:
        by_sample: ‖e‖ by sample and field, over that sample's ‖u‖; or over the mean ‖u‖ if that is the `headline`.
        by_time: For trajectories, the mean ‖e(t)‖ by time and field, over the mean ‖u‖ of whole trajectories.
    """

    by_sample: Array
    by_time: Array | None

    @classmethod
    def of(cls, snapshots: Snapshots, split: Split, approximate: Approximation) -> "Spread":
        """From one pass."""
        space, blocks, states = snapshots.outputs.space, [], []
        for number, (mu, u) in enumerate(snapshots.blocks(split)):
            pair = [approximate(mu, u) - u, u]
            shapes = OwnShapes.of(snapshots, split, number * snapshots.block_size + np.arange(len(u)))
            blocks.append([field_norms(space, v) for v in pair] if shapes is None else shapes.field_norms(space, pair))
            states += [] if space.times is None else [_state_norms(space, pair[0])]
        errors, norms = np.concatenate(blocks, axis=1)
        mean = norms.mean(axis=0)
        sizes = norms if headline(snapshots.solved.outputs) == "relative" else mean
        by_time = np.concatenate(states).mean(axis=0) / np.where(mean > 0, mean, np.inf) if states else None
        return cls(errors / np.where(sizes > 0, sizes, np.inf), by_time)

    @property
    def of_worst_field(self) -> Array:
        """One error for each sample."""
        return self.by_sample.max(axis=1)


def _state_norms(space: Space, rows: Array) -> Array:
    """‖v(t)‖ by sample, time and field. A trajectory's squared norm is the mean of its states'."""
    filled = space.filled(rows)
    energies = filled * (space.gram @ filled.T).T
    count = len(space.field().dofs)
    sums = [energies[:, field.dofs.reshape(count, -1)].sum(axis=2) for field in space.fields.values()]
    return np.sqrt(count * np.stack(sums, axis=2).clip(0))


@dataclass(frozen=True)
class Coverage:
    """The error bound beside the true errors of test samples.

    Attributes:
        level: The probability that the bound is for.
        errors: ‖e‖ of each sample.
        bounds: Its bound, calibrated without its own case.
        is_independent: Whether the test split took no part in the calibration anyway.
    """

    level: float
    errors: Array
    bounds: Array
    is_independent: bool

    @classmethod
    def of(cls, surrogate: Surrogate, snapshots: Snapshots) -> "Coverage | None":
        """At the highest level up to 95% that the other cases support; None if there are none."""
        others = surrogate.calibration.n_cases - (not snapshots.own_test)
        if surrogate.error_scale is None or others < 1:
            return None
        level, scale = min(DEFAULT_LEVEL, 100 * others // (others + 1) / 100), surrogate.error_scale
        splits: list[Split] = ["test", "calibration"]
        blocks = (block for split in splits for block in errors_of(surrogate.network, snapshots, split))
        errors, scales = np.hstack([(found[:, 0], scale(mu, value).numpy()[:, 0]) for mu, value, found in blocks])
        cases, tests = cases_of(snapshots, *splits), snapshots.count("test")
        first, counted = tests * snapshots.own_test, min(tests, MOST_COUNTED)
        with np.errstate(divide="ignore", invalid="ignore"):
            quantiles = left_out_quantiles((errors / scales)[first:], cases[first:], cases[:counted], level)
        return cls(level, errors[:counted], quantiles * scales[:counted], snapshots.own_test)

    @property
    def covered(self) -> int:
        """How many errors are within their bound."""
        return int((self.errors <= self.bounds).sum())


def left_out_quantiles(scores: Array, cases: Indices, left_out: Indices, level: float) -> Array:
    """For each of some cases, the conformal quantile of the scores of all other cases, as `Calibration` takes it.

    >>> left_out_quantiles(np.array([1.0, 2.0, 3.0, 4.0]), np.arange(4), np.array([0, 3]), 0.5)
    array([3., 2.])
    """
    order = np.argsort(scores)
    scores, cases = np.append(scores[order], np.inf), cases[order]
    names, case, rows_in_case = np.unique(cases, return_inverse=True, return_counts=True)
    quantiles = []
    for name in left_out:
        weights = (cases != name) / (rows_in_case[case] * ((names != name).sum() + 1))
        quantiles.append(scores[np.searchsorted(weights.cumsum(), level - ROUND_OFF)])
    return np.array(quantiles)
