"""Numbers written with as many figures as their spread needs, so that 300.1 and 300.2 stay apart."""

import math

import numpy as np

from lightning_dlrom.spaces import Array

# Other tables have four figures, and float64 holds fifteen.
MIN_FIGURES, MAX_FIGURES = 4, 15
# An uncertainty is customarily given to two figures.
SPREAD_FIGURES = 2
# A default threshold has three figures or more, and its rounding moves its probability by at most 2% of itself.
THRESHOLD_FIGURES, THRESHOLD_SLACK = 3, 0.02


def written(value: float, spread: float = 0.0) -> str:
    """The value as text, down to the second figure of its spread; in full if it has none.

    >>> written(300.123456, 0.004), written(0.123456, 0.5), written(300.25)
    ('300.1235', '0.1235', '300.25')
    """
    if not (0 < spread < math.inf and 0 < abs(value) < math.inf):
        return f"{value:.{MAX_FIGURES}g}"
    figures = math.floor(math.log10(abs(value))) - math.floor(math.log10(spread)) + SPREAD_FIGURES
    return f"{value:.{min(max(figures, MIN_FIGURES), MAX_FIGURES)}g}"


def round_quantile(samples: Array, probability: float) -> float:
    """A quantile of the samples, rounded to the fewest figures that about as many of them exceed.

    >>> round_quantile(np.linspace(300, 300.4, 1001), 0.9)
    300.36
    """
    exact = float(np.quantile(samples, probability))
    above = int((samples > exact).sum())
    for figures in range(THRESHOLD_FIGURES, MAX_FIGURES + 1):
        rounded = float(f"{exact:.{figures}g}")
        if abs(int((samples > rounded).sum()) - above) <= THRESHOLD_SLACK * above:
            return rounded
    return exact
