"""The solvers of the flow, beam, wave and Helmholtz recipes, against published, exact or independent answers."""

import numpy as np
import pytest
from scipy.integrate import quad, solve_bvp

from benchmarks.suite import published
from lightning_dlrom.fields import draw
from lightning_dlrom.spaces.evaluation import evaluation
from recipes.beam import LENGTH, Beam
from recipes.channel import DIAMETER
from recipes.flow import MEAN_SPEED, Flow
from recipes.helmholtz import MEAN_SPEED as SPEED_OF_SOUND
from recipes.helmholtz import Helmholtz
from recipes.wave import Wave

pytestmark = pytest.mark.firedrake


def input_of(solver, **values):
    """A flat input from a constant, or a function of the nodes, for each name."""
    mu = np.empty(solver.input_space.size)
    for name, field in solver.input_space.fields.items():
        mu[field.dofs] = values[name](field.nodes) if callable(values[name]) else values[name]
    return mu


def at(points, u, field):
    """A field's values by time, component and point."""
    return np.apply_along_axis(evaluation(field, np.array(points, float))[0].dot, 2, u[field.dofs])


def test_the_cylinder_has_the_drag_and_lift_of_schafer_and_turek():
    solver = Flow(cells=24).solver("firedrake")
    mu = input_of(solver, viscosity=MEAN_SPEED * DIAMETER / 20, profile=1)
    forces = solver.derive(mu, solver(mu))
    assert forces["drag"] == pytest.approx(5.5795, rel=3e-3)
    assert forces["lift"] == pytest.approx(0.010619, rel=0.03)


def test_the_cavity_has_the_centre_line_of_ghia_ghia_and_shin():
    solver = Flow(cells=32, cavity=True).solver("firedrake")
    # Their lid moves evenly, so this profile undoes the parabola.
    mu = input_of(solver, viscosity=1 / 100, profile=lambda x: 1 / (4 * x[:, 0] * (1 - x[:, 0])).clip(1e-9))
    w, space = solver(mu), solver.output_space
    table = {0.1719: -0.10150, 0.2813: -0.15662, 0.4531: -0.21090, 0.6172: -0.13641, 0.8516: 0.23151}
    speeds = at([[0.5, y] for y in table], w, space.field("velocity"))[0, 0]
    assert speeds == pytest.approx(list(table.values()), abs=0.006)
    assert (space.gram @ w)[space.field("pressure").dofs].sum() == pytest.approx(0, abs=1e-12)


def elastica(stiffness, load):
    """The angle θ, the curvature and the displacement along a thin rod, with EI θ″ = −P cos θ."""

    def slopes(s, y):
        return np.array([y[1], -load / stiffness * np.cos(y[0]), np.cos(y[0]) - 1, -np.sin(y[0])])

    s = np.linspace(0, LENGTH, 50)
    return solve_bvp(slopes, lambda root, tip: [root[0], tip[1], *root[2:]], s, np.zeros((4, len(s)))).sol


@pytest.mark.parametrize(("dimension", "cells"), [(2, 3), (3, 2)])
def test_the_beam_follows_the_elastica(dimension, cells):
    solver, load = Beam(cells, dimension).solver("firedrake"), 0.003
    mu = input_of(solver, young=2, load=2 * load)
    u = solver(mu)
    # In plane strain a beam cannot narrow, which makes it stiffer.
    modulus = 1 / (1 - 0.3**2) if dimension == 2 else 1
    rod = elastica(modulus / 12, load)
    tip = at([[LENGTH, 0.5, 0.5][:dimension]], u, solver.output_space.field())[0, :2, 0]
    assert tip == pytest.approx(rod(LENGTH)[2:], rel=0.03)

    # Halfway along, the faces have the bending stress Eκ/2, and a small pull that adds to one and takes from the other.
    stress = solver.derive(mu, u)["von_mises"]
    faces = [[LENGTH / 2 + 0.01, y, 0.4][:dimension] for y in (0, 1)]
    share = np.sqrt(1 - 0.3 + 0.3**2) if dimension == 2 else 1
    found = at(faces, stress, solver.derived_spaces["von_mises"].field()).mean()
    assert found == pytest.approx(share * 2 * modulus * rod(LENGTH / 2)[1] / 2, rel=0.05)


def test_the_wave_matches_its_sine_series():
    solver, speed = Wave(cells=32).solver("firedrake"), 0.8
    w = solver(input_of(solver, speed=speed, force=lambda t: t[:, 0]))
    field, t = solver.output_space.field("displacement"), solver.output_space.times[:, None, None]
    k = np.pi * np.arange(1, 16)
    along, up = (
        np.array([2 * quad(lambda s, k=each, c=c: np.exp(-40 * (s - c) ** 2) * np.sin(k * s), 0, 1)[0] for each in k])
        for c in (0.4, 0.45)
    )
    # Each mode solves a″ + ω²a = t from rest.
    omega = speed * np.hypot.outer(k, k)
    amplitudes = np.outer(along, up) * (t - np.sin(omega * t) / omega) / omega**2
    exact = np.einsum("tij,ni,nj->tn", amplitudes, *(np.sin(np.outer(x, k)) for x in field.nodes.T), optimize=True)
    assert t[0] == 0
    assert np.linalg.norm(w[field.dofs[:, 0]] - exact) < 5e-3 * np.linalg.norm(exact)


def test_the_wave_keeps_its_energy_once_the_force_has_stopped():
    solver = Wave(cells=8).solver("firedrake")
    mu = input_of(solver, speed=lambda x: 1 + x[:, 0] * x[:, 1], force=lambda t: (0.25 - t[:, 0]).clip(0))
    energy = solver.derive(mu, solver(mu))["energy"]
    later = energy[solver.output_space.times >= 0.25]
    assert energy[0] == 0 < later[0]
    assert later == pytest.approx(later[0], rel=1e-10, abs=0)


def test_helmholtz_agrees_with_a_second_solver():
    problem = Helmholtz()
    solver = problem.solver("firedrake")
    inputs = draw(problem.law().sampler(solver.input_space), 0, range(3))
    theirs = published.helmholtz(SPEED_OF_SOUND + np.tanh(inputs.reshape(3, 101, 101))).reshape(3, -1)
    errors = solver.output_space.norm(np.array([solver(a) for a in inputs]) - theirs) / solver.output_space.norm(theirs)
    # That one interpolates the squared wavenumber between the nodes, and this one the input.
    assert errors.max() < 1e-3
