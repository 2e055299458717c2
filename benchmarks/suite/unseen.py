"""The half of the suite that was written after the design was frozen, with equations that development did not meet.

The constants were set by looking at the solvers alone, before any contender had run on them.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from skfem import MeshTri

from benchmarks.suite import grids
from benchmarks.suite import unseen_solvers as solvers
from benchmarks.suite.meshes import matern_field, solved_on, square_mesh, transferred
from benchmarks.suite.problem import Problem
from lightning_dlrom.spaces import Array

SPACING, ROD, LAKE = 1 / 40, (0.62, 0.42, 0.14), (0.55, 0.5, 0.13)
TUBE_CELLS, SECTION_CELLS = 256, 64
# The population starts as a Gaussian bump of this centre and width.
RELEASE, RELEASE_WIDTH, DISPERSAL = (0.25, 0.35), 0.08, 2e-3
# Fifty days, after which Lorenz's model has forgotten its start.
SPIN_UP_FRAMES = 200


def _weather(rng: np.random.Generator) -> Array:
    """A state on the attractor of Lorenz's model with 40 sites."""
    return solvers.lorenz96(8 + rng.standard_normal((1, 40)), SPIN_UP_FRAMES, substeps=1)[0, -1]


def _rocks(rng: np.random.Generator) -> Array:
    """Velocities in m/s that rise with depth, and jump by 40% inside ragged bodies of a harder rock."""
    depth = (np.arange(SECTION_CELLS)[:, None] + 0.5) / SECTION_CELLS
    hard = grids.bounded_field(rng, (SECTION_CELLS,) * 2, scale=0.2, smoothness=1.0) > 0
    return (2000 + 1500 * depth) * np.where(hard, 1.4, 1.0)


def _coarse_electrolyte(charges: Array) -> Array:
    half = charges.shape[-1] // 2
    means = charges.reshape(-1, *(half, 2) * 3).mean(axis=(2, 4, 6))
    return grids.doubled_cells(solvers.poisson_boltzmann(means), 3)


def _coarse_meniscus(parameters: Array) -> Array:
    coarse = square_mesh(2 * SPACING, ROD)
    return transferred(solvers.meniscus(parameters, coarse), coarse, square_mesh(SPACING, ROD))


def _habitat() -> MeshTri:
    return square_mesh(SPACING, LAKE)


@cache
def _habitat_law() -> Callable[[np.random.Generator], Array]:
    return matern_field(_habitat(), scale=0.15)


def _invasion(rates: Array, mesh: MeshTri) -> Array:
    squared = ((mesh.p.T - RELEASE) ** 2).sum(axis=1)
    return solvers.fisher(rates, 0.5 * np.exp(-squared / (2 * RELEASE_WIDTH**2)), mesh, DISPERSAL)


def _coarse_invasion(rates: Array) -> Array:
    return solved_on(square_mesh(2 * SPACING, LAKE), _invasion, rates, _habitat())


PROBLEMS = [
    grids.periodic_problem(
        "wave-train",
        "dispersive, 1D, periodic, smooth input, two output fields",
        lambda rng: 1 + 0.2 * grids.periodic_field(rng, (256,), scale=0.05, smoothness=3.5),
        solvers.schroedinger,
    ),
    Problem(
        "shock-tube",
        "hyperbolic, 1D, bounded, five parameters, three output fields with jumps",
        lambda rng: rng.uniform([0.8, 0.7, 0.1, 0.07, 0.35], [1.3, 1.4, 0.25, 0.2, 0.55]),
        lambda rows: solvers.shock_tube(rows, TUBE_CELLS),
        lambda rows: grids.doubled_cells(solvers.shock_tube(rows, TUBE_CELLS // 2), 1),
    ),
    Problem("lorenz96", "chaotic, 1D, periodic, rough input, trajectory", _weather, solvers.lorenz96, periodic=True),
    Problem(
        "travel-time",
        "Hamilton-Jacobi, 2D, bounded, discontinuous input in SI units",
        _rocks,
        solvers.first_arrivals,
        grids.halved_cells(solvers.first_arrivals, 2),
        dimensions=2,
    ),
    grids.periodic_problem(
        "spinodal",
        "parabolic of fourth order, 2D, periodic, smooth input",
        lambda rng: 0.2 * grids.periodic_field(rng, (48, 48), scale=0.08, smoothness=2.5),
        solvers.cahn_hilliard,
        dimensions=2,
    ),
    Problem(
        "meniscus",
        "quasilinear elliptic, unstructured with a hole, four parameters",
        lambda rng: rng.uniform([10, 55, 55, 50], [100, 85, 85, 130]),
        lambda rows: solvers.meniscus(rows, square_mesh(SPACING, ROD)),
        _coarse_meniscus,
        mesh=lambda: square_mesh(SPACING, ROD),
    ),
    Problem(
        "invasion",
        "parabolic, unstructured with a hole, moving front, 2% noise",
        lambda rng: np.exp(0.5 * _habitat_law()(rng)),
        lambda rates: _invasion(rates, _habitat()),
        _coarse_invasion,
        mesh=_habitat,
        noise=0.02,
    ),
    Problem(
        "electrolyte",
        "semilinear elliptic, 3D, bounded, moderately rough input",
        lambda rng: 200 * grids.bounded_field(rng, (20, 20, 20), scale=0.25, smoothness=1.5),
        solvers.poisson_boltzmann,
        _coarse_electrolyte,
        dimensions=3,
    ),
]
