"""Trained models in one self-contained file. Nothing here imports Lightning, W&B or Firedrake."""

from lightning_dlrom.surrogate.bounds import Prediction
from lightning_dlrom.surrogate.files import load
from lightning_dlrom.surrogate.forward import Surrogate, TrustWarning
from lightning_dlrom.surrogate.invertible import InvertibleSurrogate
from lightning_dlrom.surrogate.law import InputLaw

__all__ = ["InputLaw", "InvertibleSurrogate", "Prediction", "Surrogate", "TrustWarning", "load"]
