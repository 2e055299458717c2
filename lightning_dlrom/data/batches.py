"""Batches sliced from tensors that already lie on the device. A DataLoader would cost more than a step."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = dict[str, Tensor]


class TrainingBatches:
    """Shuffled batches. Batch k depends on the seed and k alone, so a resumed run sees the same ones.

    Ranks take adjacent slices of one global batch. What does not fill a batch waits for a later shuffle.

    Args:
        tensors: One row for each sample.
        size: Samples in a batch on each rank.
        seed: Fixes the order.
        position: Gives k, the number of batches trained on so far.
        rank: This process.
        ranks: The number of processes.
    """

    def __init__(
        self, tensors: Batch, size: int, seed: int, position: Callable[[], int], rank: int, ranks: int
    ) -> None:
        self.tensors, self.seed, self.position, self.rank, self.ranks = tensors, seed, position, rank, ranks
        self.count = len(next(iter(tensors.values())))
        self.size = max(1, min(size, self.count // ranks))
        self._order: tuple[int, Tensor] | None = None

    def __len__(self) -> int:
        return max(1, self.count // (self.size * self.ranks))

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(len(self)):
            epoch, batch = divmod(self.position(), len(self))
            if self._order is None or self._order[0] != epoch:
                order = np.resize(
                    np.random.default_rng([self.seed, epoch]).permutation(self.count), self.count + self.ranks
                )
                self._order = epoch, torch.from_numpy(order).to(next(iter(self.tensors.values())).device)
            start = (batch * self.ranks + self.rank) * self.size
            rows = self._order[1][start : start + self.size]
            yield {name: tensor.index_select(0, rows) for name, tensor in self.tensors.items()}

    # These tell Lightning that resuming within an epoch is safe; `position` holds all the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EvaluationBatches:
    """Each sample once over all ranks, without padding. All ranks get equally many batches, maybe empty."""

    def __init__(self, fetch: Callable[[Any], Any], count: int, size: int, rank: int, ranks: int) -> None:
        self.fetch = fetch
        self.pieces = np.array_split(np.arange(count), math.ceil(count / (size * ranks)) * ranks)[rank::ranks]

    def __len__(self) -> int:
        return len(self.pieces)

    def __iter__(self) -> Iterator[Any]:
        return map(self.fetch, self.pieces)
