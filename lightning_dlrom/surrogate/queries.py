"""Fast answers to NumPy queries, which need no gradients."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# A block this large stays in the processor's cache between layers.
BLOCK_VALUES = 2**19
# Tracing takes as long as several hundred queries, so it waits until a loop of them has begun.
TRACE_AFTER = 200


class _Both(nn.Module):
    def __init__(self, network: nn.Module, guard: nn.Module | None) -> None:
        super().__init__()
        self.network, self.guard = network, guard

    def forward(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (self.network(rows),) if self.guard is None else (self.network(rows), self.guard(rows).sum())


class Queries:
    """Runs a network, and maybe its guard, on flat NumPy rows.

    Batches go in blocks. For single samples Python's overhead is most of the cost, so once they keep coming
    they go through a trace. Users' own classes may branch on their input, and are never traced.
    """

    def __init__(self, network: nn.Module, guard: nn.Module | None, outputs: int) -> None:
        self.both, self.outputs = _Both(network, guard).eval(), outputs
        self.device = next(network.buffers()).device
        self.traceable = all(
            type(m).__module__.startswith(("torch.nn.", "lightning_dlrom.")) for m in network.modules()
        )
        self.singles, self.traces = 0, dict[Any, Callable[[Tensor], tuple[Tensor, ...]]]()

    def __call__(self, rows: Any) -> tuple[Any, int]:
        """The flat outputs, at least as precise as the rows, and how many rows are flagged."""
        size = max(64, BLOCK_VALUES // max(rows.shape[1], self.outputs))
        value, flagged = self._block(rows[:size])
        if len(rows) <= size:
            return value.astype(np.promote_types(value.dtype, rows.dtype), copy=False), flagged
        result = np.empty((len(rows), self.outputs), np.promote_types(value.dtype, rows.dtype))
        result[:size] = value
        for start in range(size, len(rows), size):
            result[start : start + size], more = self._block(rows[start : start + size])
            flagged += more
        return result, flagged

    def _block(self, rows: Any) -> tuple[Any, int]:
        tensor = torch.from_numpy(rows).to(self.device)
        run = self._single(tensor) if len(rows) == 1 and self.traceable else self.both
        value, *flagged = run(tensor)
        return value.numpy(force=True), int(flagged[0]) if flagged else 0

    def _single(self, example: Tensor) -> Callable[[Tensor], tuple[Tensor, ...]]:
        self.singles += 1
        if example.dtype not in self.traces and self.singles > TRACE_AFTER:
            with warnings.catch_warnings(action="ignore"):
                traced = torch.jit.trace(self.both, example, check_trace=False)
                self.traces[example.dtype] = torch.jit.freeze(traced).forward
        return self.traces.get(example.dtype, self.both)
