"""The half of the suite on which the defaults were developed.

The constants define the problems. They were set so that each solver resolves its solutions.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import skfem
from scipy import fft
from skfem.helpers import dot, grad
from skfem.models import unit_load

from benchmarks.suite import grids
from benchmarks.suite.meshes import matern_field, solved_on, square_mesh, transferred
from benchmarks.suite.problem import Problem
from lightning_dlrom.spaces import Array

LAYER_METRES, INLET_PASCALS, WATER_PASCAL_SECONDS = 100.0, 2e5, 1e-3
ADVECTION_SPACING = 1 / 44
PLATE_SPACING, PLATE_HOLE = 1 / 40, (0.4, 0.55, 0.18)


def allen_cahn(initial: Array, width: float = 0.015, duration: float = 5.0) -> Array:
    """The final state of uₜ = ε²uₓₓ + u − u³ on the unit ring, where ε is `width`."""
    (k,) = grids.wavenumbers(initial.shape[1:])

    def reaction(spectrum: Array) -> Array:
        u = fft.irfft(spectrum)
        return -fft.rfft(u * u * u)

    return fft.irfft(grids.etdrk4(fft.rfft(initial), 1 - (width * k) ** 2, reaction, duration, steps=100))


def _self_advection(k: Array) -> Callable[[Array], Array]:
    """−(u²/2)ₓ in Fourier space."""
    return lambda spectrum: -0.5j * k * fft.rfft(fft.irfft(spectrum) ** 2)


def burgers(initial: Array, viscosity: float = 0.003, duration: float = 0.3) -> Array:
    """The final state of uₜ + uuₓ = νuₓₓ on the unit ring."""
    (k,) = grids.wavenumbers(initial.shape[1:])
    return fft.irfft(grids.etdrk4(fft.rfft(initial), -viscosity * k**2, _self_advection(k), duration, steps=250))


def kuramoto_sivashinsky(initial: Array, length: float = 64.0, frames: int = 16) -> Array:
    """The states at t = 1, 2, … of uₜ + uuₓ + uₓₓ + uₓₓₓₓ = 0 on a ring."""
    (k,) = grids.wavenumbers(initial.shape[1:], length)
    spectra = [fft.rfft(initial)]
    for _ in range(frames):
        spectra.append(grids.etdrk4(spectra[-1], k**2 - k**4, _self_advection(k), duration=1.0, steps=10))
    return fft.irfft(np.stack(spectra[1:], axis=1))


def navier_stokes(initial: Array, viscosity: float = 0.02, duration: float = 3.0) -> Array:
    """The final vorticity of ωₜ + v·∇ω = νΔω, with v = (∂ψ/∂y, −∂ψ/∂x) and −Δψ = ω, on the torus of side 2π."""
    kx, ky = grids.wavenumbers(initial.shape[1:], 2 * np.pi)
    squared = kx**2 + ky**2
    inverse = 1 / np.where(squared > 0, squared, np.inf)
    unaliased = np.maximum(abs(kx), abs(ky)) < initial.shape[-1] / 3

    def advection(spectrum: Array) -> Array:
        stream = unaliased * inverse * spectrum
        vx, vy = fft.irfft2(1j * ky * stream), fft.irfft2(-1j * kx * stream)
        # Basdevant's form of −v·∇ω takes four transforms in place of five.
        return unaliased * ((kx**2 - ky**2) * fft.rfft2(vx * vy) + kx * ky * fft.rfft2(vy**2 - vx**2))

    return fft.irfft2(grids.etdrk4(fft.rfft2(initial), -viscosity * squared, advection, duration, steps=40))


def layer(permeabilities: Array) -> Array:
    """Pressure in Pa and flux along the first axis in m/s, for water pushed through a square with sealed sides."""

    def solve(permeability: Array) -> Array:
        faces = grids.face_conductances(permeability, axis=0)
        inflow = np.zeros_like(permeability)
        inflow[0] = faces[0] * INLET_PASCALS
        pressure = grids.diffuse(permeability, inflow, walls=(0,))
        drops = -np.diff(pressure, axis=0, prepend=INLET_PASCALS, append=0.0)
        flux = faces * drops / (len(pressure) * LAYER_METRES * WATER_PASCAL_SECONDS)
        return np.stack([pressure, (flux[:-1] + flux[1:]) / 2])

    return np.array([solve(permeability) for permeability in permeabilities])


def cube(coefficients: Array) -> Array:
    """Solve −∇·(k∇u) = 1 in the unit cube, with u = 0 on its faces."""
    return np.array([grids.diffuse(k, np.ones_like(k), walls=(0, 1, 2)) for k in coefficients])


@skfem.BilinearForm  # type: ignore[untyped-decorator]
def _streamline_upwind(u: Any, v: Any, w: Any) -> Array:
    along_u, along_v = (w.bx * grad(f)[0] + w.by * grad(f)[1] for f in (u, v))
    return w.diffusivity * dot(grad(u), grad(v)) + along_u * (v + w.tau * along_v)


def advection(parameters: Array, spacing: float = ADVECTION_SPACING) -> Array:
    """Solve b·∇u = εΔu in the unit square by P1 elements with SUPG, for rows (angle of b, log₁₀ ε, y₀) and |b| = 1.

    u is 1 on the bottom and, up to a steep step at y₀, on the left; it is 0 on the right and the top. An interior
    layer starts at the step, and boundary layers lie where the flow leaves.
    """
    mesh = square_mesh(spacing)
    basis, (x, y) = skfem.Basis(mesh, skfem.ElementTriP1(), intorder=1), mesh.p

    def solve(angle: float, exponent: float, step: float) -> Array:
        diffusivity = 10**exponent
        peclet = spacing / (2 * diffusivity)
        tau = spacing / 2 * (1 / np.tanh(peclet) - 1 / peclet)
        matrix = _streamline_upwind.assemble(
            basis, bx=np.cos(angle), by=np.sin(angle), diffusivity=diffusivity, tau=tau
        )
        on_boundary = np.where((x < 1) & (y < 1), (1 - np.tanh((y - step) / ADVECTION_SPACING)) / 2, 0.0)
        return skfem.solve(*skfem.condense(matrix, x=on_boundary, D=mesh.boundary_nodes()))

    return np.array([solve(*row) for row in parameters])


def _coarse_advection(parameters: Array) -> Array:
    coarse, fine = square_mesh(2 * ADVECTION_SPACING), square_mesh(ADVECTION_SPACING)
    return transferred(advection(parameters, 2 * ADVECTION_SPACING), coarse, fine)


@skfem.BilinearForm  # type: ignore[untyped-decorator]
def _conduction(u: Any, v: Any, w: Any) -> Array:
    return np.exp(w.a) * dot(grad(u), grad(v))


def plate(fields: Array, mesh: skfem.MeshTri | None = None) -> Array:
    """Solve −∇·(exp(a)∇u) = 1 by P1 elements in a square with a hole, with u = 0 on both boundaries."""
    mesh = _plate_mesh() if mesh is None else mesh
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    load, boundary = unit_load.assemble(basis), mesh.boundary_nodes()
    return np.array([skfem.solve(*skfem.condense(_conduction.assemble(basis, a=a), load, D=boundary)) for a in fields])


def _plate_mesh() -> skfem.MeshTri:
    return square_mesh(PLATE_SPACING, PLATE_HOLE)


@cache
def _plate_law() -> Callable[[np.random.Generator], Array]:
    return matern_field(_plate_mesh(), scale=0.2)


def _coarse_plate(fields: Array) -> Array:
    return solved_on(square_mesh(2 * PLATE_SPACING, PLATE_HOLE), plate, fields, _plate_mesh())


PROBLEMS = [
    grids.periodic_problem(
        "allen-cahn",
        "parabolic, 1D, periodic, sharp interfaces",
        lambda rng: 0.3 * grids.periodic_field(rng, (128,), scale=0.06, smoothness=2.5),
        allen_cahn,
    ),
    grids.periodic_problem(
        "burgers",
        "nearly hyperbolic, 1D, periodic, moving fronts",
        lambda rng: 0.5 * grids.periodic_field(rng, (256,), scale=0.15, smoothness=1.5),
        burgers,
    ),
    Problem(
        "layer",
        "elliptic, 2D, rough input, two output fields in SI units",
        lambda rng: 1e-12 * np.exp(grids.bounded_field(rng, (32, 32), scale=0.2, smoothness=0.5)),
        layer,
        grids.halved_cells(layer, 2),
        dimensions=2,
    ),
    Problem(
        "advection",
        "advection-diffusion, unstructured, three parameters, moving layers",
        lambda rng: rng.uniform([0.1, -2.7, 0.15], [1.2, -1.7, 0.7]),
        advection,
        _coarse_advection,
        mesh=lambda: square_mesh(ADVECTION_SPACING),
    ),
    Problem(
        "plate",
        "elliptic, unstructured with a hole, moderately rough input",
        lambda rng: _plate_law()(rng),
        plate,
        _coarse_plate,
        mesh=_plate_mesh,
    ),
    grids.periodic_problem(
        "kuramoto",
        "chaotic, 1D, periodic, trajectory",
        lambda rng: grids.periodic_field(rng, (128,), scale=0.04, smoothness=4.5),
        kuramoto_sivashinsky,
    ),
    Problem(
        "cube",
        "elliptic, 3D, lognormal input",
        lambda rng: np.exp(grids.bounded_field(rng, (16, 16, 16), scale=0.3, smoothness=1.5)),
        cube,
        grids.halved_cells(cube, 3),
        dimensions=3,
    ),
    grids.periodic_problem(
        "vorticity",
        "Navier-Stokes, 2D, periodic, 1% noise",
        lambda rng: grids.periodic_field(rng, (32, 32), scale=0.15, smoothness=2.5),
        navier_stokes,
        dimensions=2,
        noise=0.01,
    ),
]
