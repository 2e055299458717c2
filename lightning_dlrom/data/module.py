"""What all DataModules share."""

import itertools
import time
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, get_args

import numpy as np
import torch
from pytorch_lightning import LightningDataModule

from lightning_dlrom.assessment.advice import Advice, Measure, advise
from lightning_dlrom.choices import announce
from lightning_dlrom.data.batches import VAL_BATCH_FACTOR, EvaluationBatches, TrainingBatches
from lightning_dlrom.data.failures import describe, without
from lightning_dlrom.data.lessons import Unaided
from lightning_dlrom.data.screening import find_faults
from lightning_dlrom.data.splits import BOUND_FROM, Splits, split_by_index, with_enough_calibration
from lightning_dlrom.errors import InputError
from lightning_dlrom.namespace import PytorchLightningOnly
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.teachers.selection import Kind


class SnapshotDataModule(PytorchLightningOnly, LightningDataModule, ABC):
    """Serves a set of snapshots as batches of pairs (μ, u). A new source of snapshots defines `_load`.

    Args:
        batch_size: Samples in a training batch on each device; by default the model's choice.
        seed: Fixes the samples, their splits and the order of batches.
        test_fraction: The share of all snapshots that is kept for the test.
        val_fraction: The share that chooses weights and settings.
        calibration_fraction: The share that calibrates the error bound. By default it is enough for a finite 95%
            bound from 60 cases on.
        skip_failed: Go on without the samples whose solves failed, or that look so.
        keep_outliers: Take snapshots that look blank, blown up or like noise to be sound.
        teacher: What labels further inputs when solves are few. "auto" takes the best one, if it helps.
        n_labels: The most labels.

    Attributes:
        default_batch_size: What holds without `batch_size`. A fit sets it to suit its model.
        seconds: How long it took to generate or read the snapshots.
        teaching: The number of tangents, and the seconds of each stage, once `teach` has looked for a teacher.
        teaching_seconds: How long that took in this process.
    """

    # Whether releases up to 0.3 read such a set in another way, which a checkpoint may have been trained on.
    _was_read_otherwise = False

    def __init__(
        self,
        batch_size: int | None = None,
        seed: int = 0,
        test_fraction: float = 0.1,
        val_fraction: float | None = None,
        calibration_fraction: float | None = None,
        skip_failed: bool = False,
        keep_outliers: bool = False,
        teacher: Kind = "auto",
        n_labels: int = 4096,
    ) -> None:
        super().__init__()
        if seed < 0 or (batch_size is not None and batch_size < 1):
            raise InputError(
                f"The seed must not be negative and the batch size at least 1; got {seed} and {batch_size}."
            )
        if teacher not in get_args(Kind) or n_labels < 1:
            raise InputError(
                f"teacher must be one of {', '.join(get_args(Kind))}, and n_labels at least 1; "
                f"got {teacher!r} and {n_labels}."
            )
        self.teacher, self.n_labels = teacher, n_labels
        self.batch_size, self.seed, self.skip_failed = batch_size, seed, skip_failed
        self.test_fraction, self.val_fraction, self.calibration_fraction = (
            test_fraction,
            val_fraction,
            calibration_fraction,
        )
        self.keep_outliers = keep_outliers
        self.default_batch_size, self.seconds = 128, 0.0
        self.teaching: dict[str, Any] = {}
        self.teaching_seconds = 0.0
        self._loaded: Snapshots | None = None
        # Whether the set is read as up to release 0.3, and whether it is also split as for checkpoints of format 2.
        self._as_before = self._as_checkpoint_2 = False
        # What messages call the rows of a generated set, whose failed solves leave gaps.
        self._indices: Indices | None = None

    @abstractmethod
    def _load(self) -> Snapshots:
        """Generate or read the set."""

    def load(self) -> Snapshots:
        """The snapshots, generated or read on first use."""
        if self._loaded is None:
            start = time.perf_counter()
            self._loaded = self._screened(self._load())
            self.seconds = time.perf_counter() - start
            announce(self._loaded.choices)
        return self._loaded

    def read_as_checkpoint_2(self) -> None:
        """Make the next `load` give the splits and fields on which checkpoints of format 2 were trained.

        Their rows were not grouped or screened, their fields followed from shapes alone, and small sets had fewer
        calibration cases.
        """
        self._as_before, self._as_checkpoint_2, self._loaded = True, True, None

    def _screened(self, snapshots: Snapshots) -> Snapshots:
        """The set, unless some snapshots look like failed solves: those are refused, or else left out."""
        if self.keep_outliers or self._as_checkpoint_2:
            return snapshots
        faults = find_faults(snapshots, check_inputs=snapshots.origin.get("backend") == "files")
        if not faults:
            return snapshots
        found = describe(faults, snapshots, self._indices)
        if not self.skip_failed:
            raise InputError(
                f"Some snapshots look like failed solves: {found}. Mend or remove them, or pass --data.skip_failed "
                "true to train without them. If they are sound, pass --data.keep_outliers true."
            )
        cases = len(snapshots.inputs.rows if snapshots.groups is None else np.unique(snapshots.groups))
        return without(snapshots, faults, found, self._promises_bound(cases))

    def _promises_bound(self, cases: int) -> bool:
        """Whether a set of so many independent cases must hold out enough of them for a finite 95% bound."""
        return cases >= BOUND_FROM and self.calibration_fraction is None and not self._as_checkpoint_2

    def load_as(self, identity: dict[str, Any] | None) -> Snapshots:
        """The snapshots, which must be those of a model's `identity` if it has one."""
        if identity is None:
            return self.load()
        try:
            return self.load().checked_against(identity)
        except InputError as refusal:
            usual = self._as_before, self._as_checkpoint_2, self._loaded
            if identity.get("read_as_checkpoint_2"):
                self.read_as_checkpoint_2()
            elif self._was_read_otherwise:
                self._as_before, self._loaded = True, None
            else:
                raise
            try:
                return self.load().checked_against(identity)
            except InputError:
                self._as_before, self._as_checkpoint_2, self._loaded = usual
                raise refusal from None

    def teach(self, unaided: Unaided) -> None:
        """Add a teacher's labels to what `load` gives, if there is a teacher that helps.

        Args:
            unaided: The held-out score of a fit on a set: by its kernel alone, or with networks too.
        """
        snapshots, began = self.load(), time.perf_counter()
        if self.teacher == "none" or "teacher" in snapshots.choices or self._as_checkpoint_2:
            return
        if (found := self._taught(snapshots, unaided)) is not None:
            self._loaded, self.teaching = found
            self.teaching_seconds = time.perf_counter() - began
            announce({"teacher": self._loaded.choices["teacher"]})

    def _taught(self, snapshots: Snapshots, unaided: Unaided) -> tuple[Snapshots, dict[str, Any]] | None:
        """The set joined to its lesson, and that lesson's figures; None if no teacher is sought."""
        return None

    def tangents(self, at_least: int = 0) -> list[Array]:
        """For some training solves, the solution's change along each axis of the law. Only a solver gives any.

        Args:
            at_least: So many solves are differentiated now, if they are not yet and can be.
        """
        return []

    def working(self) -> AbstractContextManager[Any]:
        """A context that keeps solver workers alive between `load` and `advise`, if there are any."""
        return nullcontext()

    def split(self, indices: Indices) -> Splits:
        """The positions of each split among independent samples with these indices."""
        val, calibration = (
            0.05 if share is None else share for share in (self.val_fraction, self.calibration_fraction)
        )
        self._indices = indices
        splits = split_by_index(indices, self.test_fraction, val, calibration)
        if not self._promises_bound(len(indices)):
            return splits
        return with_enough_calibration(splits, latest=not self._as_before)

    def advise(self, tolerance: float, measure: Measure = "normalized") -> Advice:
        """The latent dimension for a tolerance, without training."""
        return advise(self.load(), tolerance, measure)

    def prepare_data(self) -> None:
        # Long work belongs here, where other ranks wait without DDP's time-out.
        self.load()

    def train_dataloader(self) -> TrainingBatches:
        """Shuffled batches of the training split and its symmetric images."""
        trainer = self.trainer
        position = itertools.count().__next__ if trainer is None else lambda: trainer.fit_loop.total_batch_idx + 1
        size = self.batch_size or self.default_batch_size
        return TrainingBatches(self.load(), size, self._dtype, self.seed, position, *self._ranks)

    def val_dataloader(self) -> EvaluationBatches:
        """The validation split, in order."""
        # During a fit no field is read, so a batch can be large on any mesh.
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        size = VAL_BATCH_FACTOR * self.default_batch_size if fitting else self.load().block_size
        return EvaluationBatches(self.load(), "val", size, self._dtype, *self._ranks)

    def test_dataloader(self) -> EvaluationBatches:
        """The test split, in order."""
        return EvaluationBatches(self.load(), "test", self.load().block_size, self._dtype, *self._ranks)

    def predict_dataloader(self) -> EvaluationBatches:
        """The test split, in order."""
        return self.test_dataloader()

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float64 if self.trainer is not None and self.trainer.precision == "64-true" else torch.float32

    @property
    def _ranks(self) -> tuple[int, int]:
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)
