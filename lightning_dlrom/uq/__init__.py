"""Statistics and posteriors over any forward map, which is passed as a callable."""

from lightning_dlrom.uq.estimators import Estimate, exceedance, mean, quantiles
from lightning_dlrom.uq.posterior import Likelihood, Mode, Posterior, infer
from lightning_dlrom.uq.propagation import Derived, OnRows, Statistics, propagate
from lightning_dlrom.uq.reduced import ReducedMap
from lightning_dlrom.uq.sensitivity import sobol_indices

__all__ = [
    "Derived",
    "Estimate",
    "Likelihood",
    "Mode",
    "OnRows",
    "Posterior",
    "ReducedMap",
    "Statistics",
    "exceedance",
    "infer",
    "mean",
    "propagate",
    "quantiles",
    "sobol_indices",
]
