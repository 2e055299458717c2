"""What all DataModules share."""

import time
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pytorch_lightning import LightningDataModule

from lightning_dlrom.assessment.advice import Advice, Measure, advise
from lightning_dlrom.data.batches import Batch, EvaluationBatches, TrainingBatches
from lightning_dlrom.errors import InputError
from lightning_dlrom.namespace import PytorchLightningOnly
from lightning_dlrom.snapshots import BLOCK_VALUES, Snapshots, Split, split_by_index
from lightning_dlrom.spaces import Indices


class SnapshotDataModule(PytorchLightningOnly, LightningDataModule, ABC):
    """Serves a set of snapshots to a model of this library, which says how to encode them.

    Args:
        batch_size: Samples in a training batch on each device; by default the model's choice.
        seed: Fixes the samples, their splits and the order of batches.
        test_fraction: The share of all snapshots that is kept for the test.
        val_fraction: The share that chooses weights and settings.
        calibration_fraction: The share that calibrates the error bound.
        skip_failed: Go on without the samples whose solves failed.

    Attributes:
        seconds: How long it took to generate or read the snapshots.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        seed: int = 0,
        test_fraction: float = 0.1,
        val_fraction: float | None = None,
        calibration_fraction: float | None = None,
        skip_failed: bool = False,
    ) -> None:
        super().__init__()
        if seed < 0 or (batch_size is not None and batch_size < 1):
            raise InputError(
                f"The seed must not be negative and the batch size at least 1; got {seed} and {batch_size}."
            )
        self.batch_size, self.seed, self.skip_failed = batch_size, seed, skip_failed
        self.test_fraction, self.val_fraction, self.calibration_fraction = (
            test_fraction,
            val_fraction,
            calibration_fraction,
        )
        self.seconds = 0.0
        self._loaded: Snapshots | None = None

    @abstractmethod
    def _load(self) -> Snapshots:
        """Generate or read the set."""

    def load(self) -> Snapshots:
        """The snapshots, generated or read on first use."""
        if self._loaded is None:
            start = time.perf_counter()
            self._loaded = self._load()
            self.seconds = time.perf_counter() - start
        return self._loaded

    def working(self) -> AbstractContextManager[Any]:
        """A context that keeps solver workers alive between `load` and `advise`, if there are any."""
        return nullcontext()

    def split(self, indices: Indices) -> dict[Split, Indices]:
        """The positions of each split among independent samples with these indices."""
        val, calibration = (
            0.05 if share is None else share for share in (self.val_fraction, self.calibration_fraction)
        )
        return split_by_index(indices, self.test_fraction, val, calibration)

    def advise(self, tolerance: float, measure: Measure = "normalized") -> Advice:
        """The latent dimension for a tolerance, without training."""
        return advise(self.load(), tolerance, measure)

    def prepare_data(self) -> None:
        # Long work belongs here, where other ranks wait without DDP's time-out.
        self.load()

    def train_dataloader(self) -> TrainingBatches:
        model, size = self._model, self.batch_size or self._model.plan.batch_size
        return TrainingBatches(self._encoded("train"), size, self.seed, lambda: model.batches_seen, *self._ranks)

    def val_dataloader(self) -> EvaluationBatches:
        tensors = self._encoded("val")

        def fetch(rows: Any) -> Batch:
            return {name: tensor[rows] for name, tensor in tensors.items()}

        return EvaluationBatches(fetch, self.load().count("val"), 4 * self._model.plan.batch_size, *self._ranks)

    def test_dataloader(self) -> EvaluationBatches:
        """Pairs of flat NumPy rows in physical units, since tests are in full space and float64."""
        sides = self.load().inputs, self.load().outputs
        indices = sides[0].splits["test"]
        size = max(16, BLOCK_VALUES // max(side.space.size for side in sides))
        return EvaluationBatches(
            lambda rows: [side.take(indices[rows]) for side in sides], len(indices), size, *self._ranks
        )

    def predict_dataloader(self) -> EvaluationBatches:
        return self.test_dataloader()

    def _encoded(self, split: Split) -> Batch:
        device = self._model.trainer.strategy.root_device
        return {name: tensor.to(device) for name, tensor in self._model.encode(self.load(), split).items()}

    @property
    def _model(self) -> Any:
        if self.trainer is None:
            raise InputError("The model decides how snapshots are encoded: pass this to Trainer.fit as its datamodule.")
        return self.trainer.lightning_module

    @property
    def _ranks(self) -> tuple[int, int]:
        return self._model.trainer.global_rank, self._model.trainer.world_size
