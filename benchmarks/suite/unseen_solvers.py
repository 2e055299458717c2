"""The solvers of the suite's unseen half. Each maps a batch of inputs to a batch of outputs."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import skfem
from scipy import fft
from scipy.sparse.linalg import splu
from skfem.models import laplace, unit_load

from benchmarks.suite import grids
from lightning_dlrom.spaces import Array

# A fixed-point iteration ends once a step moves no value by more than this share of the largest.
TOLERANCE, MOST_STEPS = 1e-8, 2000
HEAT_RATIO = 1.4
# No wave in the shock tube is faster, so this speed sets a stable time step.
FASTEST_WAVE = 4.0
SECTION_METRES, SHOT_METRES = 2000.0, 80.0
# Later than any arrival, in seconds. Infinity would give ∞ − ∞.
NOT_REACHED = 100.0
# Lorenz's unit of time is five days, so this is six hours.
SIX_HOURS = 0.05


def _fixed_point(step: Callable[[Array], Array], state: Array) -> Array:
    for _ in range(MOST_STEPS):
        previous, state = state, step(state)
        if abs(state - previous).max() <= TOLERANCE * abs(state).max():
            return state
    raise RuntimeError(f"No fixed point within {MOST_STEPS} steps: the input is outside the solver's range.")


def schroedinger(initial: Array, length: float = 30.0, duration: float = 2.0) -> Array:
    """The real and imaginary parts of the final state of iuₜ + uₓₓ/2 + |u|²u = 0 on a ring."""
    points = initial.shape[-1]
    k = 2 * np.pi * fft.fftfreq(points, length / points)

    def focusing(spectrum: Array) -> Array:
        u = fft.ifft(spectrum)
        return 1j * fft.fft((u.real**2 + u.imag**2) * u)

    final = fft.ifft(grids.etdrk4(fft.fft(initial), -0.5j * k**2, focusing, duration, steps=200))
    return np.stack([final.real, final.imag], axis=1)


def cahn_hilliard(initial: Array, width: float = 0.025, duration: float = 0.01) -> Array:
    """The final state of uₜ = Δ(u³ − u − ε²Δu) on the unit torus, where ε is `width`."""
    kx, ky = grids.wavenumbers(initial.shape[1:])
    squared = kx**2 + ky**2

    def separation(spectrum: Array) -> Array:
        u = fft.irfft2(spectrum)
        return -squared * fft.rfft2(u * u * u)

    linear = squared - (width * squared) ** 2
    return fft.irfft2(grids.etdrk4(fft.rfft2(initial), linear, separation, duration, steps=60))


def lorenz96(initial: Array, frames: int = 12, substeps: int = 4, forcing: float = 8.0) -> Array:
    """The states every six hours of xⱼ′ = (xⱼ₊₁ − xⱼ₋₂)xⱼ₋₁ − xⱼ + F on a ring of sites, by classical Runge-Kutta."""
    sites, dt = np.arange(initial.shape[-1]), SIX_HOURS / substeps
    after, before, second_before = (np.roll(sites, shift) for shift in (-1, 1, 2))

    def rate(x: Array) -> Array:
        return (x.take(after, -1) - x.take(second_before, -1)) * x.take(before, -1) - x + forcing

    x, states = initial, []
    for _ in range(frames * substeps):
        a = rate(x)
        b = rate(x + dt / 2 * a)
        c = rate(x + dt / 2 * b)
        x = x + dt / 6 * (a + 2 * (b + c) + rate(x + dt * c))
        states.append(x)
    return np.stack(states[substeps - 1 :: substeps], axis=1)


def _conserved(gas: Array) -> Array:
    """Density, momentum and energy, from density, velocity and pressure along the first axis."""
    density, velocity, pressure = gas
    return np.stack([density, density * velocity, pressure / (HEAT_RATIO - 1) + density * velocity**2 / 2])


def _primitive(conserved: Array) -> Array:
    density, momentum, energy = conserved
    velocity = momentum / density
    return np.stack([density, velocity, (HEAT_RATIO - 1) * (energy - momentum * velocity / 2)])


def _hll_flux(left: Array, right: Array) -> Array:
    """The flux of Harten, Lax and van Leer between two states of the gas."""
    sounds = [np.sqrt(HEAT_RATIO * gas[2] / gas[0]) for gas in (left, right)]
    slowest = np.minimum(left[1] - sounds[0], right[1] - sounds[1]).clip(max=0)
    fastest = np.maximum(left[1] + sounds[0], right[1] + sounds[1]).clip(min=0)

    def through(gas: Array, speed: Array) -> Array:
        """The flux through a wave of that speed."""
        flux = _conserved(gas) * (gas[1] - speed)
        flux[1] += gas[2]
        flux[2] += gas[1] * gas[2]
        return flux

    return (fastest * through(left, slowest) - slowest * through(right, fastest)) / (fastest - slowest)


def shock_tube(parameters: Array, cells: int = 256, duration: float = 0.15) -> Array:
    """Density, velocity and pressure by Euler's equations in an open unit tube, with the MUSCL-Hancock scheme.

    A row holds the density and the pressure of the resting gas on the left, the same on the right, and the place of
    the diaphragm between them.
    """
    left, right = (_conserved(np.insert(parameters.T[i : i + 2], 1, 0, axis=0))[..., None] for i in (0, 2))
    share_left = (parameters[:, 4:] * cells - np.arange(cells)).clip(0, 1)
    state = share_left * left + (1 - share_left) * right
    steps = round(duration * FASTEST_WAVE * cells)
    ratio = duration / steps * cells
    for _ in range(steps):
        padded = np.pad(_primitive(state), [(0, 0), (0, 0), (2, 2)], mode="edge")
        jumps, gas = np.diff(padded), padded[..., 1:-1]
        behind, ahead = jumps[..., :-1], jumps[..., 1:]
        # Van Leer's limiter: the harmonic mean of two jumps of one sign, and zero at an extremum.
        product = behind * ahead
        slope = 2 * product.clip(min=0) / np.where(product > 0, behind + ahead, 1)
        compression = np.stack([gas[0] * slope[1], slope[2] / gas[0], HEAT_RATIO * gas[2] * slope[1]])
        halfway = gas - ratio / 2 * (gas[1] * slope + compression)
        state -= ratio * np.diff(_hll_flux((halfway + slope / 2)[..., :-1], (halfway - slope / 2)[..., 1:]))
    return _primitive(state).swapaxes(0, 1)


def first_arrivals(velocities: Array) -> Array:
    """Travel times in s by |∇T| = 1/v, in a square section with a shot amid its top, with Godunov's upwind scheme.

    The first axis is depth. Within `SHOT_METRES` of the shot, rays are straight.
    """
    cells = velocities.shape[-1]
    spacing = SECTION_METRES / cells
    centres = spacing * (np.arange(cells) + 0.5)
    distance = np.hypot(centres[:, None], centres - SECTION_METRES / 2)
    near = distance < SHOT_METRES

    def solve(velocity: Array) -> Array:
        crossing, padded = spacing / velocity, np.full((cells + 2, cells + 2), NOT_REACHED)

        def spread(times: Array) -> Array:
            padded[1:-1, 1:-1] = times
            a, b = np.minimum(padded[:-2, 1:-1], padded[2:, 1:-1]), np.minimum(padded[1:-1, :-2], padded[1:-1, 2:])
            # A neighbour that is a whole crossing later than the other has no say.
            lag = np.minimum(abs(a - b), crossing)
            return np.minimum(times, np.minimum(a, b) + (lag + np.sqrt(2 * crossing**2 - lag**2)) / 2)

        return _fixed_point(spread, np.where(near, distance * np.mean(1 / velocity[near]), NOT_REACHED))

    return np.array([solve(velocity) for velocity in velocities])


def poisson_boltzmann(charges: Array, screening: float = 50.0) -> Array:
    """Solve −Δu + κ² sinh u = ρ in the grounded unit cube by a sine series on cell centres. κ² is `screening`."""
    k = np.pi * np.arange(1, charges.shape[-1] + 1)
    squared = k[:, None, None] ** 2 + k[:, None] ** 2 + k**2

    def solve(charge: Array) -> Array:
        def relax(u: Array) -> Array:
            # The middle of the range of κ² cosh u gives the quickest contraction.
            shift = screening * (1 + np.cosh(abs(u).max())) / 2
            return fft.idstn(fft.dstn(charge + shift * u - screening * np.sinh(u)) / (squared + shift))

        return _fixed_point(relax, np.arcsinh(charge / screening) / 2)

    return np.array([solve(charge) for charge in charges])


def _gradient(basis: skfem.CellBasis) -> sp.csr_array:
    """The matrix from vertex values to the slope along x in every triangle, and then along y."""
    slopes = np.array([shape[0].grad[..., 0].ravel() for shape in basis.basis])
    rows, columns = np.tile(np.arange(slopes.shape[1]), 3), np.tile(basis.element_dofs, 2).ravel()
    return sp.csr_array((slopes.ravel(), (rows, columns)))


def meniscus(parameters: Array, mesh: skfem.MeshTri) -> Array:
    """The height of a liquid in a square tube around a rod: ∇·(∇u/√(1 + |∇u|²)) = Bu, by P1 elements.

    A row holds the Bond number B and the contact angles in degrees: on the left and right walls, on the other two,
    and on the rod.
    """
    basis = skfem.Basis(mesh, skfem.ElementTriP1(), intorder=1)
    stiffness, masses, gradient = laplace.assemble(basis), unit_load.assemble(basis), _gradient(basis)
    divergence = sp.csr_array(gradient.T * np.tile(basis.dx.sum(axis=1), 2))
    facets = mesh.boundary_facets()
    on_walls = np.isin(mesh.p[:, mesh.facets[:, facets]].mean(axis=1), (0, 1))
    lengths = np.array([
        unit_load.assemble(basis.boundary(facets[part])) if part.any() else basis.zeros()
        for part in (*on_walls, ~on_walls.any(axis=0))
    ])  # fmt: skip

    def solve(bond: float, *angles: float) -> Array:
        pull = np.cos(np.radians(angles)) @ lengths
        linearised = splu(sp.csc_array(stiffness + sp.diags(bond * masses)), "MMD_AT_PLUS_A")

        def relax(u: Array) -> Array:
            slope = (gradient @ u).reshape(2, -1)
            excess = slope * (1 - 1 / np.sqrt(1 + slope[0] ** 2 + slope[1] ** 2))
            return linearised.solve(pull + divergence @ excess.ravel())

        return _fixed_point(relax, basis.zeros())

    return np.array([solve(*row) for row in parameters])


def fisher(rates: Array, initial: Array, mesh: skfem.MeshTri, diffusivity: float, duration: float = 6.0) -> Array:
    """The final state of uₜ = DΔu + ru(1 − u) with sealed boundaries, for rows of r, by lumped P1 elements.

    Strang's splitting puts a Crank-Nicolson step of diffusion between two exact half steps of growth.
    """
    basis, steps = skfem.Basis(mesh, skfem.ElementTriP1()), 60
    masses, half_step = sp.diags(unit_load.assemble(basis)), duration / steps / 2
    exchange = half_step * diffusivity * laplace.assemble(basis)
    implicit, explicit = splu(sp.csc_array(masses + exchange), "MMD_AT_PLUS_A"), masses - exchange
    gain = np.exp(half_step * rates.T)

    def grown(u: Array) -> Array:
        return gain * u / (1 + (gain - 1) * u)

    u = initial[:, None]
    for _ in range(steps):
        u = grown(implicit.solve(explicit @ grown(u)))
    return u.T
