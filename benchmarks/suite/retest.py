"""Four more equations that development did not meet, written after the unseen half had led to a change.

The constants were set by looking at the solvers alone, before any contender had run on them.
"""

from functools import cache

import numpy as np
import skfem
from scipy import fft
from scipy.linalg import solveh_banded
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.spatial import distance
from skfem.models import laplace, unit_load

from benchmarks.suite import grids
from benchmarks.suite.meshes import solved_on, square_mesh
from benchmarks.suite.problem import Problem
from lightning_dlrom.spaces import Array

# The sea starts at rest, under a Gaussian hump of this centre, width and height.
HUMP, HUMP_WIDTH, HUMP_HEIGHT = (0.3, 0.4), 0.08, 0.15
PLATE_CELLS, WELD_START, WELD_TIME = 32, 0.2, 0.01
SPACING, CLAMP, GAP = 1 / 36, (0.35, 0.6, 0.12), 0.015
# A spring this stiff holds a vertex on the floor to rounding.
FLOOR_STIFFNESS, MOST_STEPS = 1e12, 100


def _centres(cells: int) -> Array:
    return (np.arange(cells) + 0.5) / cells


def ginzburg_landau(initial: Array, b: float = 1.5, c: float = -1.5, length: float = 50.0, frames: int = 12) -> Array:
    """|A|² every half unit of time by Aₜ = A + (1 + ib)Aₓₓ − (1 + ic)|A|²A on a ring, from A's two parts.

    With 1 + bc < 0 every plane wave is unstable, and the field is chaotic.
    """
    points = initial.shape[-1]
    linear = 1 - (1 + 1j * b) * (2 * np.pi * fft.fftfreq(points, length / points)) ** 2

    def saturation(spectrum: Array) -> Array:
        a = fft.ifft(spectrum)
        return -(1 + 1j * c) * fft.fft((a.real**2 + a.imag**2) * a)

    spectrum, intensities = fft.fft(initial[:, 0] + 1j * initial[:, 1]), []
    for _ in range(frames):
        spectrum = grids.etdrk4(spectrum, linear, saturation, duration=0.5, steps=10)
        intensities.append(abs(fft.ifft(spectrum)) ** 2)
    return np.stack(intensities, axis=1)


def shallow_water(depths: Array, surface: Array, duration: float = 0.5) -> Array:
    """The final surface η and velocity ∇φ in a closed unit basin of depth H, by a cosine series and Runge-Kutta.

    Water that starts at rest has no vorticity, so that ηₜ = −∇·((H + η)∇φ) and φₜ = −η − |∇φ|²/2.
    """
    cells = depths.shape[-1]
    k = np.pi * np.arange(cells)
    phases = np.outer(_centres(cells), k)
    # It differentiates cosine series. Minus its transpose differentiates sine series, which vanish at the walls.
    slope = -k * np.sin(phases) @ np.linalg.inv(np.cos(phases))
    # Stable for wave speeds up to 1.5.
    steps = round(2.4 * cells * duration)
    dt = duration / steps

    def solve(depth: Array) -> Array:
        def rate(state: Array) -> Array:
            eta, phi = state
            u, v, column = slope @ phi, phi @ slope.T, depth + eta
            return np.array([slope.T @ (column * u) + (column * v) @ slope, -0.5 * (u * u + v * v) - eta])

        state = np.array([surface, np.zeros_like(surface)])
        for _ in range(steps):
            a = rate(state)
            b = rate(state + dt / 2 * a)
            c = rate(state + dt / 2 * b)
            state += dt / 6 * (a + 2 * (b + c) + rate(state + dt * c))
        return np.array([state[0], slope @ state[1], state[1] @ slope.T])

    return np.array([solve(depth) for depth in depths])


def weld(parameters: Array, cells: int = PLATE_CELLS) -> Array:
    """The final temperature of Stefan's problem Eₜ = ΔT + q in an insulated plate, by explicit finite volumes.

    The plate is 1 × ½ × ½, one side of the seam. It starts at T = 0 and melts at T = 1, where the enthalpy E takes
    up the latent heat. A row holds the energy that the beam gives to this side, the distance that it travels, the
    width of its Gaussian spot q, and the latent heat.
    """
    x, half = _centres(cells), cells // 2
    # The limit of stability is h²/6.
    steps = round(6.4 * WELD_TIME * cells**2)
    jumps = (np.diff(np.eye(n), axis=0) for n in (cells, half))
    along, across = (-WELD_TIME / steps * cells**2 * jump.T @ jump for jump in jumps)

    def solve(energy: float, travel: float, width: float, latent: float) -> Array:
        def spot(offsets: Array) -> Array:
            profile = np.exp(-(offsets**2) / (2 * width**2))
            return cells * profile / profile.sum(axis=-1, keepdims=True)

        def temperature(enthalpy: Array) -> Array:
            return np.maximum(np.minimum(enthalpy, 1), enthalpy - latent)

        section = energy / steps * np.outer(spot(x[:half]), spot(x[:half]))
        enthalpy = np.zeros((cells, half, half))
        for beam in spot(x - WELD_START - travel * _centres(steps)[:, None]):
            t = temperature(enthalpy)
            enthalpy += (along @ t.reshape(cells, -1)).reshape(t.shape) + across @ t + t @ across
            enthalpy += beam[:, None, None] * section
        return temperature(enthalpy)

    return np.array([solve(*row) for row in parameters])


def contact(loads: Array, mesh: skfem.MeshTri, gap: float = GAP) -> Array:
    """The sag of a clamped membrane over a floor: min(f + Δu, gap − u) = 0, by P1 elements and active sets."""
    basis, inner = skfem.Basis(mesh, skfem.ElementTriP1()), mesh.interior_nodes()
    stiffness, masses = laplace.assemble(basis), unit_load.assemble(basis)
    inner = inner[reverse_cuthill_mckee(stiffness[inner][:, inner])]
    stiffness = stiffness[inner][:, inner]
    rows, columns = stiffness.nonzero()
    bands = np.array([np.pad(stiffness.diagonal(i), (0, i)) for i in range((rows - columns).max() + 1)], order="F")

    def solve(force: Array) -> Array:
        touching = np.zeros(len(inner), dtype=bool)
        for _ in range(MOST_STEPS):
            held, springs = bands.copy(order="F"), FLOOR_STIFFNESS * touching
            held[0] += springs
            u = solveh_banded(held, force + springs * gap, overwrite_ab=True, lower=True, check_finite=False)
            # A vertex stays on the floor while the floor pushes it, and lands when it would pass through.
            previous, touching = touching, np.where(touching, force > stiffness @ u, u > gap)
            if np.array_equal(previous, touching):
                return u
        raise RuntimeError(f"No contact set within {MOST_STEPS} steps: the load is outside the solver's range.")

    sags = np.zeros_like(loads)
    sags[:, inner] = [solve(force) for force in (loads * masses)[:, inner]]
    return sags


def _tsunami(depths: Array) -> Array:
    x = _centres(depths.shape[-1])
    squared = (x[:, None] - HUMP[0]) ** 2 + (x - HUMP[1]) ** 2
    return shallow_water(depths, HUMP_HEIGHT * np.exp(-squared / (2 * HUMP_WIDTH**2)))


def _membrane() -> skfem.MeshTri:
    return square_mesh(SPACING, CLAMP)


@cache
def _load_factor() -> Array:
    """A root of the covariance exp(−r/0.2), whose fields have no derivative."""
    points = _membrane().p.T
    return np.linalg.cholesky(np.exp(-distance.cdist(points, points) / 0.2))


def _coarse_contact(loads: Array) -> Array:
    return solved_on(square_mesh(2 * SPACING, CLAMP), contact, loads, _membrane())


PROBLEMS = [
    grids.periodic_problem(
        "defect-chaos",
        "chaotic and dispersive, 1D, periodic, two smooth input fields, trajectory",
        lambda rng: 0.5 * np.array([grids.periodic_field(rng, (192,), scale=0.06, smoothness=3.5) for _ in range(2)]),
        ginzburg_landau,
    ),
    Problem(
        "tsunami",
        "hyperbolic, 2D, bounded, smooth input, three output fields",
        lambda rng: 1 + 0.6 * np.tanh(0.7 * grids.bounded_field(rng, (40, 40), scale=0.25, smoothness=2.5)),
        _tsunami,
        grids.halved_cells(_tsunami, 2),
        dimensions=2,
    ),
    Problem(
        "weld",
        "parabolic with a change of phase, 3D, bounded, four parameters",
        lambda rng: rng.uniform([0.03, 0.25, 0.06, 0.2], [0.07, 0.65, 0.11, 0.8]),
        weld,
        lambda rows: grids.doubled_cells(weld(rows, PLATE_CELLS // 2), 3),
        dimensions=3,
    ),
    Problem(
        "contact",
        "elliptic inequality, unstructured with a hole, rough input",
        lambda rng: np.exp(_load_factor() @ rng.normal(0, 0.7, _membrane().nvertices)),
        lambda loads: contact(loads, _membrane()),
        _coarse_contact,
        mesh=_membrane,
    ),
]
