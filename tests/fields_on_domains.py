"""Small sets on each kind of domain, from maps that are local and cheap."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial import Delaunay

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.spaces import Space


def random_fields(count, *grid, periodic=True, width=1.5, seed=0):
    """Smooth Gaussian fields of unit variance. `periodic` may differ from axis to axis."""
    periodic = np.broadcast_to(periodic, len(grid))
    # A window on a larger torus has ends that know nothing of each other.
    torus = [length if wraps else length + int(8 * width) for length, wraps in zip(grid, periodic, strict=True)]
    fields = gaussian_filter(
        np.random.default_rng(seed).normal(size=(count, *torus)), (0, *[width] * len(grid)), mode="wrap"
    )
    return fields[(slice(None), *map(slice, grid))] / fields.std()


def local_map(mu):
    """Nonlinear, and the same at every point of the last axis."""
    return np.tanh(mu) + 0.5 * mu * np.roll(mu, 1, axis=-1)


def triangles(count=90, seed=0):
    """P1 elements on scattered points of the unit square."""
    points = np.vstack([[[0, 0], [0, 1], [1, 0], [1, 1]], np.random.default_rng(seed).uniform(size=(count - 4, 2))])
    return Space.p1(points, Delaunay(points).simplices)


def waves_at(points, count, seed=0):
    """Random sums of plane waves."""
    rng = np.random.default_rng(seed)
    vectors, phases = 4 * rng.normal(size=(points.shape[1], 12)), rng.uniform(0, 6, 12)
    return rng.normal(size=(count, 12)) @ np.cos(points @ vectors + phases).T / 6**0.5


def on(inputs, outputs, mu, u, **options):
    """A DataModule of samples in two given spaces."""
    return ArrayDataModule(mu, u, spaces=[inputs, outputs], inputs_axis=0, outputs_axis=0, **options)


def on_grid(count, *grid, periodic=True, **options):
    mu = random_fields(count, *grid, periodic=periodic)
    return on(Space.grid(*grid), Space.grid(*grid), mu, local_map(mu), **options)


def on_mesh(count):
    space = triangles()
    mu = waves_at(space.field().nodes, count)
    return on(space, space, mu, np.tanh(mu))


def of_vectors(count):
    space = triangles()
    mu = waves_at(space.field().nodes, count)
    return on(space, space.with_components(2), mu, np.stack([np.tanh(mu), np.cos(mu)], axis=-1))


def of_two_fields(count):
    """A pressure in pascals at the nodes, and a flux in metres a second in the cells."""
    nodes = triangles()
    cells = Space.piecewise_constant(nodes.field().nodes, nodes.field().cells)
    mu = waves_at(nodes.field().nodes, count)
    u = np.hstack([1e5 + 50 * np.tanh(mu), 1e-6 * np.sin(mu[:, nodes.field().cells].mean(axis=2))])
    return on(nodes, Space.product({"pressure": nodes, "flux": cells}), mu, u)


def of_trajectories(count):
    mu, times = random_fields(count, 32), np.arange(1.0, 5.0)
    u = np.stack([np.roll(np.tanh(mu), int(time), axis=1) for time in times], axis=1)
    return on(Space.grid(32), Space.grid(32).over(times), mu, u)


def of_driven_waves(count):
    """Trajectories from two parameters and no initial field."""
    mu, x, times = np.random.default_rng(0).uniform(size=(count, 2)), np.linspace(0, 3, 32), np.arange(1.0, 5.0)
    u = (1 + mu[:, :1, None]) * np.sin(x - 0.3 * mu[:, 1:, None] * times[:, None])
    return on(Space.parameters(["height", "speed"]), Space.grid(32).over(times), mu, u)


def with_a_hole(count):
    mu = random_fields(count, 12, 10, periodic=False)
    u = np.tanh(mu)
    u[:, 4:7, 3:6] = np.nan
    return ArrayDataModule(mu, u)


def of_a_front(count):
    """Two parameters, and a front that they move."""
    mu, x = np.random.default_rng(0).uniform(size=(count, 2)), np.linspace(0, 1, 48)
    return ArrayDataModule(mu, (1 + mu[:, 1:]) * np.tanh(20 * (x - 0.2 - 0.6 * mu[:, :1])))


SETS = {
    "ring": lambda count: on_grid(count, 32),
    "plane": lambda count: on_grid(count, 11, 9, periodic=(False, True)),
    "box": lambda count: on_grid(count, 6, 5, 7, periodic=False),
    "mesh": on_mesh,
    "vectors": of_vectors,
    "two fields": of_two_fields,
    "trajectories": of_trajectories,
    "driven": of_driven_waves,
    "hole": with_a_hole,
    "front": of_a_front,
}
