"""Conformal error bounds: the scores that a surrogate keeps, their quantiles, and what `predict` returns."""

import math
import re
from typing import Any, NamedTuple, Self

import numpy as np

DEFAULT_LEVEL = 0.95
# Sums of the scores' weights are exact only to round-off.
ROUND_OFF = 1e-9


class _Triple(NamedTuple):
    value: Any
    bound: Any
    flagged: Any


class Prediction(_Triple):
    """What `Surrogate.predict` returns, with one entry for each sample. It unpacks as `value, bound, flagged`.

    Attributes:
        value: The predicted solution.
        bound: The error, in the output space's norm, is below this with the probability asked for,
            for inputs from the training law. It is infinite where the input is flagged.
        flagged: Whether the input is unlike the training inputs.
        field_bounds: Such a bound for each field of the output, by name, in that field's own norm and unit.
    """

    field_bounds: dict[str, Any]

    def arrays(self) -> dict[str, Any]:
        """All of it by name, as files hold it. Each of several fields adds `bound_NAME`, in letters, digits and _."""
        several = self.field_bounds if len(self.field_bounds) > 1 else {}
        return {**self._asdict(), **{re.sub(r"\W", "_", f"bound_{name}"): bound for name, bound in several.items()}}


class Calibration(NamedTuple):
    """The scores error / scale of held-out snapshots, for hierarchical conformal prediction.

    Each of K cases has the weight 1 / (K + 1), which its rows share, and the new case has the rest at infinity. A
    quantile of that distribution then covers a row of a new case with at least its probability. With one row in each
    case, this is split conformal prediction.

    Attributes:
        scores: One increasing row for each bound: of the whole output, then of each of several fields.
        levels: The weight of the scores up to each one.
        n_cases: K.

    >>> calibration = Calibration.of(np.array([[1.0], [4.0], [2.0], [3.0]]), cases=np.array([0, 0, 1, 2]))
    >>> calibration.quantiles(0.5), calibration.quantiles(0.75), calibration.quantiles(0.8)
    (array([3.]), array([4.]), array([inf]))
    """

    scores: Any
    levels: Any
    n_cases: int

    @classmethod
    def of(cls, scores: Any, cases: Any) -> Self:
        """From scores with a row for each snapshot and a column for each bound, and the case of each row."""
        _, case, rows_in_case = np.unique(cases, return_inverse=True, return_counts=True)
        weights = 1 / (rows_in_case[case] * (len(rows_in_case) + 1))
        scores = np.where(np.isnan(scores), np.inf, scores).T
        order = np.argsort(scores, axis=1)
        return cls(np.take_along_axis(scores, order, axis=1), weights[order].cumsum(axis=1), len(rows_in_case))

    @classmethod
    def empty(cls) -> Self:
        """That of a surrogate with no bound."""
        return cls.of(np.empty((0, 1)), np.empty(0))

    def supports(self, level: float) -> bool:
        """Whether there are cases enough for a finite bound at a level."""
        return self.n_cases >= cases_needed(level)

    @property
    def highest_level(self) -> float:
        """K / (K + 1), rounded down to a whole per cent, or from 99% on to a hundredth of one."""
        steps = 100 if self.n_cases < 99 else 10_000
        return steps * self.n_cases // (self.n_cases + 1) / steps

    def quantiles(self, level: float) -> Any:
        """The factor from scale to bound, for each bound."""
        if not self.supports(level):
            return np.full(len(self.scores), np.inf)
        below = (self.levels[:, :-1] < level - ROUND_OFF).sum(axis=1)
        return self.scores[np.arange(len(below)), below]


def cases_needed(level: float) -> int:
    """The fewest calibration cases that give a finite bound at a level: level / (1 − level)."""
    return max(1, math.ceil(level / (1 - level) - ROUND_OFF))
