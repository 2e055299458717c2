"""Four problems from hydrology, biology, reactor physics and glaciology, kept for a blind check of the defaults.

The constants were set by looking at the solvers alone, before any contender had run on them.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse as sp
import skfem
from numpy.typing import NDArray
from scipy import fft
from scipy.linalg import solve_banded, solveh_banded
from scipy.sparse.linalg import eigsh
from skfem.models import unit_load

from benchmarks.suite import grids
from benchmarks.suite.meshes import matern_field, solved_on, square_mesh
from benchmarks.suite.problem import Problem
from lightning_dlrom.spaces import Array

# Lengths in the soil are in cm, and times in hours. The pore space is the share of the volume that water can fill.
SOIL_CELLS, SOIL_DEPTH, PORE_SPACE, STEPS_PER_HOUR = 128, 100.0, 0.35, 40
# The core's side and migration area are in cm and cm². A rod bank adds this share to the absorption around it.
CORE_CELLS, CORE_SIDE, MIGRATION_AREA, ROD_ABSORPTION = 16, 200.0, 60.0, 0.08
SPACING, NUNATAK, HARDNESS = 1 / 24, (0.45, 0.4, 0.12), 0.1
# Below this strain rate ice is Newtonian, which keeps its viscosity finite.
SLOWEST_STRAIN, MOST_STEPS = 0.02, 100
# The square of the effective strain rate is eᵀQe, with e = (uₓ, v_y, u_y + vₓ) and this Q.
STRAIN_FORM = np.array([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 0.25]])


def infiltration(parameters: Array, cells: int = SOIL_CELLS, hours: int = 24) -> Array:
    """The saturation S of a soil column every hour, by Richards' equation θSₜ = (Φ_z − K)_z with free drainage.

    The soil follows Brooks and Corey: K = KₛS^(3 + 2/λ) and Φ = KₛhS^(3 + 1/λ)/(3λ + 1). The scheme is finite
    volumes, with the trapezoidal rule linearised about each step's start. A row holds Kₛ, the air-entry head h, the
    pore-size index λ, the initial saturation, the rain's rate as a share of Kₛ, and the hours that it lasts.
    """
    conductivity, head, index, initial, rain, storm = parameters.T[:, :, None]
    dz, dt = SOIL_DEPTH / cells, 1 / STEPS_PER_HOUR
    storage = PORE_SPACE * dz / dt
    s, frames = initial * np.ones(cells), []
    for step in range(hours * STEPS_PER_HOUR):
        root, cubic = s ** (1 / index), conductivity * s * s * s
        k, potential = cubic * root * root, cubic * root * head / (3 * index + 1)
        k_slope, potential_slope = (3 + 2 / index) * k / s, (3 + 1 / index) * potential / s
        # The downward flux through each cell's floor, and its slopes in the saturations above and below that floor.
        flux, above, below = k.copy(), k_slope.copy(), np.zeros_like(s)
        flux[:, :-1] = (k[:, :-1] + k[:, 1:]) / 2 - np.diff(potential) / dz
        above[:, :-1] = (k_slope / 2 + potential_slope / dz)[:, :-1]
        below[:, :-1] = (k_slope / 2 - potential_slope / dz)[:, 1:]
        gain = -np.diff(flux, prepend=rain * conductivity * np.clip(storm / dt - step, 0, 1))
        # All columns form one tridiagonal system, in which no column is coupled to the next.
        upper, lower = np.roll(below, 1, axis=1) / 2, -above / 2
        diagonal = storage - lower - upper
        lower[:, -1] = 0
        bands = np.array([upper, diagonal, lower]).reshape(3, -1)
        s = s + solve_banded((1, 1), bands, gain.ravel(), overwrite_ab=True, check_finite=False).reshape(s.shape)
        if (step + 1) % STEPS_PER_HOUR == 0:
            frames.append(s)
    return np.stack(frames, axis=1)


def chemotaxis(densities: Array, sensitivity: float = 5.5, length: float = 14.0, duration: float = 4.0) -> Array:
    """The final cell density n and attractant c of Keller and Segel's model with growth, on a torus, from c = 1.

    The equations are nₜ = Δn − χ∇·(n∇c) + n(1 − n) and cₜ = Δc + n − c. Cells gather in spots when χ > 4.
    """
    kx, ky = grids.wavenumbers(densities.shape[1:], length)
    dx, dy, laplacian = 1j * kx, 1j * ky, -(kx**2 + ky**2)

    def drift_and_growth(spectra: Array) -> Array:
        rates = np.empty_like(spectra)
        # One sample at a time stays in the processor's cache.
        for rate, (cells, attractant) in zip(rates, spectra, strict=True):
            fields = fft.irfft2(np.array([cells, dx * attractant, dy * attractant]))
            crowding, flux_x, flux_y = fft.rfft2(fields[0] * fields)
            rate[0], rate[1] = cells - crowding - sensitivity * (dx * flux_x + dy * flux_y), cells
        return rates

    spectra = fft.rfft2(np.stack([densities, np.ones_like(densities)], axis=1))
    linear = np.array([laplacian, laplacian - 1])
    return fft.irfft2(grids.etdrk4(spectra, linear, drift_and_growth, duration, steps=round(8 * duration)))


def reactor(parameters: Array, cells: int = CORE_CELLS) -> Array:
    """The neutron flux, of mean 1, in a bare cubic core: the first mode of −M²Δφ + aφ = λφ, by finite volumes.

    The absorption is a = 1 + t(z − ½) + the rods' part, with z the depth as a share of the side. A row holds how
    far each quadrant's bank of rods is lowered, and the tilt t that uneven burn-up leaves.
    """
    z = (np.arange(cells) + 0.5) / cells
    line = sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(cells, cells), format="lil")
    # The flux vanishes on the faces, half a cell from the outer centres.
    line[0, 0] = line[-1, -1] = 3
    leakage = MIGRATION_AREA * (cells / CORE_SIDE) ** 2 * sp.kronsum(sp.kronsum(line, line), line, format="csr")
    strips = [abs(z - middle) < 0.125 for middle in (0.25, 0.75)]
    banks = np.array([np.outer(first, second) for first in strips for second in strips])
    unrodded = np.einsum("i,j,k->ijk", *[np.sin(np.pi * z)] * 3).ravel()

    def solve(row: Array) -> Array:
        # The cell that holds a bank's tip absorbs in proportion to the length inside it.
        rodded = np.clip(cells * row[:4, None] - np.arange(cells), 0, 1)
        absorption = 1 + row[4] * (z - 0.5) + ROD_ABSORPTION * np.einsum("bij,bk->ijk", banks, rodded)
        _, mode = eigsh(leakage + sp.diags(absorption.ravel()), k=1, which="SA", v0=unrodded, tol=1e-10)
        return (mode / mode.mean()).reshape(absorption.shape)

    return np.array([solve(row) for row in parameters])


def _strain_rates(basis: skfem.CellBasis) -> Array:
    """For each triangle, the matrix from its corners' (u, v) to e = (uₓ, v_y, u_y + vₓ)."""
    dx, dy = np.array([shape[0].grad[..., 0] for shape in basis.basis]).transpose(1, 2, 0)
    rates = np.zeros((len(dx), 3, 6))
    rates[:, 0, ::2], rates[:, 1, 1::2], rates[:, 2, ::2], rates[:, 2, 1::2] = dx, dy, dy, dx
    return rates


def _banded_solver(dofs: NDArray[np.integer], free: NDArray[np.integer]) -> Callable[[Array, Array, Array], Array]:
    """What solves a positive system for its `free` unknowns, given its elements' matrices and an added diagonal."""
    place = np.full(dofs.max() + 1, -1)
    place[free] = np.arange(len(free))
    rows, columns = np.broadcast_arrays(place[dofs][:, :, None], place[dofs][:, None, :])
    kept = (rows >= columns) & (columns >= 0)
    width = (rows - columns)[kept].max() + 1
    slots = (columns * width + rows - columns)[kept]

    def solve(matrices: Array, diagonal: Array, force: Array) -> Array:
        bands = np.bincount(slots, matrices[kept], width * len(free)).reshape(-1, width).T
        bands[0] += diagonal[free]
        solution = np.zeros_like(force)
        solution[free] = solveh_banded(bands, force[free], overwrite_ab=True, lower=True, check_finite=False)
        return solution

    return solve


def ice_velocity(frictions: Array, mesh: skfem.MeshTri) -> Array:
    """The velocity w at each vertex of an ice stream, in the shallow-shelf approximation with Glen's law.

    It solves ∇·(Bε^(−2/3)(D + tr D I)) = βw − (1, 0), where D is the strain rate and ε its effective size, by P1
    elements. The ice sticks to the valley's sides and to any rock, and crosses x = 0 and x = 1 straight.
    """
    basis, boundary = skfem.Basis(mesh, skfem.ElementTriP1()), mesh.boundary_nodes()
    areas, masses, rates = basis.dx.sum(axis=1), unit_load.assemble(basis), _strain_rates(basis)
    dofs = (2 * mesh.t.T[:, :, None] + np.arange(2)).reshape(-1, 6)
    open_end = np.isin(mesh.p[0, boundary], (0, 1)) & ~np.isin(mesh.p[1, boundary], (0, 1))
    # Numbering the unknowns along the valley keeps the band narrow.
    order = np.argsort(np.repeat(mesh.p[0] + SPACING * mesh.p[1], 2), kind="stable")
    solve_linear = _banded_solver(dofs, order[~np.isin(order, np.r_[2 * boundary[~open_end], 2 * boundary + 1])])
    newtonian, driving = rates.transpose(0, 2, 1) @ STRAIN_FORM @ rates, np.kron(masses, [1, 0])

    def solve(friction: Array) -> Array:
        drag, w, last_change = np.repeat(friction * masses, 2), np.zeros_like(driving), 1.0
        for _ in range(MOST_STEPS):
            pull = np.einsum("tij,tj->ti", newtonian, w[dofs])
            squared = np.einsum("ti,ti->t", pull, w[dofs]) + SLOWEST_STRAIN**2
            viscosity = 2 * HARDNESS * areas / np.cbrt(squared)
            residual = driving - drag * w - np.bincount(dofs.ravel(), (viscosity[:, None] * pull).ravel())
            # Picard's steps omit the thinning and are safe from afar. They turn into Newton's as the changes shrink.
            thinning = 2 / 3 * (1 - min(1, np.sqrt(last_change))) * pull / squared[:, None]
            tangent = viscosity[:, None, None] * (newtonian - np.einsum("ti,tj->tij", thinning, pull))
            change = solve_linear(tangent, drag, residual)
            w += change
            last_change = abs(change).max() / abs(w).max()
            if last_change < 1e-5:
                return w.reshape(-1, 2)
        raise RuntimeError(f"No velocity within {MOST_STEPS} steps: the friction is outside the solver's range.")

    return np.array([solve(friction) for friction in frictions])


def _ice_speed(frictions: Array, mesh: skfem.MeshTri) -> Array:
    return np.linalg.norm(ice_velocity(frictions, mesh), axis=-1)


def _valley() -> skfem.MeshTri:
    return square_mesh(SPACING, NUNATAK)


@cache
def _bed_law() -> Callable[[np.random.Generator], Array]:
    return matern_field(_valley(), scale=0.15)


PROBLEMS = [
    Problem(
        "infiltration",
        "degenerate parabolic, 1D, bounded, six parameters, trajectory",
        lambda rng: rng.uniform([1.0, 10, 0.25, 0.25, 0.3, 3], [3.0, 30, 0.6, 0.55, 0.9, 10]),
        infiltration,
        lambda rows: grids.doubled_cells(infiltration(rows, SOIL_CELLS // 2), 1),
    ),
    grids.periodic_problem(
        "chemotaxis",
        "parabolic with aggregation, 2D, periodic, smooth input, two output fields",
        lambda rng: np.exp(0.3 * grids.periodic_field(rng, (48, 48), scale=0.12, smoothness=2.5)),
        chemotaxis,
        dimensions=2,
    ),
    Problem(
        "reactor",
        "eigenvalue problem, 3D, bounded, five parameters",
        lambda rng: rng.uniform([0, 0, 0, 0, -0.04], [1, 1, 1, 1, 0.04]),
        reactor,
        lambda rows: grids.doubled_cells(reactor(rows, CORE_CELLS // 2), 3),
        dimensions=3,
    ),
    Problem(
        "ice-stream",
        "quasilinear elliptic system, unstructured with a hole, lognormal input",
        lambda rng: 2 * np.exp(_bed_law()(rng)),
        lambda frictions: _ice_speed(frictions, _valley()),
        lambda frictions: solved_on(square_mesh(2 * SPACING, NUNATAK), _ice_speed, frictions, _valley()),
        mesh=_valley,
    ),
]
