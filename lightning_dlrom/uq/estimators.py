"""Estimates from a few true values, the surrogate's values at the same inputs, and many more of the surrogate's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv, stdtrit

from lightning_dlrom.spaces import Array

FOLDS = 10


@dataclass(frozen=True)
class Estimate:
    """An unbiased estimate with its standard error and a confidence interval; numbers or arrays."""

    value: Any
    stderr: Any
    low: Any
    high: Any


def mean(true: Array, paired: Array, replicates: Array, level: float = 0.95) -> Estimate:
    """E q = E[q − β q̃] + β E q̃, which is unbiased however poor q̃ is.

    Each fold's β is fitted to the other folds, so that it is independent of the values that it multiplies.

    Args:
        true: q at K independent inputs; a sample may be an array.
        paired: q̃ at the same inputs.
        replicates: Independent unbiased estimates of E q̃, at least two.
        level: Of the interval.
    """
    count, centre = len(true), replicates.mean(axis=0)
    a, b = (x.reshape(count, -1) for x in (true, paired - centre))
    fold, betas = np.arange(count) % FOLDS, np.zeros(count)
    for number in range(min(FOLDS, count)):
        others = fold != number
        x, y = b[others] - b[others].mean(axis=0), a[others] - a[others].mean(axis=0)
        spread = np.vdot(x, x)
        betas[~others] = np.clip(np.vdot(x, y) / spread, -2, 2) if spread > 0 else 0.0
    corrected = (a - betas[:, None] * b).reshape(true.shape)
    few = corrected.var(axis=0, ddof=1) / count
    many = betas.mean() ** 2 * replicates.var(axis=0, ddof=1) / len(replicates)
    # Welch's degrees of freedom for a sum of two estimated variances.
    share = few / np.maximum(few + many, np.finfo(float).tiny)
    freedom = 1 / (share**2 / (count - 1) + (1 - share) ** 2 / (len(replicates) - 1))
    value, stderr = corrected.mean(axis=0), np.sqrt(few + many)
    quantile, tiny = stdtrit(freedom, (1 + level) / 2), np.finfo(float).tiny
    skew = np.mean(((corrected - value) / np.maximum(stderr, tiny)) ** 3, axis=0) / count**2
    # A skewed sample tends to miss its long tail, so the interval reaches further on that side.
    below, above = (np.maximum(quantile, -_hall(-quantile, sign * skew)) for sign in (-1, 1))
    return Estimate(value, stderr, value - below * stderr, value + above * stderr)


def _hall(quantile: Array, skew: Array) -> Array:
    """A quantile of the t statistic of an estimate with this skewness (Hall 1992), from its symmetric one."""
    shifted = quantile - skew / 6
    root = np.cbrt(1 + skew * shifted)
    return 3 * shifted / (root**2 + root + 1)


def _clopper_pearson(hits: int, trials: int, risk: float) -> tuple[float, float]:
    """Binomial bounds that each fail with at most the given risk."""
    low = betaincinv(hits, trials - hits + 1, risk) if hits else 0.0
    return float(low), float(betaincinv(hits + 1, trials - hits, 1 - risk)) if hits < trials else 1.0


def exceedance(true: Array, paired: Array, many: Array, threshold: float, level: float = 0.95) -> Estimate:
    """P(q > t) = P(q̃ > t) + P(only q exceeds) − P(only q̃ exceeds), with binomial bounds on each.

    Disagreements are rare, so a normal interval would often have no width. Being unbiased, the value
    can fall just outside [0, 1]; the interval cannot.
    """
    hit, guess, count, risk = true > threshold, paired > threshold, len(true), (1 - level) / 2
    missed, false, cheap = int((hit & ~guess).sum()), int((guess & ~hit).sum()), int((many > threshold).sum())
    plus, minus = (_clopper_pearson(hits, count, 0.45 * risk) for hits in (missed, false))
    base = _clopper_pearson(cheap, len(many), 0.1 * risk)
    stderr = np.sqrt((hit.astype(float) - guess).var(ddof=1) / count + (many > threshold).var() / len(many))
    low, high = np.clip([base[0] + plus[0] - minus[1], base[1] + plus[1] - minus[0]], 0, 1).tolist()
    return Estimate(cheap / len(many) + (missed - false) / count, float(stderr), low, high)


def quantiles(true: Array, paired: Array, many: Array, probabilities: list[float]) -> list[float]:
    """Quantiles of the corrected distribution function F̃ + (F_true − F_paired), rearranged to be monotone."""
    values = np.concatenate([many, true, paired])
    weights = np.repeat([1 / len(many), 1 / len(true), -1 / len(true)], [len(many), len(true), len(true)])
    order = np.argsort(values, kind="stable")
    gaps, cumulative = np.diff(values[order]), np.cumsum(weights[order])[:-1]
    return [float(values.min() + gaps @ (cumulative < p)) for p in probabilities]
