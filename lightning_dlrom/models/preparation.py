"""What the first stage of a fit gives: fixed transforms, networks and choices, and the snapshots encoded."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.choices import Choices
from lightning_dlrom.data.batches import Batch, SetBatch
from lightning_dlrom.models.features import stacked
from lightning_dlrom.models.kernel_fit import KernelFit
from lightning_dlrom.models.loss import Loss, Scales
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.nn.bases import Reshape, SquaredNorm
from lightning_dlrom.nn.networks import Codec
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array


@dataclass(frozen=True)
class Prepared:
    """A model before training.

    Attributes:
        codec: The fixed maps between physical units and the networks.
        networks: All that is trained.
        plan: How to train it.
        choices: What was decided on the way.
        kernel: The closed-form kernel, if it was tuned on the way.
        trial_seconds: What the trials took.
    """

    codec: Codec
    networks: nn.Module
    plan: Plan
    choices: Choices
    kernel: KernelFit | None = None
    trial_seconds: float = 0.0


class Encoded(NamedTuple):
    """Pairs (μ, u) as the networks see them, with one row for each. Norms are the codec's weighted ones.

    Attributes:
        x: The reduced map's input.
        y: The encoder's input.
        outside: The squared norm of the part of u that y cannot hold.
        sizes: ‖u‖ and ‖u − ū‖.
    """

    x: Tensor
    y: Tensor
    outside: Tensor
    sizes: Tensor


class EncodedSet:
    """A snapshot set through a codec. Each split is encoded once, on first use.

    Args:
        snapshots: The set.
        codec: The fixed maps.
        dtype: Of the networks.
        brief: Whether training is too brief for encoding its whole split to pay.
    """

    def __init__(self, snapshots: Snapshots, codec: Codec, dtype: torch.dtype, brief: bool = False) -> None:
        self.snapshots, self.codec, self.dtype, self.brief = snapshots, codec, dtype, brief
        self.weights = codec.weights.double().numpy(force=True)
        self._kept: dict[Any, Any] = {}

    def split(self, split: Split, device: Any = "cpu") -> Encoded:
        """All rows of a split; for training, with their symmetric images."""
        on_cpu = self._once(split, lambda: self._split(split))
        return self._once((split, str(device)), lambda: Encoded(*(column.to(device) for column in on_cpu)))

    def batch(self, batch: Batch, device: Any) -> Encoded:
        """The rows of a batch, looked up if they are this set's."""
        if isinstance(batch, SetBatch) and batch.snapshots is self.snapshots and not self.brief:
            rows = torch.from_numpy(batch.rows).to(device)
            return Encoded(*(column.index_select(0, rows) for column in self.split(batch.split, device)))
        return Encoded(*(column.to(device) for column in self._pairs(*batch.exact())))

    def scales(self, loss: Loss) -> Scales:
        """What a loss measures errors against, from the training split."""

        def measured() -> Scales:
            norms, deviations = self.split("val" if self.brief else "train").sizes.double().mean(dim=0).tolist()
            return loss.scales(norms, deviations, unit=1 / self.weights.mean())

        return self._once(("scales", loss.floor, loss.scaled), measured)  # torch.compile fails on the loss as a key.

    def squared_norm(self, fields: Tensor) -> Tensor:
        """‖v‖² of flat fields in physical units, in the codec's weighted norm. It is differentiable."""

        def made() -> nn.Module:
            scaling = sp.diags_array(self.weights)
            gram = sp.csr_array(scaling @ self.snapshots.outputs.space.gram @ scaling)
            return SquaredNorm(gram, self.dtype).to(fields.device)

        return self._once(("norm", str(fields.device)), made)(fields)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            with torch.inference_mode(False):  # What a test makes must serve a later fit.
                self._kept[key] = make()
        return self._kept[key]

    def _split(self, split: Split) -> Encoded:
        count = self.snapshots.outputs.n_augmented if split == "train" else self.snapshots.count(split)
        return Encoded(*stacked(starmap(self._pairs, self.snapshots.blocks(split, split == "train")), count))

    def _pairs(self, mu: Array, u: Array) -> list[Tensor]:
        codec, outputs, device = self.codec, self.snapshots.outputs, self.codec.weights.device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            x = codec.from_input(torch.from_numpy(mu).to(device)).cpu()
            y = codec.from_solution(torch.from_numpy(u).to(device)).cpu()
        norm, deviation = (outputs.space.norm(v * self.weights) for v in (u, u - outputs.mean))
        outside: Array = np.zeros(len(u))
        if codec.offset is not None:
            # By Pythagoras, what the basis misses is a constant of each sample.
            whole = deviation if codec.offset.any() else norm
            outside = (whole**2 - y.square().sum(dim=1).numpy()).clip(0)
        elif not isinstance(codec.from_solution, Reshape):
            rebuilt = on_arrays(codec.to_solution, device)(y.numpy())
            outside = outputs.space.norm((u - rebuilt) * self.weights) ** 2
        columns = x, y, torch.from_numpy(outside), torch.from_numpy(np.column_stack([norm, deviation]))
        return [column.to(self.dtype) for column in columns]
