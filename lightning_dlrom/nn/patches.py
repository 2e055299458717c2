"""Fixed maps between flat fields and a few numbers for each patch of their domain."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Standardise(nn.Module):
    """v ↦ (v − offset) / unit for each dof. It is applied in float64, so that 300 ± 0.01 K keeps its digits."""

    offset: Tensor
    unit: Tensor
    like: Tensor

    def __init__(self, offset: Any, unit: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float64))
        self.register_buffer("unit", torch.tensor(unit, dtype=torch.float64))
        self.register_buffer("like", torch.zeros((), dtype=dtype))

    def forward(self, field: Tensor) -> Tensor:
        return ((field - self.offset) / self.unit).to(self.like.dtype)


class Gather(nn.Module):
    """Weighted sums of the values in each patch: out[c, q, p] = Σₘ v[entries[c, p, m]] · weights[p, m, q].

    Args:
        entries: Positions in a flat sample, by channel, patch and member of the patch.
        weights: By patch, member and sum. All channels share them.
        dtype: Of the weights.
    """

    entries: Tensor
    weights: Tensor

    def __init__(self, entries: Any, weights: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("entries", torch.from_numpy(np.array(entries, np.int64, order="C")))
        self.register_buffer("weights", torch.tensor(weights, dtype=dtype).contiguous())

    def forward(self, batch: Tensor) -> Tensor:
        values = batch.index_select(1, self.entries.flatten()).unflatten(1, self.entries.shape)
        return torch.einsum("bcpm,pmq->bcqp", values, self.weights).flatten(1)


class Placed(nn.Module):
    """w ↦ offset + unit · w[places]: puts each dof's value in its place and its unit, in float64."""

    places: Tensor
    offset: Tensor
    unit: Tensor

    def __init__(self, places: Any, offset: Any, unit: Any) -> None:
        super().__init__()
        self.register_buffer("places", torch.tensor(places).long())
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float64))
        self.register_buffer("unit", torch.tensor(unit, dtype=torch.float64))

    def forward(self, batch: Tensor) -> Tensor:
        return batch.index_select(1, self.places).to(self.unit.dtype) * self.unit + self.offset
