"""Deep-learning reduced order models of PDEs with random inputs, on PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_dlrom.callbacks.tails import EigenvalueTails as EigenvalueTails
    from lightning_dlrom.data.arrays import ArrayDataModule as ArrayDataModule
    from lightning_dlrom.data.batches import Batch as Batch
    from lightning_dlrom.data.generated import ProblemDataModule as ProblemDataModule
    from lightning_dlrom.models.dlrom import DLROM as DLROM
    from lightning_dlrom.models.invertible import InvertibleOperator as InvertibleOperator
    from lightning_dlrom.models.loss import Loss as Loss
    from lightning_dlrom.surrogate import load as load
    from lightning_dlrom.workflows.run import Run as Run

# Imported on first use, so that `load` and the solver workers never pay for Lightning.
_HOMES = {
    "ArrayDataModule": "data.arrays",
    "Batch": "data.batches",
    "DLROM": "models.dlrom",
    "InvertibleOperator": "models.invertible",
    "Loss": "models.loss",
    "Run": "workflows.run",
    "EigenvalueTails": "callbacks.tails",
    "ProblemDataModule": "data.generated",
    "load": "surrogate",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
