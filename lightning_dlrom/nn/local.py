"""Networks that are shared along a 1D or 2D grid."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Patches(nn.Module):
    """Reads the `window` points a side around each patch of `stride` points a side, and writes the patch.

    Beyond the grid, the input is continued by its values at the edge.
    """

    def __init__(self, grid: tuple[int, ...], channels: tuple[int, int], window: int, stride: int, width: int) -> None:
        super().__init__()
        self.grid, self.channels, self.stride = tuple(grid), tuple(channels), stride
        self.patches = tuple(-(-length // stride) for length in grid)
        before = (window - stride) // 2
        extra = [patches * stride - length for patches, length in zip(self.patches, grid, strict=True)]
        self.padding = [side for more in reversed(extra) for side in (before, window - stride - before + more)]
        self.first = _convolution(grid)(channels[0], width, window, stride)
        self.head = nn.Linear(width, channels[1] * stride ** len(grid))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _read(self, batch: Tensor) -> Tensor:
        """From (batch, channels × points) to (batch, width, *patches)."""
        x = batch.reshape(batch.shape[0], self.channels[0], *self.grid)
        return self.first(functional.pad(x, self.padding, mode="replicate"))

    def _write(self, x: Tensor) -> Tensor:
        """From the head's values, as (batch, *patches, values), to (batch, channels × points)."""
        x = x.unflatten(-1, (self.channels[1], *[self.stride] * len(self.grid)))
        x = x.permute(0, 2, 1, 3) if len(self.grid) == 1 else x.permute(0, 3, 1, 4, 2, 5)
        x = x.reshape(x.shape[0], self.channels[1], *(patches * self.stride for patches in self.patches))
        inside: Any = (..., *(slice(length) for length in self.grid))
        return x[inside].reshape(-1, self.channels[1] * math.prod(self.grid))


def _convolution(grid: tuple[int, ...]) -> Any:
    return nn.Conv1d if len(grid) == 1 else nn.Conv2d


class GridMap(_Patches):
    """Predicts each patch from the window around it, and from further off if there are dilations.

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
        super().__init__(grid, channels, window, stride, width)
        self.mixing = nn.ModuleList(_convolution(grid)(width, width, 3, padding=d, dilation=d) for d in dilations)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        axes = torch.meshgrid(*(torch.linspace(-1, 1, patches) for patches in self.patches), indexing="ij")
        self.register_buffer("position", torch.stack(axes, dim=-1) if dilations else None)
        self.placing = nn.Linear(len(grid), width) if dilations else None

    def forward(self, batch: Tensor) -> Tensor:
        x = self._read(batch)
        if self.placing is not None:
            x = x + self.placing(self.position).movedim(-1, 0)
        for layer in self.mixing:
            x = x + layer(functional.silu(x))
        x = functional.silu(x.movedim(1, -1))
        for layer in self.hidden:
            x = functional.silu(layer(x))
        return self._write(self.head(x))


class SpectralMap(_Patches):
    """Alternates products of a patch's features with smoothing across the whole grid, as a Neumann series does.

    Args:
        grid: Points along each axis.
        channels: Values at each point of the input and of the output.
        window: Points a side that the first layer sees.
        stride: Points a side in a patch.
        width: Features of a patch.
        depth: One more than the last layers, which act on each patch alone.
        spectral: Layers that mix all patches.
    """

    def __init__(
        self,
        grid: tuple[int, ...],
        channels: tuple[int, int],
        window: int,
        stride: int,
        width: int,
        depth: int,
        spectral: int,
    ) -> None:
        super().__init__(grid, channels, window, stride, width)
        self.position = nn.Parameter(torch.zeros(math.prod(self.patches), width))
        self.level = nn.Parameter(torch.zeros(channels[0], width))
        self.mixing = nn.ModuleList(_Smoothing(self.patches, width, sines=k % 2 == 0) for k in range(spectral))
        self.hidden = nn.ModuleList(_Product(width) for _ in range(depth - 1))

    def forward(self, batch: Tensor) -> Tensor:
        # A channel's mean is often large and acts simply, so it takes a path of its own, which starts closed.
        fields = batch.unflatten(1, (self.channels[0], -1))
        means = fields.mean(dim=2)
        # As (patches, batch, width), mixing patches and mixing features are both plain matrix products.
        x = self._read(fields - means[..., None]).flatten(2).permute(2, 0, 1).contiguous()
        x = x + self.position[:, None] + means @ self.level
        for layer in (*self.mixing, *self.hidden):
            x = x + layer(x)
        return self._write(self.head(x).transpose(0, 1).unflatten(1, self.patches))


class _Product(nn.Module):
    """x ↦ tanh(Ax + a) (Bx + b): a product for small x. It grows only linearly, which keeps a stack stable."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.switch, self.value = nn.Linear(width, width), nn.Linear(width, width)
        nn.init.constant_(self.switch.bias, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.switch(x).tanh() * self.value(x)


class _Smoothing(nn.Module):
    """A product, then a filter for each feature that is diagonal in sines or cosines and starts as (−Δ)^(−1/2).

    Sines suit a solution that is held at the boundary, and cosines one that is free there.
    """

    decay: Tensor

    def __init__(self, patches: tuple[int, ...], width: int, sines: bool) -> None:
        super().__init__()
        self.patches, self.product, self.out = patches, _Product(width), nn.Linear(width, width)
        self.filters = nn.Parameter(1 + 0.3 * torch.randn(math.prod(patches), width))
        orders = torch.meshgrid(*(torch.arange(float(length)) for length in patches), indexing="ij")
        self.register_buffer("decay", (1 + torch.stack(orders).square().mean(dim=0)).rsqrt().reshape(-1, 1))
        for axis, length in enumerate(patches):
            phases = torch.outer(torch.arange(length) + sines, torch.arange(length) + 0.5) * (math.pi / length)
            self.register_buffer(f"waves{axis}", functional.normalize(phases.sin() if sines else phases.cos()))

    def _transform(self, x: Tensor, inverse: bool) -> Tensor:
        shape, before = x.shape, 1
        for axis, length in enumerate(self.patches):
            waves = self.get_buffer(f"waves{axis}")
            x = (waves.T if inverse else waves).expand(before, -1, -1) @ x.reshape(before, length, -1)
            before *= length
        return x.reshape(shape)

    def forward(self, x: Tensor) -> Tensor:
        products = self.product(x)
        filtered = self._transform(products, False) * (self.filters * self.decay)[:, None]
        return self.out(self._transform(filtered, True)).add(products, alpha=0.5)


class Beside(nn.Module):
    """Several maps of one batch, with their values end to end."""

    def __init__(self, *maps: nn.Module) -> None:
        super().__init__()
        self.maps = nn.ModuleList(maps)

    def forward(self, batch: Tensor) -> Tensor:
        return torch.cat([each(batch) for each in self.maps], dim=1)


class DenseAndLocal(nn.Module):
    """The sum of a dense map of the first `split` entries of each sample, and a local map of the rest."""

    def __init__(self, dense: nn.Module, local: nn.Module, split: int) -> None:
        super().__init__()
        self.dense, self.local, self.split = dense, local, split

    def forward(self, batch: Tensor) -> Tensor:
        return self.dense(batch[:, : self.split]) + self.local(batch[:, self.split :])
