"""Trained models in one self-contained file. Nothing here imports Lightning, W&B or Firedrake."""

from lightning_dlrom.surrogate.bounds import Prediction
from lightning_dlrom.surrogate.files import load
from lightning_dlrom.surrogate.forward import Surrogate, TrustWarning
from lightning_dlrom.surrogate.invertible import InvertibleSurrogate

__all__ = ["InvertibleSurrogate", "Prediction", "Surrogate", "TrustWarning", "load"]
