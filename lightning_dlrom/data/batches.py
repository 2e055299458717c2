"""Batches of a snapshot set. They name their rows, and read the fields only if asked for them."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.nn.bases import fits_float32
from lightning_dlrom.snapshots import Side, Snapshots, Split
from lightning_dlrom.spaces import Indices

# Validation keeps no gradients, so batches this many times larger than the training's fit in the same memory.
VAL_BATCH_FACTOR = 4


class Batch:
    """Pairs (μ, u) in physical units, with one flat row for each sample. It unpacks as `mu, u = batch`.

    Args:
        mu: Inputs, of shape (N, input size).
        u: Their solutions, of shape (N, output size).
    """

    def __init__(self, mu: Tensor, u: Tensor) -> None:
        self.mu, self.u = mu, u

    @classmethod
    def of(cls, given: Any) -> "Batch":
        """From what a loader gives: a `Batch`, or a pair of tensors with samples first."""
        if isinstance(given, Batch):
            return given
        if not (isinstance(given, list | tuple) and len(given) == 2):
            raise InputError(f"A loader must give pairs (inputs, solutions), not a {type(given).__name__} like this.")
        mu, u = (torch.as_tensor(side) for side in given)
        return Batch(mu.reshape(len(mu), -1), u.reshape(len(u), -1))

    def __getitem__(self, side: int) -> Tensor:
        return getattr(self, ("mu", "u")[side])

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.mu, self.u))

    def exact(self) -> tuple[Any, Any]:
        """μ and u as float64 arrays."""
        return self.mu.double().numpy(force=True), self.u.double().numpy(force=True)


class SetBatch(Batch):
    """Some rows of a split. A model looks up its encoding of them, so a step need not touch the mesh.

    `mu` and `u` have the given dtype, or float64 where an offset or a unit needs it.

    Attributes:
        snapshots: The set.
        split: Which part of it.
        rows: Positions within the split. For training they count the symmetric images too.
    """

    def __init__(self, snapshots: Snapshots, split: Split, rows: Indices, dtype: torch.dtype) -> None:
        self.snapshots, self.split, self.rows, self.dtype = snapshots, split, rows, dtype
        self.device: Any = "cpu"

    def to(self, device: Any, **_: Any) -> "SetBatch":
        """These rows, with fields that will be on a device."""
        moved = SetBatch(self.snapshots, self.split, self.rows, self.dtype)
        moved.device = device
        return moved

    @cached_property
    def mu(self) -> Tensor:  # type: ignore[override]
        """The inputs."""
        return self._tensor(self.snapshots.inputs)

    @cached_property
    def u(self) -> Tensor:  # type: ignore[override]
        """The solutions."""
        return self._tensor(self.snapshots.outputs)

    def exact(self) -> tuple[Any, Any]:
        return self._array(self.snapshots.inputs), self._array(self.snapshots.outputs)

    def _array(self, side: Side) -> Any:
        return self.snapshots.rows_of(side, self.split, self.rows)

    def _tensor(self, side: Side) -> Tensor:
        dtype = self.dtype if fits_float32(side.frame.offset, side.frame.unit) else torch.float64
        return torch.from_numpy(self._array(side)).to(self.device, dtype)


class TrainingBatches:
    """Shuffled batches. Batch k depends on the seed and k alone, so a resumed run sees the same ones.

    Ranks take adjacent slices of one global batch. What does not fill a batch waits for a later shuffle.

    Args:
        snapshots: The set.
        size: Samples in a batch on each rank.
        dtype: Of the fields.
        seed: Fixes the order.
        position: Gives k for the next batch.
        rank: This process.
        ranks: The number of processes.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        size: int,
        dtype: torch.dtype,
        seed: int,
        position: Callable[[], int],
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.snapshots, self.dtype, self.seed, self.position = snapshots, dtype, seed, position
        self.count, self.rank, self.ranks = snapshots.inputs.n_augmented, rank, ranks
        self.size = max(1, min(size, self.count // ranks))

    def __len__(self) -> int:
        return max(1, self.count // (self.size * self.ranks))

    def __iter__(self) -> Iterator[SetBatch]:
        shuffled, order = None, np.empty(0, np.int64)
        for _ in range(len(self)):
            epoch, batch = divmod(self.position(), len(self))
            if epoch != shuffled:
                permutation = np.random.default_rng([self.seed, epoch]).permutation(self.count)
                shuffled, order = epoch, np.resize(permutation, self.count + self.ranks)  # A row for every rank.
            start = (batch * self.ranks + self.rank) * self.size
            yield SetBatch(self.snapshots, "train", order[start : start + self.size], self.dtype)

    # These tell Lightning that resuming within an epoch is safe; `position` holds all the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EvaluationBatches:
    """Each sample of a split once over all ranks, without padding. All ranks get equally many batches, maybe empty."""

    def __init__(
        self, snapshots: Snapshots, split: Split, size: int, dtype: torch.dtype, rank: int = 0, ranks: int = 1
    ) -> None:
        count = snapshots.count(split)
        pieces = np.array_split(np.arange(count), math.ceil(count / (size * ranks)) * ranks)
        self.snapshots, self.split, self.dtype, self.pieces = snapshots, split, dtype, pieces[rank::ranks]

    def __len__(self) -> int:
        return len(self.pieces)

    def __iter__(self) -> Iterator[SetBatch]:
        return (SetBatch(self.snapshots, self.split, rows, self.dtype) for rows in self.pieces)
