"""neuraloperator's Fourier neural operator, for inputs and outputs on grids or meshes."""

import itertools
import math
import time
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from scipy.fft import next_fast_len
from scipy.interpolate import LinearNDInterpolator

from benchmarks.peers.transforms import Predictor, Setting, features, root_weights, training_rows
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.spaces.cells import Cells
from lightning_dlrom.spaces.evaluation import evaluation

# What `side_by_side` searches.
FNO_SETTINGS: list[Setting] = [
    {"width": 12, "modes": 12, "batch": 4, "lr": 1e-2},
    {"width": 12, "modes": 12, "batch": 4, "lr": 3e-3},
    {"width": 24, "modes": 24, "batch": 8, "lr": 1e-2},
]
# Both ends of a bounded axis together get about the tenth of its length that the FNO's authors add.
PADDING = 1 / 20
# The share of the time over which the learning rate rises.
WARM_UP = 0.05
WEIGHT_DECAY = 1e-4
# An input that does not lie where the output does enters as at most so many constant channels.
CONSTANT_CHANNELS = 32
# Queries are batched so that each batch holds about this many points, and stays in the processor's cache.
QUERY_POINTS = 2**14


class _Grid:
    """The points of a grid, on which samples already lie."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.points = shape, math.prod(shape)

    def spread(self, values: Array) -> Array:
        """From (samples, channels, points) to (samples, channels, *shape)."""
        return values.reshape(*values.shape[:2], *self.shape)

    def gather(self, images: torch.Tensor) -> torch.Tensor:
        """The way back."""
        return images.flatten(2)


class _CoveredMesh(_Grid):
    """A grid over a 2D or 3D mesh's box with about as many points as it has nodes, and linear interpolation."""

    def __init__(self, nodes: Array) -> None:
        self.points, dimensions = nodes.shape
        self.shape = (next_fast_len(round(self.points ** (1 / dimensions)), real=True),) * dimensions
        nodes = 2 * (nodes - nodes.min(axis=0)) / np.ptp(nodes, axis=0) - 1
        grid = np.meshgrid(*(np.linspace(-1, 1, n) for n in self.shape), indexing="ij")
        weights = LinearNDInterpolator(nodes, np.eye(self.points), fill_value=0.0)(*grid)
        self.to_grid = sp.csr_array(weights.reshape(-1, self.points))
        # `grid_sample` takes the last axis first.
        self.places = torch.tensor(nodes[:, ::-1].copy(), dtype=torch.float32).view(*[1] * dimensions, -1, dimensions)

    def spread(self, values: Array) -> Array:
        return (values.reshape(-1, self.points) @ self.to_grid.T).reshape(*values.shape[:2], *self.shape)

    def gather(self, images: torch.Tensor) -> torch.Tensor:
        places = self.places.expand(len(images), *self.places.shape[1:])
        return torch.nn.functional.grid_sample(images, places, padding_mode="border", align_corners=True).flatten(2)


def _field_dofs(side: Side) -> list[Indices]:
    """The dofs of each field. A list of parameters counts as one, since a very rough field is read as such a list."""
    if side.space.element == "parameters":
        return [np.arange(side.space.size)]
    return [field.dofs for field in side.space.fields.values()]


def _channels(side: Side, points: int) -> tuple[Indices, Indices]:
    """The dofs of each channel, as (channels, points), and the number of the field that it belongs to."""
    dofs = [each.reshape(-1, points) for each in _field_dofs(side)]
    return np.vstack(dofs), np.repeat(np.arange(len(dofs)), list(map(len, dofs)))


def _is_on(side: Side, grid: _Grid) -> bool:
    return all(dofs.size % grid.points == 0 for dofs in _field_dofs(side))


def _images(inputs: Side, grid: _Grid, nodes: Array) -> Callable[[Array], torch.Tensor]:
    """The map from flat inputs to the network's: standardised fields, or else features as constant channels.

    Where only some inputs are fields on the domain, those are interpolated to its `nodes`, and join the features.
    """
    side = inputs.unskewed
    if _is_on(inputs, grid):
        dofs = _channels(side, grid.points)[0]
        return _standardised(side, grid, lambda rows: rows[:, dofs])
    encode = features(inputs, CONSTANT_CHANNELS, 0.0)

    def constants(rows: Array) -> torch.Tensor:
        values = torch.tensor(encode(rows), dtype=torch.float32)
        values *= values.shape[1] ** 0.5
        return values.view(*values.shape, *[1] * len(grid.shape)).expand(-1, -1, *grid.shape)

    solid = [f for f in side.space.fields.values() if f.cells is not None and Cells.of(f).dimension == nodes.shape[1]]
    pairs = [(dofs, evaluation(field, nodes)[0].T) for field in solid for dofs in field.dofs[0]]
    if not pairs:
        return constants
    fields = _standardised(side, grid, lambda rows: np.stack([rows[:, dofs] @ matrix for dofs, matrix in pairs], 1))
    return lambda rows: torch.cat([fields(rows), constants(rows)], dim=1)


def _standardised(side: Side, grid: _Grid, channels: Callable[[Array], Array]) -> Callable[[Array], torch.Tensor]:
    """The map from flat inputs to images of their `channels`, each with mean 0 and deviation 1 in training."""
    values = channels(side.warp(training_rows(side)))
    centre, spread = values.mean(axis=(0, 2))[:, None], values.std(axis=(0, 2))[:, None]
    spread[spread == 0] = 1
    return lambda rows: torch.tensor(grid.spread((channels(side.warp(rows)) - centre) / spread), dtype=torch.float32)


def _padding(points: int) -> float:
    """The share of an axis to add at each end: the least from `PADDING` on that leaves a quick FFT."""
    counts = itertools.count(math.ceil(PADDING * points))
    return next(extra for extra in counts if next_fast_len(points + 2 * extra) == points + 2 * extra) / points


class _Operator(torch.nn.Module):
    """An FNO that gives v = u / unit as exp(s)·(v̄ + its output), where s is the mean of one more channel a field."""

    def __init__(
        self, snapshots: Snapshots, grid: _Grid, channels: int, width: int, modes: int, periodic: bool
    ) -> None:
        from neuralop.models import FNO

        super().__init__()
        outputs, self.grid = snapshots.outputs, grid
        self.dofs, field_of = _channels(outputs, grid.points)
        self.membership = torch.nn.functional.one_hot(torch.from_numpy(field_of)).float()
        self.unit = outputs.frame.unit[self.dofs]
        # Where the map commutes with shifts, coordinates and a mean that varies in space would only break that.
        shifts = periodic and _is_on(snapshots.inputs, grid)
        mean = torch.tensor(outputs.mean[self.dofs] / self.unit, dtype=torch.float32)
        self.mean = mean.mean(dim=1, keepdim=True) if shifts else mean
        self.weights = torch.tensor(root_weights(outputs)[self.dofs], dtype=torch.float32)
        self.network = FNO(
            (modes,) * len(grid.shape),
            channels,
            sum(self.membership.shape),
            width,
            positional_embedding=None if shifts else "grid",
            domain_padding=None if periodic else [_padding(n) for n in grid.shape],
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        values, amplitudes = self.grid.gather(self.network(images)).split(list(self.membership.shape), dim=1)
        return (amplitudes.mean(dim=2) @ self.membership.T).exp()[..., None] * (self.mean + values)

    def norms(self, values: torch.Tensor) -> torch.Tensor:
        """The norm of each field of each sample."""
        return ((values * self.weights).square().sum(dim=2) @ self.membership).sqrt()


def fno(
    snapshots: Snapshots,
    seconds: float,
    width: int,
    modes: int,
    batch: int,
    lr: float,
    shape: tuple[int, ...] | None = None,
    periodic: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> Predictor:
    """An FNO trained by AdamW on the fields' mean relative error, with a rate that falls linearly over the time.

    Args:
        snapshots: The data. Fields, components and times are channels, and a mesh is covered with a grid.
        seconds: The time for its steps. Setting up is free.
        width: Channels in each of its four layers.
        modes: Fourier modes along each axis.
        batch: Samples in a step.
        lr: The highest learning rate.
        shape: The grid, where it is only the last axes of the output's.
        periodic: Whether the map commutes with shifts of a periodic domain. Other domains are padded.
        clock: Tells the time.
    """
    field = snapshots.outputs.space.field()
    shape = shape or field.grid
    grid = _Grid(shape) if shape else _CoveredMesh(field.nodes)
    images = _images(snapshots.inputs, grid, field.nodes)
    x = images(training_rows(snapshots.inputs))
    model = _Operator(snapshots, grid, x.shape[1], width, modes, periodic)
    y = torch.tensor(training_rows(snapshots.outputs)[:, model.dofs] / model.unit, dtype=torch.float32)
    norms = model.norms(y)
    # A relative error means nothing where a solution vanishes.
    norms = torch.where(norms.amin(dim=0) > 0, norms, norms.maximum(norms.mean(dim=0)))
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=WEIGHT_DECAY, foreach=True)
    epochs = itertools.chain.from_iterable(torch.randperm(len(x)).split(batch) for _ in itertools.count())
    # As in our training: the moments of idle weights decay into denormals, which are slow.
    torch.set_flush_denormal(True)
    start = clock()
    while (done := (clock() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = lr * min(done / WARM_UP, 1 - done)
        rows = next(epochs)
        optimizer.zero_grad()
        (model.norms(model(x[rows]) - y[rows]) / norms[rows]).mean().backward()
        optimizer.step()
    torch.set_flush_denormal(False)
    order = np.argsort(model.dofs.ravel())

    @torch.no_grad()
    def predict(rows: Array) -> Array:
        parts = images(rows.reshape(len(rows), -1)).split(max(1, QUERY_POINTS // grid.points))
        return (model.unit * torch.cat([model(part) for part in parts]).numpy()).reshape(len(rows), -1)[:, order]

    return predict
