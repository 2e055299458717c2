"""Fast answers to NumPy queries, which need no gradients."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.surrogate.replay import Replay

# A block this large stays in the processor's cache between layers.
BLOCK_VALUES = 2**19
# The error scale compares each row with some hundred anchors, so it takes no more than these at once.
SCALE_ROWS = 1024


def _replayed(network: nn.Module, *examples: Any) -> Replay | None:
    """A replay for rows like the examples; None unless the network is on the CPU and made of layers that have one."""
    ours = all(type(m).__module__.startswith(("torch.nn.", "lightning_dlrom.")) for m in network.modules())
    if ours and all(buffer.device.type == "cpu" for buffer in network.buffers()):
        with suppress(NotImplementedError):
            return Replay(network, *(torch.from_numpy(np.ones((1, rows.shape[1]), rows.dtype)) for rows in examples))
    return None


class _Both(nn.Module):
    def __init__(self, network: nn.Module, guard: nn.Module | None) -> None:
        super().__init__()
        self.network, self.guard = network, guard

    def forward(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (self.network(rows),) if self.guard is None else (self.network(rows), self.guard(rows))


class Queries:
    """Runs a network, and maybe its guard, in blocks of flat NumPy rows that are like an example's.

    This library's dense and kernel layers are replayed in NumPy. Users' own classes may branch on their input,
    so they run in torch, as convolutions and other devices do.
    """

    def __init__(self, network: nn.Module, guard: nn.Module | None, example: Any, outputs: int) -> None:
        self.both, self.device = _Both(network, guard).eval(), next(network.buffers()).device
        self.run: Callable[[Any], tuple[Any, ...]] = self._in_torch
        width = 4 * max(example.shape[1], outputs)  # Convolutions are wider than their grid.
        if replay := _replayed(self.both, example):
            self.run, width = replay, replay.width
        self.size = max(64, BLOCK_VALUES // width)

    def __call__(self, rows: Any) -> tuple[Any, ...]:
        """The flat outputs, at least as precise as the rows; with a guard, also whether each row is flagged."""
        size = self.size
        value, *flags = self.run(rows[:size])
        dtype = np.promote_types(value.dtype, rows.dtype)
        if len(rows) <= size:
            return value.astype(dtype, copy=False), *flags
        result = np.empty((len(rows), value.shape[1]), dtype)
        result[:size] = value
        for start in range(size, len(rows), size):
            result[start : start + size], *more = self.run(rows[start : start + size])
            flags += more
        return (result, np.concatenate(flags)) if flags else (result,)

    def _in_torch(self, rows: Any) -> tuple[Any, ...]:
        with torch.inference_mode():
            return tuple(x.numpy(force=True) for x in self.both(torch.from_numpy(rows).to(self.device)))


class Scales:
    """Runs an error scale in blocks, on flat inputs and predictions that are arrays or tensors like two examples."""

    def __init__(self, scale: nn.Module, device: torch.device, rows: Any, value: Any) -> None:
        self.scale, self.device = scale, device
        self.size = max(1, min(SCALE_ROWS, BLOCK_VALUES // value.shape[1]))
        self.replay = None if isinstance(rows, Tensor) else _replayed(scale, rows, value)

    def __call__(self, rows: Any, value: Any) -> Any:
        """A column for each bound, of the rows' kind."""
        if self.replay:
            starts = range(0, max(len(rows), 1), self.size)
            return np.concatenate([self.replay(rows[i : i + self.size], value[i : i + self.size])[0] for i in starts])
        blocks = zip(*(torch.as_tensor(x).detach().split(self.size) for x in (rows, value)), strict=True)
        scales = torch.cat([self.scale(mu.to(self.device), u.to(self.device)) for mu, u in blocks])
        return scales if isinstance(rows, Tensor) else scales.numpy(force=True)
