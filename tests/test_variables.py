"""Variables of different size become fields, and one smooth field stays one."""

import meshio
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square

MU = np.random.default_rng(0).uniform(size=(70, 3))
A, B, C = MU.T[:, :, None]
VERTICES, CELLS = unit_square(8)
LINE = np.linspace(0, 1, 200)


def variable(i, *counts, points=None, alike=False):
    """The i-th of a family of smooth fields near 1 in size. If `alike`, they all move together."""
    points = Space.grid(*counts).coordinates if points is None else points
    x, y = points[:, 0], points[:, -1]
    if alike:
        values = (1 + A) * np.sin(1 + x + y + 0.1 * i) + 0.1 * B
    else:
        values = np.sin((2 + i) * MU[:, i % 3, None] * x + (1 + i) * MU[:, (i + 1) % 3, None] * y + MU[:, i % 2, None])
    return values.reshape(len(MU), *(counts or (-1,)))


def channels(scales, *counts, axis=-1, **options):
    return np.stack([scale * variable(i, *counts, **options) for i, scale in enumerate(scales)], axis=axis)


def flat(*parts):
    return np.concatenate([part.reshape(len(MU), -1) for part in parts], axis=1)


def on_mesh(scales, **options):
    return channels(scales, points=VERTICES, **options)


def trajectory(values, factors):
    return np.stack([factor * values for factor in factors], axis=1)


def fields_of(u, **options):
    space = ArrayDataModule(MU, u, **options).load().outputs.space
    assert sorted(np.concatenate([field.dofs.ravel() for field in space.fields.values()])) == list(range(space.size))
    return list(space.fields.values())


def dofs_of(fields):
    return [sorted(field.dofs.ravel()) for field in fields]


def slices(u, axis):
    return [sorted(part.ravel()) for part in np.moveaxis(np.arange(u[0].size).reshape(u[:1].shape), axis, 0)]


@pytest.fixture
def mesh():
    meshio.write_points_cells("mesh.vtk", np.pad(VERTICES, [(0, 0), (0, 1)]), [("triangle", CELLS)])
    return "mesh.vtk"


SCALES = [
    [1, 1, 1, 1, 1e5],
    [1, 1, 1e-9, 1, 1, 1, 1, 1, 1],
    [1e-3, 1e9, 1, 300, 1e-6, 1],
    list(np.logspace(0, 5, 9)),
    list(np.logspace(4, -4, 9)),
    list(10 ** np.random.default_rng(1).uniform(-6, 6, 12)),
    list(10 ** np.random.default_rng(1).uniform(-6, 6, 20)),
]


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("grid", [(40,), (24, 22), (7, 6, 5)])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("alike", [False, True])
def test_channels_of_a_grid(scales, grid, axis, alike):
    u = channels(scales, *grid, axis=axis, alike=alike)
    fields = fields_of(u)
    assert dofs_of(fields) == slices(u, axis)
    assert {field.grid for field in fields} == {grid}


def test_channels_of_inputs_and_of_trajectories():
    inputs = ArrayDataModule(channels(SCALES[0], 40), MU).load().inputs
    assert len(inputs.space.fields) == 5
    for axis in (1, -1):
        u = trajectory(channels([1e5, 1, 1, 1, 1], 30, axis=axis), np.linspace(0, 1, 12))
        assert dofs_of(fields_of(u)) == slices(u, axis + (axis > 0))


@pytest.mark.parametrize("scales", [[1e5, 1], [1, 1, 1e3], *SCALES[:4]])
@pytest.mark.parametrize("axis", [1, -1])
def test_channels_on_a_mesh_keep_its_inner_product(mesh, scales, axis):
    u, gram = on_mesh(scales, axis=axis), Space.p1(VERTICES, CELLS).gram
    space = ArrayDataModule(MU, u, mesh=mesh).load().outputs.space
    assert dofs_of(space.fields.values()) == slices(u, axis)
    assert space.times is None
    assert abs(space.part("channel 1").gram - gram).max() < 1e-15
    assert dofs_of(fields_of(u, mass=gram)) == slices(u, axis)
    assert dofs_of(fields_of(flat(u), mesh=mesh)) == slices(u, axis)
    assert dofs_of(fields_of(flat(u), mass=gram)) == slices(u, axis)


def test_a_vector_and_a_trajectory_on_a_mesh_stay_whole(mesh):
    state = variable(0, points=VERTICES)
    for u in (
        on_mesh([1, 0.05]),
        on_mesh([1, 1, 0]),
        trajectory(state, np.exp(-2.0 * np.arange(8))),
        trajectory(state, np.linspace(0, 1, 6) ** 2),
        trajectory(on_mesh([1, 0.3]), np.linspace(0, 1, 30)),
    ):
        assert len(fields_of(u, mesh=mesh)) == 1
    fields = fields_of(trajectory(on_mesh([1e5, 1, 1]), [1, 0.9, 0.8, 0.7]), mesh=mesh)
    assert [field.dofs.shape for field in fields] == [(4, 1, 81)] * 3


def walled(i, side):
    x, y = Space.grid(side, side).coordinates.T
    return flat(variable(i, side, side)) * np.sin(np.pi * x) * np.sin(np.pi * y)


STACKS = {
    "pressure first": lambda: [1e5 + 1e4 * A * VERTICES[:, 0], flat(*(variable(i, 9, 9) for i in range(3)))],
    "unequal": lambda: [variable(0, 290), 1e5 * variable(1, 41)],
    "three sizes": lambda: [1e-4 * variable(0, 50), 1e3 * variable(1, 120), variable(2, 77)],
    "nine": lambda: [10.0 ** (3 * (i % 3)) * variable(i, 32) for i in range(9)],
    "by offset": lambda: [300 + variable(0, 64), variable(1, 64)],
    "moving together": lambda: [variable(0, 64, alike=True), 100 * variable(0, 64, alike=True)],
    "with walls": lambda: [walled(0, 12), 1e4 * walled(1, 12)],
    "in any order of nodes": lambda: [
        scale * variable(i, points=np.random.default_rng(i).uniform(size=(150, 2))) for i, scale in enumerate([1e3, 1])
    ],
    "scalars after a field": lambda: [variable(0, 100), 1e4 * (1 + C), 1e-5 * (1 + B * C)],
}


@pytest.mark.parametrize("name", STACKS)
def test_variables_that_lie_end_to_end(name):
    parts = STACKS[name]()
    assert [field.dofs.size for field in fields_of(flat(*parts))] == [part[0].size for part in parts]


@given(lengths=st.lists(st.integers(60, 200), min_size=2, max_size=4), decades=st.floats(2.5, 9))
def test_any_stack_of_large_and_small_variables_is_cut_where_they_meet(lengths, decades):
    u = flat(*(10 ** (decades * (i % 2)) * variable(i, length) for i, length in enumerate(lengths)))
    assert [field.dofs.size for field in fields_of(u)] == lengths


@pytest.mark.parametrize("scales", [[1, 1e3], [1e5, 1, 1, 1], *SCALES[:3]])
def test_interleaved_variables(scales):
    u = channels(scales, 10, 10)
    assert dofs_of(fields_of(flat(u))) == slices(u, -1)


def test_tables_of_outputs():
    scalars = np.c_[1e6 * (1 + A), 1e-3 * B * C, 300 + C, A * B]
    assert len(fields_of(scalars)) == 4
    for header, u, names in (
        ("lift,drag,moment", MU**2, ["lift", "drag", "moment"]),
        (",".join(f"{name}_{i}" for name in "pu" for i in range(20)), variable(0, 40), ["p", "u"]),
        (",".join(f"x={x:.2f}" for x in np.linspace(-1, 1, 10)), variable(0, 10), ["u"]),
    ):
        np.savetxt("u.csv", u, delimiter=",", header=header, comments="")
        assert list(ArrayDataModule(MU, "u.csv").load().outputs.space.fields) == names


def plane(function, *counts):
    return function(*Space.grid(*counts).coordinates.T).reshape(len(MU), *counts)


WHOLE = {
    "boundary layer": lambda x, y: (1 + A) * np.exp(-x / (0.01 + 0.01 * B)) + 0.01 * C * (1 + y),
    "layer at a wall": lambda x, y: (1 + A) * (1 - np.exp(-x / (0.002 + 0.01 * B))) * (1 + y),
    "layer alone": lambda x, y: (1 + A) * np.exp((y - 1) / (0.01 + 0.01 * B)),
    "walls": lambda x, y: (1 + A * x + B * y) * np.sin(np.pi * x) * np.sin(np.pi * y),
    "nodal lines": lambda x, y: (1 + A) * np.sin(2 * np.pi * x) * (1 + B * y),
    "tail": lambda x, y: (1 + A * y) * np.exp(-(20 + 10 * B) * x),
    "Gaussian": lambda x, y: (1 + A) * np.exp(-100 * (x - 0.3 - 0.1 * B) ** 2 - 30 * (y - 0.3) ** 2),
    "moving pulse": lambda x, y: np.exp(-300 * (x - 0.2 - 0.3 * A) ** 2) * (1 + B * y),
    "front": lambda x, y: (1 + A) * (1.001 + np.tanh((0.5 + 0.02 * B - x) / 0.03)),
    "shock": lambda x, y: (1 + A) * (x < 0.3 + 0.3 * B) + 0.001 * C,
    "fixed value at a wall": lambda x, y: 300 + 100 * A * x * (1 + B * y),
    "value given at a wall": lambda x, y: A * (1 - x) + B * x * (1 - x) + C * x * y,
}


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("grid", [(200,), (33,), (17, 17), (12, 40), (32, 32)])
def test_a_smooth_field_is_not_cut(name, grid):
    u = plane(lambda *axes: WHOLE[name](axes[0], axes[-1]), *grid)
    assert [field.grid for field in fields_of(u)] == [grid]
    # Once the grid is flattened, a layer that is thinner than a cell looks just like a variable.
    if name != "boundary layer" or grid[0] > 30:
        assert len(fields_of(flat(u))) == len(fields_of(flat(u).astype(np.float32))) == 1


@pytest.mark.parametrize("idle", ["zero", "constant", "noise", "noisy constant", "solver noise"])
@pytest.mark.parametrize("count", [2, 6])
def test_a_channel_of_round_off_is_held_constant(idle, count):
    noise = np.random.default_rng(0).normal(size=(len(MU), 40))
    constant = 1000.0 if "constant" in idle else 0.0
    u = channels([1e5, 1, 1, 1, 1, 1][-count:], 40)
    u[..., 1] = constant + noise * {"noise": 1e-17, "noisy constant": 1e-11, "solver noise": 1e-9}.get(idle, 0)
    rows = ArrayDataModule(MU, u).load().outputs.rows.reshape(u.shape)
    assert np.ptp(rows[..., 1], axis=0).max() == 0
    assert rows[..., 1] == pytest.approx(constant)
    assert np.array_equal(np.delete(rows, 1, axis=-1), np.delete(u, 1, axis=-1))


def test_tiny_true_channels_are_kept():
    white = np.random.default_rng(0).normal(size=(len(MU), 40))
    for tiny in (1e-15 * variable(1, 40), 1e-15 * np.exp(white), 1e5 + 1e-3 * variable(1, 40)):
        u = np.stack([1e9 * variable(0, 40), tiny], axis=-1)
        assert np.array_equal(ArrayDataModule(u, MU).load().inputs.rows, flat(u))


def test_the_user_may_state_the_fields():
    u = channels([1] * 6, 40)
    assert dofs_of(fields_of(u, output_fields="axis=-1")) == slices(u, -1)
    assert dofs_of(fields_of(flat(u), output_fields="interleaved=6")) == slices(u, -1)
    assert [field.dofs.size for field in fields_of(flat(u), output_fields="p=40,u=200")] == [40, 200]
    assert len(fields_of(channels([1, 1e5], 40), output_fields="one")) == 1
    for statement in ("p=40", "axis=2", "interleaved=7", "several"):
        with pytest.raises(InputError, match="output_fields"):
            fields_of(u, output_fields=statement)


def test_a_mass_matrix_of_the_whole_stack_is_kept():
    mass = sp.diags_array(np.linspace(1, 2, 331))
    space = ArrayDataModule(MU, flat(*STACKS["unequal"]()), mass=mass).load().outputs.space
    assert len(space.fields) == 2
    assert abs(space.gram - mass).max() == 0
