"""The two-phase permeability of the Fourier neural operator paper (Li et al. 2021), for `--preset fno`."""

import numpy as np

from lightning_dlrom.fields import GaussianSeries, Thresholded
from lightning_dlrom.spaces import Array


class TwoPhase(Thresholded):
    """Permeability 3 or 12 by the sign of a Gaussian field of covariance (−Δ + 9)⁻², with Neumann conditions.

    The recipe's source is 10 where the paper's is 1, so μ is the logarithm of 10 times that permeability.

    Args:
        waves: Cosines along each side. The constant is left out, so the field has mean zero.
    """

    def __init__(self, waves: int = 40) -> None:
        def terms(x: Array) -> Array:
            k = np.arange(waves)
            cosines = np.cos(np.pi * k[:, None, None] * x.T) * np.where(k, 2**0.5, 1.0)[:, None, None]
            sizes = 1 / (np.pi**2 * np.add.outer(k**2, k**2).ravel() + 9)
            first, second = np.divmod(order := np.argsort(-sizes, kind="stable")[1:], waves)
            return sizes[order, None] * cosines[first, 0] * cosines[second, 1]

        super().__init__(GaussianSeries(terms), np.log(30), np.log(120))
