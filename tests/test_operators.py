"""The parts of the operator on patches: its domain, its shape functions and its filters."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.models.coding import Coding
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.domain import Domain, Values, domain_of
from lightning_dlrom.models.operator import Operator
from lightning_dlrom.models.patches import GridPatches, MeshPatches
from lightning_dlrom.models.waves import grid_waves, mesh_waves
from lightning_dlrom.nn.operators import Filter, InPieces, PointNetwork
from lightning_dlrom.spaces import Space
from tests.fields_on_domains import SETS, on, on_grid, random_fields, triangles


def domain(space, periods=None):
    field = space.field()
    periods = periods or (None,) * field.nodes.shape[1]
    return Domain([Values.of(field)], [], np.empty(0, np.int64), False, field.grid, periods)


# Domains


@pytest.mark.parametrize(
    ("grid", "periodic"),
    [((64,), [True]), ((64,), [False]), ((16, 20), [True, False]), ((10, 12, 14), [False, True, True])],
)
def test_periodic_axes_are_found(grid, periodic):
    mu = random_fields(60, *grid, periodic=periodic)
    found = domain_of(ArrayDataModule(mu, np.tanh(mu)).load())
    assert found.grid == grid
    assert found.periods == tuple(length if wraps else None for length, wraps in zip(grid, periodic, strict=True))


def test_a_ring_whose_first_point_is_stored_twice_has_the_shorter_period():
    mu = random_fields(60, 32)[:, np.arange(33) % 32]
    assert domain_of(ArrayDataModule(mu, np.tanh(mu)).load()).periods == (32,)


def test_walls_that_hold_the_solution_are_not_taken_for_a_ring():
    mu = random_fields(60, 40, periodic=False, width=4)
    assert domain_of(ArrayDataModule(mu, mu * np.sin(np.linspace(0, np.pi, 40))).load()).periods == (None,)


def test_flat_rows_are_found_to_be_a_plane():
    mu = random_fields(60, 12, 20, periodic=False, width=2).reshape(60, -1)
    assert domain_of(ArrayDataModule(mu, np.tanh(mu)).load()).grid == (12, 20)


@pytest.mark.parametrize("time_axis", [1, 2])
def test_a_trajectory_lies_on_the_grid_of_its_initial_state(time_axis):
    mu = random_fields(60, 32)
    u = np.stack([np.tanh(mu / (1 + time)) for time in range(6)], axis=time_axis)
    found = domain_of(ArrayDataModule(mu, u).load())
    assert (found.grid, found.periods, len(found.inputs)) == ((32,), (32,), 1)
    channels = np.vstack([values.dofs for values in found.outputs])
    assert np.array_equal(u.reshape(60, -1)[:, channels], u if time_axis == 1 else u.mT)


def test_a_mesh_is_no_grid_and_parameters_lie_nowhere():
    mesh, front = (domain_of(SETS[name](40).load()) for name in ("mesh", "front"))
    assert (mesh.grid, mesh.periods, len(mesh.inputs)) == (None, (None, None), 1)
    assert (front.grid, front.inputs, list(front.scalars)) == ((48,), [], [0, 1])


def test_a_few_numbers_have_no_domain():
    mu = np.random.default_rng(0).normal(size=(40, 3))
    assert domain_of(ArrayDataModule(mu, np.sin(mu @ np.ones((3, 5)))).load()) is None


# Shape functions


def coded(space, kind, patches):
    u = np.random.default_rng(0).normal(size=(30, *space.shape))
    outputs, where = on(space, space, u, u).load().outputs, domain(space)
    shapes = kind(where, patches).shapes(where.points)
    return Coding(outputs, [(where.outputs[0].dofs, shapes)], torch.float64), outputs


CODINGS = {
    "line": (Space.grid(203), GridPatches, 4),
    "plane": (Space.grid(33, 40), GridPatches, 16),
    "box": (Space.grid(16, 17, 18), GridPatches, 64),
    "mesh": (triangles(400), MeshPatches, 16),
    "vectors": (triangles(200).with_components(2), MeshPatches, 16),
}


@pytest.mark.parametrize("name", CODINGS)
def test_coding_is_an_orthogonal_projection_in_the_lumped_mass_norm(name):
    coding, outputs = coded(*CODINGS[name])
    masses, u = outputs.space.gram.diagonal(), np.random.default_rng(1).normal(size=(6, outputs.space.size))
    y = coding.from_solution(torch.from_numpy(u))
    projected = coding.to_solution(y).numpy()
    y, moves, missed = (y[1:] - y[0]).numpy(), projected[1:] - projected[0], (u - projected)[1:] - (u - projected)[0]
    # The unit is the solutions' spread, which is the root of the variances summed with the masses.
    variance = masses @ outputs.take(outputs.splits["train"]).var(axis=0)
    assert (moves * masses) @ moves.T / variance == pytest.approx(y @ y.T, abs=1e-7)
    assert (missed * masses) @ moves.T / variance == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("name", CODINGS)
def test_coding_reproduces_quadratics_that_no_snapshot_holds(name):
    coding, outputs = coded(*CODINGS[name])
    x = outputs.space.coordinates
    u = outputs.mean + 1 - x[:, 0] + 3 * x[:, 0] * x[:, -1] - 2 * x[:, -1] ** 2
    assert coding.to_solution(coding.from_solution(torch.from_numpy(u[None])))[0].numpy() == pytest.approx(u, abs=1e-6)


def test_coding_keeps_dirichlet_values_exactly():
    u = np.random.default_rng(0).normal(size=(30, 100))
    u[:, 0], u[:, -1] = 300.0, 0.0
    space = Space.grid(100)
    outputs, where = on(space, space, u, u).load().outputs, domain(space)
    coding = Coding(outputs, [(where.outputs[0].dofs, GridPatches(where, 4).shapes(where.points))], torch.float32)
    assert coding.to_solution(torch.randn(3, coding.size))[:, [0, -1]].tolist() == [[300.0, 0.0]] * 3


@given(st.integers(0, 100), st.integers(1, 3), st.integers(16, 200), st.integers(4, 64))
def test_every_point_is_in_one_patch(seed, dimension, count, wanted):
    points = np.random.default_rng(seed).uniform(size=(count, dimension)) ** 3
    where = Domain(
        [Values(np.arange(count)[None], points)], [], np.empty(0, np.int64), False, None, (None,) * dimension
    )
    shapes = MeshPatches(where, wanted).shapes(points)
    assert sorted(shapes.members[shapes.numbers.any(axis=2)]) == list(range(count))


# Filters


def filter_of(waves, groups, freedom=1.0):
    """One feature for each group, with factors of 1."""
    layer = Filter(**vars(waves), width=groups, freedom=freedom).double()
    layer.smooth.data[:] = torch.from_numpy(waves.identity)
    return layer


def on_points(grid, periods, held=False):
    """The waves of a grid whose patches are its points."""
    return grid_waves(GridPatches(domain(Space.grid(*grid), periods), int(np.prod(grid))), periods, held)


def filtered(layer, fields):
    """By group, sample and point, when every group is given the same fields."""
    state = torch.from_numpy(fields).reshape(1, -1).repeat(len(layer.smooth), 1)
    return layer(state).detach().numpy().reshape(-1, *fields.shape)


@pytest.mark.parametrize("grid", [(16,), (15,), (8, 9), (4, 5, 6)])
def test_a_filter_on_a_torus_is_a_fourier_multiplier(grid):
    rng, groups, axes = np.random.default_rng(0), (len(grid) + 1) ** 2, range(1, len(grid) + 1)
    layer, factors = filter_of(on_points(grid, grid), groups), rng.normal(size=[n // 2 + 1 for n in grid])
    layer.free.data.view(groups, -1)[0] = torch.from_numpy(factors.ravel() - 1)
    fields = rng.normal(size=(3, *grid))
    multiplier = factors[np.ix_(*(np.abs(np.fft.fftfreq(n, 1 / n)).round().astype(int) for n in grid))]
    expected = np.fft.ifftn(multiplier * np.fft.fftn(fields, axes=axes), axes=axes).real
    assert filtered(layer, fields)[0] == pytest.approx(expected, abs=1e-5)


def test_the_groups_on_a_torus_differentiate_along_each_axis():
    x, y = np.meshgrid(2 * np.pi * np.arange(12) / 12, 2 * np.pi * np.arange(10) / 10, indexing="ij")
    found = filtered(filter_of(on_points((12, 10), (12, 10)), 9), np.sin(2 * x + 3 * y + 1)[None]).reshape(3, 3, 12, 10)
    # With factors of 1 a slope is divided by its wavenumber. Analysing in slopes is the adjoint, so it changes sign.
    slope = np.cos(2 * x + 3 * y + 1)
    for axis in (1, 2):
        assert found[0, axis] == pytest.approx(slope, abs=1e-5)
        assert found[axis, 0] == pytest.approx(-slope, abs=1e-5)
    only_x = filtered(filter_of(on_points((12, 10), (12, 10)), 9), np.sin(2 * x)[None]).reshape(3, 3, 12, 10)
    assert only_x[0, 1] == pytest.approx(np.cos(2 * x), abs=1e-5)
    assert only_x[0, 2] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("held", [True, False])
def test_a_filter_between_walls_can_be_the_exact_derivative(held):
    x, k = (np.arange(16) + 0.5) / 16, np.pi * np.arange(16)
    layer = filter_of(on_points((16,), (None,), held), 4)
    layer.free.data.view(4, -1)[1] = torch.from_numpy((k if held else -k) - 1)
    if held:
        u, slope = np.sin(np.pi * x) ** 3, 3 * np.pi * np.sin(np.pi * x) ** 2 * np.cos(np.pi * x)
    else:
        u, slope = np.cos(np.pi * x) ** 4, -4 * np.pi * np.cos(np.pi * x) ** 3 * np.sin(np.pi * x)
    same, derivative, *_ = filtered(layer, u[None])
    assert same[0] == pytest.approx(u, abs=1e-5)
    assert derivative[0] == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize("held", [True, False])
def test_the_waves_of_a_mesh_are_the_laplacian_s_eigenfunctions(held):
    points = Space.grid(40, 40).field().nodes * [1.5, 1]
    where = Domain([Values(np.arange(1600)[None], points)], [], np.empty(0, np.int64), False, None, (None, None))
    patches = MeshPatches(where, 128)
    (x, y), masses = patches.centres.T, patches.shapes(points).numbers.any(axis=2).sum(axis=1) / 1600
    walls = np.min([x, 1.5 - x, y, 1 - y], axis=0) if held else np.full(len(x), np.inf)
    waves = mesh_waves(patches, masses, walls)
    (analyses,), (syntheses,) = waves.analyses, waves.syntheses
    assert analyses[0] @ syntheses[0].T == pytest.approx(np.eye(len(analyses[0])), abs=1e-9)

    def likeness(found, exact):
        return masses @ (found * exact) / np.sqrt((masses @ found**2) * (masses @ exact**2))

    a, b = np.pi * x / 1.5, np.pi * y
    # The first wave that varies, and its slope along x.
    exact, slope = (np.sin(a) * np.sin(b), np.cos(a) * np.sin(b)) if held else (np.cos(a), -np.sin(a))
    wave = 0 if held else 1
    sign = np.sign(likeness(syntheses[0][wave], exact))
    assert sign * likeness(syntheses[0][wave], exact) > 0.99
    assert sign * likeness(syntheses[1][wave], slope) > 0.97


# Networks


@pytest.mark.parametrize(("grid", "patches"), [((64,), 16), ((12, 16), 48)])
def test_the_operator_on_a_torus_commutes_with_shifts_by_whole_patches(grid, patches):
    model = DLROM(architecture=Compressed(family=Operator(patches=patches), amplitude=False))
    model.build(on_grid(200, *grid), "64-true")
    for name, parameter in model.networks.named_parameters():
        # Where the statistics are the same everywhere, positions start without effect.
        parameter.data += 0.1 * torch.randn_like(parameter) * ("of_position" not in name)
    mu, axes = torch.from_numpy(random_fields(2, *grid, seed=1)), tuple(range(1, len(grid) + 1))
    plain, moved = (model(x).reshape(mu.shape).detach() for x in (mu, mu.roll([4] * len(grid), axes)))
    assert plain.std() > 0.1
    torch.testing.assert_close(moved, plain.roll([4] * len(grid), axes), atol=1e-5, rtol=0)


def test_a_network_answers_alike_in_pieces_and_at_some_dofs():
    network, x = (
        PointNetwork(2, np.random.default_rng(0).normal(size=(3, 900)), np.arange(900.0), 8, 2),
        torch.randn(11, 2),
    )
    torch.nn.init.normal_(network.head.weight)
    alone, dofs = torch.cat([network(row[None]) for row in x]), torch.tensor([899, 3, 3, 40])
    torch.testing.assert_close(InPieces(network, 4)(x), alone, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(network(x), alone, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(network(x, dofs), alone[:, dofs], rtol=1e-4, atol=1e-3)


# Inputs that look like a list of parameters


@pytest.mark.parametrize("periodic", [True, False])
def test_a_white_initial_state_lies_on_the_grid_of_its_trajectory(periodic):
    mu = np.random.default_rng(0).normal(size=(80, 40))
    wide = np.pad(mu, [(0, 0), (2, 0)], "wrap" if periodic else "constant")
    u = np.stack([mu - time / 8 * wide[:, :40] for time in range(8)], axis=1)
    found = domain_of(ArrayDataModule(mu, u).load())
    assert (found.grid, found.periods, len(found.inputs)) == ((40,), (40 if periodic else None,), 1)


def test_parameters_that_are_as_many_as_an_axis_has_points_are_no_field():
    mu = np.random.default_rng(0).normal(size=(80, 20))
    found = domain_of(ArrayDataModule(mu, np.einsum("nk,kij->nij", mu, random_fields(20, 20, 20))).load())
    assert (found.grid, found.inputs, len(found.scalars)) == ((20, 20), [], 20)
