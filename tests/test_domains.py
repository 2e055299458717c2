"""`rom.on` interpolates only within one domain, one unit of length and one set of times."""

from dataclasses import replace

import numpy as np
import pytest
import skfem
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import Delaunay

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Field, Space
from lightning_dlrom.spaces.evaluation import transfer
from lightning_dlrom.spaces.meshes import unit_square
from recipes.plate import plate_with_hole


def p1(mesh, scale=1.0):
    return Space.p1(scale * mesh.p.T, mesh.t.T)


def square(cells, scale=1.0, shift=0.0):
    vertices, triangles = unit_square(cells)
    return Space.p1(scale * vertices + shift, triangles)


def points(nodes):
    return replace(Space.vectors(len(nodes)), fields={"u": Field.scalar(nodes)})


def grid(count, first, last):
    return points(first + (last - first) * Space.grid(count, count).coordinates)


def ring(cells, rings, inner=0.5):
    """An annulus, whose cells are thin if it has many rings."""
    angle, radius = np.meshgrid(2 * np.pi * np.arange(cells) / cells, np.linspace(inner, 1, rings + 1), indexing="ij")
    numbers = np.arange(angle.size).reshape(angle.shape)
    a, b, c, d = (x.ravel() for rows in (numbers, np.roll(numbers, -1, axis=0)) for x in (rows[:, :-1], rows[:, 1:]))
    vertices = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1).reshape(-1, 2)
    return Space.p1(vertices, np.concatenate([np.c_[a, b, c], np.c_[b, c, d]]))


def sphere(count, radius=1.0):
    height, angle = np.linspace(-1, 1, count + 2)[1:-1], np.pi * (3 - 5**0.5) * np.arange(count)
    vertices = np.c_[np.sqrt(1 - height**2)[:, None] * np.c_[np.cos(angle), np.sin(angle)], height]
    return Space.p1(radius * vertices, Delaunay(vertices).convex_hull)


def without_cell(space, point):
    field = space.field()
    gone = np.linalg.norm(field.corners.mean(axis=1) - point, axis=1).argmin()
    return Space.p1(field.nodes, np.delete(field.cells, gone, axis=0))


def cloud(count, seed):
    return points(np.random.default_rng(seed).uniform(size=(count, 2)))


PLATE = Space.p1(*plate_with_hole(0.05))
SAME = {
    "discs": (p1(skfem.MeshTri.init_circle(1)), p1(skfem.MeshTri.init_circle(4))),
    "balls": (p1(skfem.MeshTet.init_ball(1)), p1(skfem.MeshTet.init_ball(2))),
    "spheres": (sphere(100), sphere(700)),
    "plates": (Space.p1(*plate_with_hole(0.1)), PLATE),
    "rings of thin cells": (ring(17, 30), ring(50, 7)),
    "cell middles and vertices": (grid(16, 1 / 32, 31 / 32), Space.grid(33, 33)),
    "cell middles and a mesh": (grid(16, 1 / 32, 31 / 32), square(40)),
    "every fourth point": (grid(16, 0, 15 / 16), grid(64, 0, 63 / 64)),
    "finite volumes and a grid": (Space.finite_volumes(7), Space.grid(40)),
    "clouds": (cloud(300, 0), cloud(2000, 1)),
    "a mesh and bare points": (PLATE, points(plate_with_hole(0.08)[0])),
    "single precision": (square(7, 0.3), Space.p1(np.float32(0.3 * unit_square(9)[0]) * 1.0, unit_square(9)[1])),
}
OTHER = {
    **{f"scaled by {scale}": (square(10), square(20, scale)) for scale in (0.001, 0.5, 0.98, 1.07, 1000)},
    "shifted": (square(10), square(10, shift=0.03)),
    "a hole": (square(10), PLATE),
    "a hole smaller than a cell": (square(4), without_cell(square(20), [0.37, 0.62])),
    "a larger hole": (ring(40, 6), ring(40, 6, inner=0.55)),
    "a larger disc": (p1(skfem.MeshTri.init_circle(3)), p1(skfem.MeshTri.init_circle(4), 1.05)),
    "a larger sphere": (sphere(300), sphere(300, 1.5)),
    "a longer line": (Space.finite_volumes(10), Space.finite_volumes(10, 1.02)),
    "a smaller grid": (Space.grid(16, 16), grid(32, 0, 0.9)),
    "a grid over a hole": (PLATE, Space.grid(20, 20)),
    "a cloud with a hole": (square(10), points(plate_with_hole(0.03)[0])),
    "a smaller cloud": (square(10), points(0.5 * cloud(100, 0).coordinates)),
    "another dimension": (square(4), Space.grid(25)),
    "no positions": (Space.grid(5), Space.vectors(5)),
}


@pytest.mark.parametrize("name", SAME)
def test_two_meshes_of_one_domain_are_interpolated(name):
    for source, target in (SAME[name], SAME[name][::-1]):
        values = transfer(source, target) @ source.coordinates[:, 0]
        assert np.sqrt(np.mean((values - target.coordinates[:, 0]) ** 2)) < 0.05


@pytest.mark.parametrize("name", OTHER)
def test_another_domain_is_refused_either_way(name):
    for source, target in (OTHER[name], OTHER[name][::-1]):
        with pytest.raises(InputError, match="same domain"):
            transfer(source, target)


@given(st.integers(6, 60), st.integers(6, 60), st.integers(1, 9), st.floats(0.2, 0.7))
def test_any_two_meshes_of_an_annulus_are_one_domain(first, second, rings, inner):
    assert transfer(ring(first, rings, inner), ring(second, 3, inner)).sum(axis=1) == pytest.approx(1)


def test_a_hanging_node_is_no_boundary():
    vertices = np.array([[0, 0], [1, 0], [0, 1], [1, 1], [0.5, 0.5]])
    hanging = Space.p1(vertices, np.array([[0, 1, 2], [1, 3, 4], [2, 3, 4]]))
    assert transfer(hanging, square(9)) @ vertices[:, 0] == pytest.approx(square(9).coordinates[:, 0])


@pytest.mark.parametrize("times", [[2.0, 4.0], [1e-3, 2e-3], [1.0, 2.1]])
def test_other_times_are_refused(times):
    with pytest.raises(InputError, match="times"):
        transfer(square(3).over(np.array([1.0, 2.0])), square(4).over(np.array(times)))


def test_fields_are_matched_by_name():
    source, target = Space.parameters(["a", "b"]), Space.parameters(["b", "a"])
    assert (transfer(source, target) @ [1, 2]).tolist() == [2, 1]
