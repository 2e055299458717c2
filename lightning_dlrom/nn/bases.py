"""Fixed maps between fields in physical units and the numbers that networks see.

Some of them offer the shortcuts that `lightning_dlrom.uq.reduced` describes, by which sampling skips the mesh.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class _Basis(nn.Module):
    """A matrix product, beside an offset and a unit for each dof.

    Offset and unit are folded into the product where that loses nothing. Otherwise, as for
    300 ± 0.01 K or values near 1e-40, they are applied in float64.
    """

    weight: Tensor
    bias: Tensor
    offset: Tensor | None
    unit: Tensor | None

    def _store(self, weight: Tensor, bias: Tensor, exact: tuple[Tensor, Tensor] | None, dtype: torch.dtype) -> None:
        self.register_buffer("weight", weight.to(dtype).contiguous())
        self.register_buffer("bias", bias.to(dtype))
        self.register_buffer("offset", exact and exact[0])
        self.register_buffer("unit", exact and exact[1])


def fits_float32(offset: Any, unit: Any) -> bool:
    """Whether values of about offset ± unit lose at most a digit of their variation, and no range, in float32."""
    return bool(((abs(offset) < 10 * unit) & (unit > 1e-12) & (unit < 1e12)).all())


def _copies(matrix: Any, offset: Any, unit: Any) -> list[Tensor]:
    """As float64 tensors, with the matrix transposed: one copy each, since a basis can be large."""
    return [torch.from_numpy(np.array(x, np.float64, order="C")) for x in (np.transpose(matrix), offset, unit)]


class Analysis(_Basis):
    """v ↦ ((v − offset) / unit) W, for a matrix W with one row for each dof."""

    def __init__(self, matrix: Any, offset: Any, unit: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        matrix, offset, unit = _copies(matrix, offset, unit)
        if fits_float32(offset, unit):
            self._store(matrix.div_(unit), -(matrix @ offset), None, dtype)
        else:
            self._store(matrix, torch.zeros(len(matrix)), (offset, unit), dtype)

    def forward(self, field: Tensor) -> Tensor:
        if self.offset is not None and self.unit is not None:
            field = (field - self.offset) / self.unit
        return functional.linear(field.to(self.weight.dtype), self.weight, self.bias)

    def input_directions(self) -> Tensor:
        """Rows Q such that this map depends on v only through vQᵀ."""
        return self.weight.double() if self.unit is None else self.weight.double() / self.unit

    def folded_after(self, before: nn.Module, dimension: int) -> "Analysis | None":
        """This map of before(ξ) as one small map of ξ, if `before` is affine. One backward pass gives its matrix."""
        if not getattr(before, "is_affine", False):
            return None
        weight, zero = self.weight.double(), torch.zeros(len(self.weight), dimension, dtype=torch.float64)
        field = before(zero.requires_grad_())
        if self.offset is not None and self.unit is not None:
            field = (field - self.offset) / self.unit
        values = (field * weight).sum(dim=1)
        matrix = torch.autograd.grad(values.sum(), zero)[0]
        joined = Analysis(matrix.T.numpy(), np.zeros(dimension), np.ones(dimension), self.weight.dtype)
        joined.bias = (values.detach() + self.bias).to(self.bias)
        return joined


class Synthesis(_Basis):
    """c ↦ offset + unit · (V c), for a basis V with one row for each dof."""

    def __init__(self, basis: Any, offset: Any, unit: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        basis, offset, unit = _copies(basis, offset, unit)
        if fits_float32(offset, unit):
            self._store(basis.mul_(unit), offset, None, dtype)
        else:
            self._store(basis, torch.zeros(len(offset)), (offset, unit), dtype)

    def forward(self, coefficients: Tensor) -> Tensor:
        field = torch.addmm(self.bias, coefficients.to(self.weight.dtype), self.weight)
        return field if self.offset is None or self.unit is None else field * self.unit + self.offset

    def as_affine_map(self) -> tuple[Any, Any]:
        """Float64 arrays (B, b) such that this is c ↦ cB + b."""
        weight, bias = self.weight.double(), self.bias.double()
        if self.offset is not None and self.unit is not None:
            weight, bias = weight * self.unit, bias * self.unit + self.offset
        return weight.numpy(force=True), bias.numpy(force=True)


class Logarithm(nn.Module):
    """Takes the logarithm at some dofs, in float64, and leaves the others."""

    mask: Tensor

    def __init__(self, dofs: Any, size: int) -> None:
        super().__init__()
        self.register_buffer("mask", torch.zeros(size, dtype=torch.bool).index_fill(0, torch.tensor(dofs).long(), True))

    def forward(self, field: Tensor) -> Tensor:
        field = field.double()
        return torch.where(self.mask, field.clamp_min(1e-37).log(), field)

    def folded_after(self, before: nn.Module, dimension: int) -> nn.Module | None:
        """This map of before(ξ) as one map of ξ, if all dofs are logged and `before` knows its own logarithm."""
        logarithm = getattr(before, "logarithm", None)
        return logarithm() if logarithm is not None and self.mask.all() else None


def reading(layer: nn.Module, logged: Any, size: int) -> nn.Module:
    """A layer that was fitted to fields with the logarithm taken at some dofs, as a layer of the fields themselves."""
    return layer if logged is None else nn.Sequential(Logarithm(logged, size), layer)


class Reshape(nn.Module):
    """Gives each sample of a batch a shape, and the networks' dtype."""

    like: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.register_buffer("like", torch.zeros((), dtype=dtype))

    def forward(self, batch: Tensor) -> Tensor:
        return batch.reshape(batch.shape[0], *self.shape).to(self.like.dtype)


class SquaredNorm(nn.Module):
    """vᵀMv of each sample, for a SciPy CSR matrix M; the Euclidean one if there is none.

    M is kept as index and value tensors, since sparse buffers break DDP and deepcopy.
    """

    pointers: Tensor | None
    columns: Tensor
    values: Tensor

    def __init__(self, gram: Any = None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("pointers", None if gram is None else torch.tensor(gram.indptr[:-1]).long())
        if gram is not None:
            self.register_buffer("columns", torch.tensor(gram.indices).long())
            self.register_buffer("values", torch.tensor(gram.data, dtype=dtype))

    def forward(self, batch: Tensor) -> Tensor:
        rows = batch.flatten(1)
        if self.pointers is None:
            return rows.square().sum(dim=1)
        columns = rows.T.to(self.values.dtype).contiguous()
        fixed = columns.detach()
        weighted = functional.embedding_bag(
            self.columns, fixed, self.pointers, mode="sum", per_sample_weights=self.values
        )
        # M is symmetric, so this has the value vᵀMv and the gradient 2Mv with one sparse product.
        return ((2 * columns - fixed) * weighted).sum(dim=0)


class Channels(nn.Module):
    """Gathers a flat field into channels, each with one offset and unit, which are applied in float64."""

    dofs: Tensor
    offset: Tensor
    unit: Tensor
    like: Tensor

    def __init__(self, dofs: Any, offset: Any, unit: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("dofs", torch.tensor(dofs).long())
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float64)[:, None])
        self.register_buffer("unit", torch.tensor(unit, dtype=torch.float64)[:, None])
        self.register_buffer("like", torch.zeros((), dtype=dtype))

    def forward(self, field: Tensor) -> Tensor:
        return ((field[:, self.dofs] - self.offset) / self.unit).flatten(1).to(self.like.dtype)
