"""The plate whose hole varies, against another code on a mesh that is made for the shape."""

import numpy as np
import pytest
import pyvista as pv
import skfem
from scipy.spatial import Delaunay
from skfem.helpers import sym_grad
from skfem.models.elasticity import linear_elasticity, linear_stress

from lightning_dlrom import load
from lightning_dlrom.spaces import POINTS
from lightning_dlrom.spaces.moving import MovingSpace
from recipes.hole import POISSON, PULL, YOUNG, Hole
from tests.helpers import cli, read_json

pytestmark = pytest.mark.firedrake

RADIUS, CENTRE = 0.17, 0.56 + 0.45j
# Lamé's constants in plane stress.
LAME = YOUNG * POISSON / (1 - POISSON**2), YOUNG / (2 + 2 * POISSON)


def outline(angle):
    return 0.1 * np.cos(2 * angle + 1) + 0.05 * np.sin(3 * angle)


def remeshed_plate(count=41):
    """Quadratic elements of scikit-fem, on a grid from which the hole is cut."""
    angles = np.linspace(0, 2 * np.pi, 2 * count, endpoint=False)
    edge = CENTRE + RADIUS * np.exp(outline(angles) + 1j * angles)
    grid = np.add.outer(np.linspace(0, 1, count), 1j * np.linspace(0, 1, count)).ravel()
    clear = abs(grid - CENTRE) > RADIUS * np.exp(outline(np.angle(grid - CENTRE))) + 0.4 / count
    points = np.r_[edge, grid[clear]].view(float).reshape(-1, 2)
    triangles = Delaunay(points).simplices
    mesh = skfem.MeshTri(points.T.copy(), triangles[(triangles >= len(edge)).any(axis=1)].T.copy())
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()))
    pull = skfem.LinearForm(lambda v, w: PULL * v[0]).assemble(basis.boundary(lambda x: x[0] == 1))
    clamped = basis.get_dofs(lambda x: x[0] == 0)
    return basis, skfem.solve(*skfem.condense(linear_elasticity(*LAME).assemble(basis), pull, D=clamped))


def test_the_moved_mesh_converges_to_the_remeshed_plate():
    basis, exact = remeshed_plate()
    s = linear_stress(*LAME)(sym_grad(basis.interpolate(exact)))
    squared_von_mises = s[0, 0] ** 2 - s[0, 0] * s[1, 1] + s[1, 1] ** 2 + 3 * s[0, 1] ** 2
    stress_norm = np.sqrt((squared_von_mises * basis.dx).sum())
    errors = []
    for spacing in (0.04, 0.02):
        solver = Hole(spacing).solver("firedrake")
        edge = solver.input_space.field("outline").nodes - 0.5
        mu = np.r_[RADIUS, CENTRE.real, CENTRE.imag, outline(np.arctan2(edge[:, 1], edge[:, 0]))]
        u = solver(mu)
        derived, spaces = solver.derive(mu, u), solver.derived_spaces
        points = derived[POINTS].reshape(-1, 2)
        # Points on the hole's edge may lie just outside the other mesh.
        inner = abs(solver.output_space.field().nodes @ [1, 1j] - (0.5 + 0.5j)) > 0.21
        expected = (basis.probes(points[inner].T) @ exact).reshape(2, -1).T
        errors.append(np.linalg.norm(u.reshape(-1, 2)[inner] - expected) / np.linalg.norm(expected))
    assert errors[1] < 0.01
    assert errors[1] < errors[0] / 2.5
    own = MovingSpace(spaces["von_mises"], spaces[POINTS]).on(points)
    assert own.norm(derived["von_mises"][None]) == pytest.approx([stress_norm], rel=0.01)


def test_the_recipe_predicts_the_shape_and_the_stress():
    options = "--problem.spacing 0.08 --data.n_snapshots 80 --data.workers 1 --trainer.max_steps 50"
    cli(f"fit --run_dir run {options}", Hole, "hole")
    metrics = read_json("run/metrics.json")
    assert metrics["errors"]["rom"]["relative"] < 0.03
    assert metrics["derived_errors"]["von_mises"]["relative"] < 0.1
    rom = load("run/surrogate.pt")
    np.save("mu.npy", np.r_[0.18, 0.53, 0.48, np.zeros(rom.input_space.size - 3)])
    cli("predict --surrogate run/surrogate.pt --inputs mu.npy --out plate.vtu")
    plate, sides = pv.read("plate.vtu"), rom.input_space.size - 3
    assert 1 - plate.area == pytest.approx(sides / 2 * np.sin(2 * np.pi / sides) * 0.18**2, rel=0.02)
    assert plate.cell_data["von_mises"].max() > 2 * PULL
    assert plate.field_data["stretch"] > PULL / YOUNG
