"""A network that is shared along a 1D or 2D grid."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class GridMap(nn.Module):
    """Predicts each patch of `stride` points a side from the `window` points a side around it.

    Beyond the grid, the input is continued by its values at the edge.

    Args:
        grid: Points along each axis.
        channels: Values at each point of the input and of the output.
        window: Points a side that the first layer sees.
        stride: Points a side in a patch.
        width: Features of a patch.
        depth: Hidden layers that act on each patch alone.
        dilations: For each, a layer that mixes patches that far apart. With any, patches also get their position.
    """

    position: Tensor | None

    def __init__(
        self,
        grid: tuple[int, ...],
        channels: tuple[int, int],
        window: int,
        stride: int,
        width: int,
        depth: int,
        dilations: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.grid, self.channels, self.stride = tuple(grid), tuple(channels), stride
        self.patches = tuple(-(-length // stride) for length in grid)
        before = (window - stride) // 2
        extra = [patches * stride - length for patches, length in zip(self.patches, grid, strict=True)]
        self.padding = [side for more in reversed(extra) for side in (before, window - stride - before + more)]
        convolution: Any = nn.Conv1d if len(grid) == 1 else nn.Conv2d
        self.first = convolution(channels[0], width, window, stride)
        self.mixing = nn.ModuleList(convolution(width, width, 3, padding=d, dilation=d) for d in dilations)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        self.head = nn.Linear(width, channels[1] * stride ** len(grid))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        axes = torch.meshgrid(*(torch.linspace(-1, 1, patches) for patches in self.patches), indexing="ij")
        self.register_buffer("position", torch.stack(axes, dim=-1) if dilations else None)
        self.placing = nn.Linear(len(grid), width) if dilations else None

    def forward(self, batch: Tensor) -> Tensor:
        """From (batch, channels × points) to the same for the output."""
        x = batch.reshape(batch.shape[0], self.channels[0], *self.grid)
        x = self.first(functional.pad(x, self.padding, mode="replicate"))
        if self.placing is not None:
            x = x + self.placing(self.position).movedim(-1, 0)
        for layer in self.mixing:
            x = x + layer(functional.silu(x))
        x = functional.silu(x.movedim(1, -1))
        for layer in self.hidden:
            x = functional.silu(layer(x))
        x = self.head(x).unflatten(-1, (self.channels[1], *[self.stride] * len(self.grid)))
        x = x.permute(0, 2, 1, 3) if len(self.grid) == 1 else x.permute(0, 3, 1, 4, 2, 5)
        x = x.reshape(batch.shape[0], self.channels[1], *(patches * self.stride for patches in self.patches))
        return x[(..., *(slice(length) for length in self.grid))].reshape(-1, self.channels[1] * math.prod(self.grid))
