"""Sparse layers. They keep index and value tensors, since sparse ones break DDP and deepcopy."""

from typing import Any

import torch
from torch import Tensor, nn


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
