"""Laws of a PDE's random input."""

from lightning_dlrom.fields.gaussian import GaussianField
from lightning_dlrom.fields.kernels import Exponential, Kernel, Matern, SquaredExponential
from lightning_dlrom.fields.laws import GaussianSeries, Joint, Law, Normal, Uniform, draw
from lightning_dlrom.fields.pointwise import Clipped, LogNormal, Pointwise, Thresholded

__all__ = [
    "Clipped",
    "Exponential",
    "GaussianField",
    "GaussianSeries",
    "Joint",
    "Kernel",
    "Law",
    "LogNormal",
    "Matern",
    "Normal",
    "Pointwise",
    "SquaredExponential",
    "Thresholded",
    "Uniform",
    "draw",
]
