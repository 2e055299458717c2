"""Checks that recognise inputs unlike those that a surrogate was trained on. Each maps a batch to its flags."""

import operator
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Rows whose distances to all centres are formed at once, so that a large batch needs little memory.
BLOCK_ROWS = 4096


def _buffer(array: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(np.array(array, order="C"), dtype=dtype)


class Affine(nn.Module):
    """x ↦ x · matrix + shift, with nothing to train."""

    matrix: Tensor
    shift: Tensor

    def __init__(self, matrix: Any, shift: Any) -> None:
        super().__init__()
        self.register_buffer("matrix", _buffer(matrix))
        self.register_buffer("shift", _buffer(shift))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.shift, x, self.matrix)


class Guard(nn.Module):
    """Flags x unless Σᵢ fᵢ(x)² sumsᵢⱼ ≤ limitsⱼ for every j. So it flags NaN too.

    Args:
        features: f.
        sums: One column for each condition. A negative column and limit make a lower limit.
        limits: One for each condition.
    """

    sums: Tensor
    limits: Tensor

    def __init__(self, features: nn.Module, sums: Any, limits: Any) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("sums", _buffer(sums))
        self.register_buffer("limits", _buffer(limits))

    def forward(self, x: Tensor) -> Tensor:
        return ~(self.features(x).square() @ self.sums <= self.limits).all(dim=1)


class Extremes(nn.Module):
    """Four numbers on x's entries at some `dofs`: the least and the greatest, and a measure of the plateau at each.

    An extreme is given as z = (value − offset) / unit. Its plateau is z (1 − z) times the number of entries that equal
    it, which is large only for a flat stretch at another height than 0 or 1.
    """

    dofs: Tensor | None
    like: Tensor

    def __init__(self, dofs: Any, size: int, offset: float, unit: float) -> None:
        super().__init__()
        self.offset, self.unit = offset, unit
        self.register_buffer("dofs", None if len(dofs) == size else _buffer(dofs, torch.long))
        self.register_buffer("like", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        field = x if self.dofs is None else x[:, self.dofs]
        extremes = [field.amin(dim=1, keepdim=True), field.amax(dim=1, keepdim=True)]
        ties = torch.cat([field.eq(extreme).sum(dim=1, keepdim=True) for extreme in extremes], dim=1)
        z = (torch.cat(extremes, dim=1) - self.offset) / self.unit
        return torch.cat([z, z * (1 - z) * ties], dim=1).to(self.like.dtype)


class Balls(nn.Module):
    """Flags x by whether z = tanh(x · metric) lies in any of some balls.

    Args:
        metric: A matrix.
        centres: One z in each row.
        radii: One for each ball, or one for all.
        flag_inside: Whether the points inside are flagged, or those outside.
    """

    metric: Tensor
    slopes: Tensor
    levels: Tensor

    def __init__(self, metric: Any, centres: Any, radii: Any, flag_inside: bool) -> None:
        super().__init__()
        self.flag_inside = flag_inside
        self.register_buffer("metric", _buffer(metric))
        # |z − c|² − r² = |z|² − 2 z·c + (|c|² − r²), which takes one matrix product for all centres c.
        self.register_buffer("slopes", _buffer(-2 * centres.T))
        self.register_buffer("levels", _buffer(np.square(centres).sum(axis=1) - radii**2))

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > BLOCK_ROWS:
            return torch.cat([self(block) for block in x.split(BLOCK_ROWS)])
        z = (x @ self.metric).tanh()
        beyond = torch.addmm(self.levels, z, self.slopes).amin(dim=1) + z.square().sum(dim=1)
        return beyond < 0 if self.flag_inside else beyond > 0


class Likely(nn.Module):
    """Flags x where a classifier's one output, the logarithm of its odds, is positive."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x)[:, 0] > 0


class AnyOf(nn.Module):
    """Flags what any of its checks flags."""

    def __init__(self, checks: list[nn.Module]) -> None:
        super().__init__()
        self.checks = nn.ModuleList(checks)

    def forward(self, x: Tensor) -> Tensor:
        return reduce(operator.or_, [check(x) for check in self.checks])
