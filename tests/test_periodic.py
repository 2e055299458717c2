"""Gaussian fields and the order of nodes on periodic domains."""

import numpy as np
import pytest

from lightning_dlrom import numbering
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import Exponential, GaussianField, Matern, gaussian
from lightning_dlrom.problems import fd
from lightning_dlrom.problems.firedrake.spaces import Layout, space_of, to_function
from lightning_dlrom.spaces import Space


def covariance(kernel, space):
    """That of the samples, exactly: they are linear in the normal numbers."""
    import torch

    sampler = GaussianField(kernel).sampler(space)
    terms = sampler(torch.eye(sampler.dimension, dtype=torch.float64)).numpy()
    return terms.T @ terms


@pytest.mark.parametrize("by_neighbours", [False, True])
def test_a_kernel_with_a_period_makes_the_ends_neighbours(by_neighbours, monkeypatch):
    if by_neighbours:
        monkeypatch.setattr(gaussian, "DENSE_DOFS", 10)
        monkeypatch.setattr(gaussian, "MAX_RANK", 10)
    found = covariance(Exponential(length=0.1, period=2.0), Space.finite_volumes(200, length=2.0))
    assert found[0, -1] == pytest.approx(np.exp(-0.1), abs=1e-3)
    assert np.diagonal(found, 1) == pytest.approx(np.exp(-0.1), abs=1e-3)


def test_periods_must_fit_the_axes():
    with pytest.raises(InputError, match="points have 2 axes"):
        covariance(Matern(period=[1.0, 1.0, 1.0]), Space.grid(3, 3))
    with pytest.raises(InputError, match="must be positive"):
        Matern(period=0.0)


@pytest.mark.firedrake
@pytest.mark.parametrize(("family", "degree"), [("CG", 1), ("DG", 0)])
def test_a_field_repeats_with_its_mesh_and_along_that_axis_alone(family, degree):
    mesh = fd.PeriodicRectangleMesh(8, 4, 2.0, 1.0, direction="x")
    space = Space.from_state(space_of(fd.FunctionSpace(mesh, family, degree)).state())
    assert list(space.field().periods) == [2, np.inf]
    found = covariance(Matern(length=0.5), space)
    # Nodes are sorted by x, so this shifts the mesh by one cell.
    assert np.roll(found, space.size // 8, axis=(0, 1)) == pytest.approx(found, abs=1e-9)
    unjoined = covariance(Matern(length=0.5, period=np.inf), space)
    assert np.roll(unjoined, space.size // 8, axis=(0, 1)) != pytest.approx(unjoined, abs=0.1)
    is_in_line = np.isclose(space.coordinates[:, 0], space.coordinates[0, 0])
    assert found[0, is_in_line] == pytest.approx(unjoined[0, is_in_line])


@pytest.mark.firedrake
def test_the_nodes_of_a_torus_are_a_grid_and_samples_in_the_earlier_order_are_never_misread(monkeypatch):
    monkeypatch.setattr(numbering, "_opened_sizes", set())
    function = fd.Function(fd.FunctionSpace(fd.PeriodicUnitSquareMesh(4, 3), "CG", 1))
    function.dat.data[:] = np.arange(12)
    space = function.function_space()
    assert Space.from_state(space_of(space).state()).field().grid == (4, 3)
    to_function(np.zeros(12), space)

    earlier = Layout(space, settle_seam=False)
    stored, sample = Space.from_state(earlier.space.state()), earlier.read(function)
    assert list(sample) != list(Layout(space).read(function))
    assert list(to_function(sample, space, stored).dat.data_ro) == list(range(12))
    with pytest.raises(InputError, match="Pass the space"):
        to_function(sample, space)
