"""Sparse layers. They keep index and value tensors, since sparse ones break DDP and deepcopy."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class SparseMap(nn.Module):
    """A fixed SciPy CSR matrix with few entries in a row, applied to each sample."""

    columns: Tensor
    values: Tensor

    def __init__(self, matrix: Any) -> None:
        super().__init__()
        counts = torch.tensor(matrix.indptr).diff()
        filled = torch.arange(int(counts.max())) < counts[:, None]
        columns, values = torch.zeros(filled.shape, dtype=torch.long), torch.zeros(filled.shape, dtype=torch.float64)
        columns[filled], values[filled] = torch.tensor(matrix.indices).long(), torch.tensor(matrix.data).double()
        self.register_buffer("columns", columns)
        self.register_buffer("values", values)

    def forward(self, batch: Tensor) -> Tensor:
        return (batch[:, self.columns] * self.values.to(batch.dtype)).sum(dim=-1)


class MeshInformed(nn.Module):
    """A linear layer in which an output sees only the inputs near it (Franco, Manzoni and Zunino 2023).

    Args:
        pattern: A SciPy CSR matrix whose entries are the weights that exist; see `spaces.neighbours`.
    """

    pointers: Tensor
    columns: Tensor

    def __init__(self, pattern: Any) -> None:
        super().__init__()
        pointers = torch.tensor(pattern.indptr).long()
        self.register_buffer("pointers", pointers)
        self.register_buffer("columns", torch.tensor(pattern.indices).long())
        self.longest = int(pointers.diff().max())
        fan_in = pointers.diff().repeat_interleave(pointers.diff())
        self.weight = nn.Parameter(torch.randn(len(fan_in)) * (2 / fan_in).sqrt())
        self.bias = nn.Parameter(torch.zeros(len(pointers) - 1))

    def forward(self, batch: Tensor) -> Tensor:
        columns = batch.flatten(1).T.to(self.weight.dtype).contiguous()
        # ONNX and the transforms of torch.func have no embedding bag, so sum along rows padded to one length.
        if torch.compiler.is_exporting() or torch.func.debug_unwrap(columns) is not columns:
            return self._padded(columns)
        sums = functional.embedding_bag(
            self.columns, columns, self.pointers[:-1], mode="sum", per_sample_weights=self.weight
        )
        return sums.T + self.bias

    def _padded(self, columns: Tensor) -> Tensor:
        places = self.pointers[:-1, None] + torch.arange(self.longest, device=self.pointers.device)
        real = places < self.pointers[1:, None]
        places = places * real
        return ((self.weight[places] * real)[:, None] @ columns[self.columns[places]])[:, 0].T + self.bias
