"""Estimates of a prediction's error up to a factor, which calibration supplies. All of them work in float64."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.nn.kernels import Float64Module

# Added to the kernel's diagonal. It keeps the factorisation stable when anchors nearly coincide.
NUGGET = 1e-6
# Errors vary on a shorter scale than solutions do: this share of the length at which remoteness is measured.
LOCAL_LENGTH = 0.5
# The most that a remoteness counts below the usual. At a training input it falls without limit, and the error does not.
CLOSENESS = 0.5


def _register(module: nn.Module, **arrays: Any) -> None:
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(np.array(array, np.float64, order="C")))


def multiquadric(squared_distances: Any, length: float = 1.0) -> Any:
    """The inverse multiquadric kernel 1 / √(1 + d² / length²), of an array or a tensor."""
    return (1 + squared_distances / length**2) ** -0.5


class Clues(NamedTuple):
    """What hints at the error of each prediction in a batch.

    Attributes:
        remoteness: The logarithm of a Gaussian process's standard deviation, given the anchors. It is low among
            training inputs, and high in gaps, in corners and outside.
        nearness: A short-range kernel between the input and each anchor.
        sizes: By sample and bound: the norms of the prediction, of its deviation from the mean solution, and of the
            input's bands of modes.
    """

    remoteness: Any
    nearness: Any
    sizes: Any


class ClueReader(Float64Module):
    """Maps flat inputs and their flat predictions to `Clues`.

    Args:
        coordinates: Maps inputs to a few numbers x.
        metric: Distances are between the points x · metric.
        anchors: Those points, for some training inputs.
        whitening: L⁻ᵀ, where LLᵀ is the anchors' kernel matrix plus the nugget.
        bands: x² · bands is the squared norm of each band of modes.
        mean: The mean solution.
        masses: u² · masses is about the squared norm that each bound is in.
    """

    metric: Tensor
    slopes: Tensor
    levels: Tensor
    whitening: Tensor
    bands: Tensor
    mean: Tensor
    masses: Tensor
    of_bounds: Tensor

    def __init__(
        self, coordinates: nn.Module, metric: Any, anchors: Any, whitening: Any, bands: Any, mean: Any, masses: Any
    ) -> None:
        super().__init__()
        self.coordinates = coordinates
        _register(self, metric=metric, whitening=whitening, bands=bands, mean=mean, masses=masses)
        _register(self, slopes=-2 * anchors.T, levels=np.square(anchors).sum(axis=1))
        # Among all norms laid end to end, each bound reads two of its own and those of all bands.
        count = masses.shape[1]
        of_bands = range(2 * count, 2 * count + bands.shape[1])
        self.register_buffer("of_bounds", torch.tensor([[i, count + i, *of_bands] for i in range(count)]))

    def forward(self, mu: Tensor, value: Tensor) -> Clues:
        x, value = self.coordinates(mu).double(), value.double()
        z = x @ self.metric
        squared_distances = z.square().sum(dim=1, keepdim=True) + torch.addmm(self.levels, z, self.slopes)
        explained = (multiquadric(squared_distances) @ self.whitening).square().sum(dim=1)
        remoteness = ((1 - explained).clamp_min(0) + NUGGET).log() / 2
        squares = [value.square() @ self.masses, (value - self.mean).square() @ self.masses, x.square() @ self.bands]
        sizes = torch.cat(squares, dim=1).sqrt()[:, self.of_bounds]
        return Clues(remoteness, multiquadric(squared_distances, LOCAL_LENGTH), sizes)


class Trend(NamedTuple):
    """log error ≈ level + remoteness · r + nearness · n + Σᵢ powersᵢ log(floorsᵢ + sizesᵢ), for clues (r, n, sizes).

    The first axis of each entry runs over the bounds. `lowest` is where the trend is cut off from below.
    """

    level: Any
    remoteness: Any
    nearness: Any
    powers: Any
    floors: Any
    lowest: Any


class Usual(NamedTuple):
    """The remoteness of most training inputs: from `least` to `most`, and below a limit that follows their sizes.

    That limit is ceiling + Σᵢ slopesᵢ log(floorsᵢ + sizesᵢ), with the trend's floors and one row for each bound.
    """

    least: Any
    most: Any
    ceiling: Any
    slopes: Any


class ErrorScale(Float64Module):
    """Maps flat inputs and predictions to exp(trend + caution), with one column for each bound.

    A trend fitted to usual inputs cannot be trusted beyond them. So the caution is `steepness` times the distance by
    which an input's remoteness lies outside what is `usual`. A clipped field at half its height is no more remote than
    large training inputs are, but more than those of its own size. Inputs can be unusually close too: a rough field at
    half its size lies nearer to all training inputs than they do to each other.
    """

    level: Tensor
    remoteness: Tensor
    nearness: Tensor
    powers: Tensor
    floors: Tensor
    lowest: Tensor
    least: Tensor
    most: Tensor
    ceiling: Tensor
    slopes: Tensor

    def __init__(self, reader: ClueReader, trend: Trend, usual: Usual, steepness: float) -> None:
        super().__init__()
        self.reader, self.steepness = reader, steepness
        _register(self, **trend._asdict(), **usual._asdict())

    def forward(self, mu: Tensor, value: Tensor) -> Tensor:
        clues = self.reader(mu, value)
        remoteness, logs = clues.remoteness[:, None], (clues.sizes + self.floors).log()
        of_place = remoteness * self.remoteness + nn.functional.linear(clues.nearness, self.nearness)
        trend = of_place + (logs * self.powers).sum(dim=2) + self.level
        most = ((logs * self.slopes).sum(dim=2) + self.ceiling).minimum(self.most)
        too_far = (remoteness - most).clamp_min(0)
        too_close = (remoteness.neg() + self.least).clamp_min(0).clamp_max(CLOSENESS)
        return (trend.maximum(self.lowest) + too_far.maximum(too_close) * self.steepness).exp()


class SizeScale(nn.Module):
    """The root mean square of each prediction, plus a floor: the error scale in files of format version 1."""

    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor = floor

    def forward(self, mu: Tensor, value: Tensor) -> Tensor:
        return value.double().square().mean(dim=1, keepdim=True).sqrt() + self.floor
