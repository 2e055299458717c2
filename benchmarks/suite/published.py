"""Problems for which others have published errors.

Helmholtz is from de Hoop, Huang, Qian and Stuart (2022), whose FNO has 3.0% from 2500 solves and 1.86% from 20,000.
The data here are made anew, with the law of recipes/helmholtz.py and a solver that needs no Firedrake.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from scipy import ndimage
from scipy.linalg import solve_banded
from skfem.models import laplace

from benchmarks.suite.problem import Problem
from lightning_dlrom.spaces import Array, Space
from recipes.helmholtz import CELLS, FREQUENCY, MEAN_SPEED, MODES, SOURCE, scaled_modes


@cache
def _modes_on_grid() -> Array:
    return scaled_modes(Space.grid(CELLS + 1, CELLS + 1).coordinates).T.reshape(CELLS + 1, CELLS + 1, MODES)


def _draw_speed(rng: np.random.Generator) -> Array:
    return MEAN_SPEED + np.tanh(_modes_on_grid() @ rng.standard_normal(MODES))


@skfem.LinearForm
def _inflow(v: Any, w: Any) -> Array:
    x, y = w.x
    return v * (np.isclose(y, 1) & (SOURCE[0] < x) & (x < SOURCE[1]))


@cache
def _helmholtz_solver(nodes: int) -> Callable[[Array], Array]:
    """The map from (ω/c)² to u on a grid with so many nodes a side. All that does not depend on c is done here."""
    ticks = np.linspace(0, 1, nodes)
    basis = skfem.Basis(skfem.MeshQuad.init_tensor(ticks, ticks), skfem.ElementQuad1())
    stiffness, load = laplace.assemble(basis), _inflow.assemble(basis.boundary())
    # ∫φᵢφⱼφₖ turns the nodal values of (ω/c)² into the entries of the mass matrix.
    triples = skfem.TrilinearForm(lambda u, v, z, _: u * v * z).assemble(basis)
    (i, j, k), reach = triples.indices.astype(int), nodes + 1
    places, entry = np.unique((reach + i - j) * basis.N + j, return_inverse=True)
    mass = sp.csr_array((triples.data, (entry, k)))
    band, column = np.divmod(places, basis.N)
    stiffness_entries = sp.csr_array(stiffness)[band - reach + column, column]

    def solve(squared_wavenumber: Array) -> Array:
        bands = np.zeros((2 * reach + 1, basis.N))
        bands[band, column] = stiffness_entries - mass @ squared_wavenumber.ravel()
        return solve_banded((reach, reach), bands, load, check_finite=False).reshape(nodes, nodes)

    return solve


def helmholtz(speeds: Array) -> Array:
    """Solve −Δu − (ω/c)²u = 0 in the unit square by Q1 elements, with flux 1 in the middle of the top and else 0."""
    solve = _helmholtz_solver(speeds.shape[-1])
    return np.array([solve((FREQUENCY / speed) ** 2) for speed in speeds])


def _coarse_helmholtz(speeds: Array) -> Array:
    coarse = helmholtz(speeds[:, ::2, ::2])
    return np.array([ndimage.zoom(u, speeds.shape[-1] / len(u), order=1, mode="nearest") for u in coarse])


PROBLEMS = [
    Problem(
        "helmholtz",
        "indefinite elliptic, 2D, near resonances",
        _draw_speed,
        helmholtz,
        _coarse_helmholtz,
        dimensions=2,
        counts=(2500,),
    )
]
