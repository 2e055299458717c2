"""The DataModule that stands in for a user's own loaders of pairs (μ, u)."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_dlrom.data.arrays import ArrayDataModule
from lightning_dlrom.data.batches import TrainingBatches
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.readers.files import read
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Snapshots

log = logging.getLogger(__name__)


class LoaderDataModule(ArrayDataModule):
    """Reads loaders once, and then serves their pairs as `ArrayDataModule` does, in batches of the same size.

    A share of the training pairs is held out, for the test and for the error bound.

    Args:
        train: Gives batches (inputs, solutions), with samples first.
        val: The same for validation; without it, that is held out too.
    """

    def __init__(self, train: Iterable[Any], val: Iterable[Any] | None = None, **kwargs: Any) -> None:
        (inputs, outputs), size = _read(train)
        super().__init__(inputs, outputs, inputs_axis=0, outputs_axis=0, **{"batch_size": size, **kwargs})
        self.given_val = None if val is None else _read(val)[0]

    def _load(self) -> Snapshots:
        snapshots = super()._load()
        snapshots = snapshots if self.given_val is None else _with_validation(snapshots, self.given_val)
        held = snapshots.count("test") + snapshots.count("calibration")
        log.info("The loaders were read once. %d of the training pairs are held out for the test and the bound.", held)
        return snapshots


class BatchesDataModule(SnapshotDataModule):
    """Serves the set behind another DataModule's `train_dataloader()`, with the splits that it has."""

    def __init__(self, batches: TrainingBatches) -> None:
        super().__init__(batches.size, batches.seed, keep_outliers=True)  # The set has been screened.
        self.batches = batches

    def _load(self) -> Snapshots:
        return self.batches.snapshots


def _read(loader: Any) -> tuple[list[Any], int]:
    """All inputs and all solutions of a loader or a list of loaders, and the size of its batches."""
    if isinstance(loader, list | tuple) and loader and all(isinstance(each, DataLoader) for each in loader):
        pairs, sizes = zip(*map(_read, loader), strict=True)
        return [np.concatenate(side) for side in zip(*pairs, strict=True)], sizes[0]
    if isinstance(loader, DataLoader) and loader.drop_last and loader.batch_size:
        options: dict[str, Any] = {
            "sampler": loader.sampler,
            "collate_fn": loader.collate_fn,
            "num_workers": loader.num_workers,
        }
        loader = DataLoader(loader.dataset, loader.batch_size, **options)
    # Every rank, and every resumed run, must get the same order from a loader that shuffles.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        batches = list(loader)
    if not batches or not all(isinstance(batch, list | tuple) and len(batch) == 2 for batch in batches):
        raise InputError("A loader must give batches that are pairs (inputs, solutions), each with samples first.")
    sides = zip(("the loader's inputs", "the loader's solutions"), zip(*batches, strict=True), strict=True)
    return [np.concatenate([read(part, role).array for part in parts]) for role, parts in sides], len(batches[0][0])


def _with_validation(snapshots: Snapshots, pairs: list[Any]) -> Snapshots:
    """The set with further pairs as its validation split. The rows that were held out for that go to training."""
    old, count, added = snapshots.inputs.splits, len(snapshots.inputs.rows), len(pairs[0])
    splits = {**old, "train": np.union1d(old["train"], old["val"]), "val": np.arange(count, count + added)}
    sides = []
    for side, more in zip((snapshots.inputs, snapshots.outputs), pairs, strict=True):
        if more.size != added * side.space.size or not np.isfinite(more).all():
            raise InputError("The validation loader's samples must be finite, and have the training samples' shapes.")
        rows = np.concatenate([side.take(np.arange(count)), more.reshape(added, -1)])
        sides.append(replace(side, rows=rows, splits=splits))
    groups = snapshots.groups
    groups = None if groups is None else np.concatenate([groups, groups.max() + 1 + np.arange(added)])
    return replace(snapshots, inputs=sides[0], outputs=sides[1], groups=groups)
