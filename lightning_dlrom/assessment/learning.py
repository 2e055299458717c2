"""How the error falls with the number of solves, and what half of it would take."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lightning_dlrom.spectra import slope

# The rate is fitted to so many of the last points. Below the second figure, half the error is a thousand times away.
LAST_POINTS, FLAT = 4, 0.1
# A rate needs so many points. The last fourfold growth shows if the error has stopped falling, from so many solves on.
FEWEST_POINTS, FOURFOLD, ENOUGH = 3, 3.9, 60


@dataclass(frozen=True)
class ErrorBySolves:
    """Held-out relative errors of cheap fits to growing sets. No test or calibration solve enters them.

    Attributes:
        source: What was fitted, in words.
        solves: The size of each set, over all splits.
        errors: The error of each.

    >>> curve = ErrorBySolves("a kernel", [25, 100, 400], [0.4, 0.2, 0.1])
    >>> round(curve.rate, 9), curve.solves_for_half(400)
    (0.5, 1600)
    """

    source: str
    solves: list[int]
    errors: list[float]

    @property
    def rate(self) -> float | None:
        """r in error ∝ solves^−r; None with fewer than three points."""
        return self._rate_of_last(LAST_POINTS)

    def _rate_of_last(self, count: int) -> float | None:
        found = slope(np.array(self.errors[-count:]), np.array(self.solves[-count:]))
        return None if found is None or len(self.solves) < FEWEST_POINTS else -found

    @property
    def is_flat(self) -> bool:
        """Whether more solves have stopped helping. Few solves cannot show that."""
        recent = sum(FOURFOLD * size > self.solves[-1] for size in self.solves)
        rate = self._rate_of_last(recent + 1)
        return rate is not None and rate < FLAT and recent < len(self.solves) and self.solves[-1] >= ENOUGH

    def solves_for_half(self, solves: int) -> int | None:
        """solves · 2^(1/r) to two digits, or None if the error is not seen to fall."""
        if self.rate is None or self.rate < FLAT or self.is_flat:
            return None
        needed = solves * 2 ** (1 / self.rate)
        return int(round(needed, 1 - int(math.log10(needed))))

    def figures(self, solves: int) -> dict[str, Any]:
        """For the `metrics.json` of a fit on so many solves."""
        return {**asdict(self), "rate": self.rate, "solves_for_half": self.solves_for_half(solves)}
