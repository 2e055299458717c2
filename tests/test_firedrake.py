"""Users' own forms, each against an exact solution."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import meshio
import numpy as np
import pytest

from lightning_dlrom import ArrayDataModule, load
from lightning_dlrom.data.store import Store
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import GaussianField, LogNormal, Thresholded, Uniform
from lightning_dlrom.problems import FiredrakeProblem, TimeDependentProblem, fd
from lightning_dlrom.problems.firedrake.spaces import from_function, space_of, to_function
from lightning_dlrom.spaces.evaluation import evaluation
from recipes.darcy import Darcy
from recipes.elasticity import Elasticity
from recipes.heat import Heat
from recipes.plate import plate_with_hole
from recipes.semilinear import Semilinear
from tests.helpers import cli, command, read_json
from tests.test_solvers import rates

pytestmark = pytest.mark.firedrake


class Manufactured(FiredrakeProblem):
    """u = Π sin(πxᵢ) when μ = x₀."""

    def __init__(self, dimension, cells, degree=1, cubic=0):
        self.dimension, self.cells, self.degree, self.cubic = dimension, cells, degree, cubic

    def mesh(self):
        return [fd.UnitIntervalMesh, fd.UnitSquareMesh, fd.UnitCubeMesh][self.dimension - 1](
            *[self.cells] * self.dimension
        )

    def output_space(self, mesh):
        return fd.FunctionSpace(mesh, "CG", self.degree)

    def law(self):
        return GaussianField()

    def residual(self, u, v, mu):
        x = fd.SpatialCoordinate(u.function_space().mesh())
        exact = np.prod([fd.sin(np.pi * x[i]) for i in range(self.dimension)])
        source = -fd.div(fd.exp(x[0]) * fd.grad(exact)) + self.cubic * exact**3
        return (fd.exp(mu) * fd.inner(fd.grad(u), fd.grad(v)) + (self.cubic * u**3 - source) * v) * fd.dx(degree=5)

    def boundary_conditions(self, space):
        return [fd.DirichletBC(space, 0, "on_boundary")]


@pytest.mark.parametrize(("dimension", "degree", "cubic"), [(1, 1, 5), (2, 1, 0), (2, 2, 0), (3, 1, 0)])
def test_convergence_to_a_manufactured_solution(dimension, degree, cubic):
    points, errors = np.random.default_rng(0).uniform(size=(4000, dimension)), []
    for cells in (8, 16):
        solver = Manufactured(dimension, cells, degree, cubic).solver("firedrake")
        values = evaluation(solver.output_space.field(), points)[0] @ solver(
            solver.input_space.coordinates[:, 0].copy()
        )
        errors.append(np.sqrt(np.mean((values - np.sin(np.pi * points).prod(axis=1)) ** 2)))
    assert rates(errors) == pytest.approx(degree + 1, abs=0.15)


class Channel(FiredrakeProblem):
    """Stokes flow, with pressures near 1e5 Pa and speeds near 1 mm/s. It is Poiseuille's flow exactly."""

    def mesh(self):
        return fd.UnitSquareMesh(3, 3)

    def output_space(self, mesh):
        return fd.VectorFunctionSpace(mesh, "CG", 2, name="velocity") * fd.FunctionSpace(mesh, "CG", 1, name="pressure")

    def law(self):
        return {"speed": Uniform(1e-3, 2e-3), "viscosity": Uniform(1e7, 3e7)}

    def residual(self, w, test, viscosity):
        (u, p), (v, q) = fd.split(w), fd.split(test)
        return (viscosity * fd.inner(fd.grad(u), fd.grad(v)) - p * fd.div(v) - q * fd.div(u)) * fd.dx

    def boundary_conditions(self, space, speed):
        y = fd.SpatialCoordinate(space.mesh().unique())[1]
        return [fd.DirichletBC(space.sub(0), fd.as_vector([4 * speed * y * (1 - y), 0]), (1, 3, 4))]


def test_fields_of_a_mixed_space_are_solved_scaled_and_reported_one_by_one():
    solver = Channel().solver("firedrake")
    for speed, viscosity in [(1e-3, 2e7), (2e-3, 1.5e7)]:
        w, (velocity, pressure) = solver(np.array([speed, viscosity])), solver.output_space.fields.values()
        y, x = velocity.nodes[:, 1], pressure.nodes[:, 0]
        assert w[velocity.dofs[0]] == pytest.approx(np.array([4 * speed * y * (1 - y), 0 * y]), abs=1e-10)
        assert w[pressure.dofs[0, 0]] == pytest.approx(8 * speed * viscosity * (1 - x), abs=1e-2)
    cli("fit --run_dir run --data.n_snapshots 100 --data.workers 1 --trainer.max_steps 300", Channel)
    errors = read_json("run/metrics.json")["field_errors"]
    assert max(errors[name]["relative"] for name in ("velocity", "pressure")) < 0.005


def test_discontinuous_spaces_and_several_fields():
    class Ratio(FiredrakeProblem):
        def mesh(self):
            return fd.UnitSquareMesh(4, 4)

        def output_space(self, mesh):
            return fd.FunctionSpace(mesh, "DG", 1)

        def input_space(self, mesh, name):
            return fd.FunctionSpace(mesh, "DG", 0) if name == "phase" else fd.FunctionSpace(mesh, "CG", 1)

        def law(self):
            return {"phase": Thresholded(GaussianField(), 3, 12), "source": LogNormal(GaussianField())}

        def residual(self, u, v, phase, source):
            return (phase * u - source) * v * fd.dx

    solver = Ratio().solver("firedrake")
    phase, source = solver.input_space.fields.values()
    u = solver(np.concatenate([np.where(phase.nodes[:, 0] < 0.5, 3.0, 12.0), 1 + source.nodes[:, 1]]))
    points = np.array([[0.3, 0.41], [0.8, 0.17]])
    assert evaluation(solver.output_space.field(), points)[0] @ u == pytest.approx([1.41 / 3, 1.17 / 12])


def test_the_h1_norm_includes_the_gradient():
    problem = Darcy(4)
    problem.norm = "H1"
    space = problem.solver("firedrake").output_space
    assert space.norm(space.coordinates[:, :1].T)[0] ** 2 == pytest.approx(1 + 1 / 3)


def test_time_stepping_with_a_coefficient_that_changes_in_time():
    class Decay(TimeDependentProblem):
        end_time, steps, saved = 0.1, 100, 4

        def mesh(self):
            return fd.UnitIntervalMesh(64)

        def law(self):
            return Uniform(1, 2)

        def initial_condition(self, space):
            return fd.sin(np.pi * fd.SpatialCoordinate(space.mesh())[0])

        def residual(self, u, v, k, t):
            return k * (1 + 5 * t) * fd.inner(fd.grad(u), fd.grad(v)) * fd.dx

        def boundary_conditions(self, space):
            return [fd.DirichletBC(space, 0, "on_boundary")]

    solver = Decay().solver("firedrake")
    t, x = solver.output_space.times[:, None], solver.output_space.field().nodes[:, 0]
    for k in (1.0, 2.0):
        exact = np.exp(-k * np.pi**2 * (t + 2.5 * t**2)) * np.sin(np.pi * x)
        assert solver(np.array([k])).reshape(4, 65) == pytest.approx(exact, abs=4e-3)


def test_gmsh_files_keep_their_markers_and_agree_with_the_embedded_solver(tmp_path):
    vertices, cells = plate_with_hole(0.1)
    edges, counts = np.unique(np.sort(cells[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)), axis=0, return_counts=True)
    tags = [np.full((counts == 1).sum(), 7), np.ones(len(cells), int)]
    blocks = [("line", edges[counts == 1]), ("triangle", cells)]
    mesh = meshio.Mesh(
        np.pad(vertices, [(0, 0), (0, 1)]), blocks, cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags}
    )
    mesh.write(tmp_path / "plate.msh", "gmsh22", binary=False)

    class Marked(Darcy):
        def boundary_conditions(self, space):
            return [fd.DirichletBC(space, 0, 7)]

    ours, theirs = (
        Marked().solver("firedrake", tmp_path / "plate.msh"),
        Darcy().solver("embedded", tmp_path / "plate.msh"),
    )
    mu = np.sin(3 * ours.input_space.coordinates[:, 0])
    assert ours(mu) == pytest.approx(theirs(mu), abs=1e-10)


def test_the_plate_stretches_a_little_more_than_a_solid_bar():
    solver = Elasticity(0.05).solver("firedrake")
    u = solver(np.append(np.full(solver.input_space.size - 1, 200e9), 100e6)).reshape(-1, 2)
    x = solver.output_space.field().nodes[:, 0]
    assert np.abs(u[x == 0]).max() == 0
    assert 1.2 < u[x == 1, 0].mean() / (100e6 / 200e9) < 1.7


@pytest.mark.parametrize(
    ("problem", "presets", "options", "limit"),
    [
        (Elasticity, "elasticity", "--problem.spacing 0.1", 0.03),
        (Heat, "heat", "--problem.cells 6", 0.03),
        (Semilinear, "semilinear", "--preset 2d --problem.cells 12 --model.latent_dim 12", 0.1),
    ],
)
def test_the_firedrake_recipes_fit(problem, presets, options, limit):
    cli(
        f"fit --run_dir run --data.n_snapshots 200 --data.workers 1 --trainer.max_steps 300 {options}", problem, presets
    )
    metrics = read_json("run/metrics.json")
    assert metrics["backend"] == "firedrake"
    assert metrics["errors"]["rom"]["relative"] < limit


def test_the_trainer_stays_free_of_firedrake_and_predictions_become_functions(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys\nfrom lightning_dlrom.cli import main\nfrom recipes.darcy import Darcy\nmain(Darcy)\n"
        "assert not {'firedrake', 'mpi4py.MPI'} & set(sys.modules)"
    )
    done = command("script.py fit --run_dir run --problem.cells 8 --data.n_snapshots 200 --trainer.max_steps 300")
    assert "Solver: firedrake" in done.stderr
    assert "warn" not in (done.stdout + done.stderr).lower()

    space = fd.FunctionSpace(fd.UnitSquareMesh(16, 16), "CG", 1)
    x, _ = fd.SpatialCoordinate(space.mesh())
    mu, truth = fd.Function(space).interpolate(x - 0.5), fd.Function(space)
    fd.solve(Darcy().residual(truth, fd.TestFunction(space), mu) == 0, truth, Darcy().boundary_conditions(space))
    rom = load("run/surrogate.pt").on(space_of(space), space_of(space))
    assert fd.errornorm(truth, to_function(rom(from_function(mu)), space)) < 0.06 * fd.norm(truth)


def test_checkpoint_files_are_read_with_their_spaces():
    mesh = fd.UnitSquareMesh(3, 3)
    x, y = fd.SpatialCoordinate(mesh)
    with fd.CheckpointFile("set.h5", "w") as file:
        for i in range(12):
            file.save_function(fd.Function(fd.FunctionSpace(mesh, "CG", 1), name="k").interpolate(i + x), idx=i)
            file.save_function(fd.Function(fd.FunctionSpace(mesh, "CG", 2), name="u").interpolate(i * y**2), idx=i)
    outputs = ArrayDataModule("set.h5:k", "set.h5:u").load().outputs
    assert outputs.space.norm(outputs.take(np.arange(12))) == pytest.approx(np.arange(12) / 5**0.5)
    with pytest.raises(InputError, match="the keys are: k, u"):
        ArrayDataModule("set.h5:k", "set.h5:v").load()


def test_mpi_workers_give_the_same_set_as_a_serial_run():
    options = "generate --problem.cells 6 --data.n_snapshots 60"
    serial = command(f"-m recipes.darcy {options} --data.workers 1 --data.cache_dir serial").stdout.split()[-1]
    launch = [shutil.which("mpiexec"), "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,sm", "-n", "3"]
    program = (
        f"-m mpi4py.futures -m recipes.darcy {options} --data.workers "
        "lightning_dlrom.executors.MPIWorkers --data.cache_dir mpi"
    )
    done = subprocess.run(
        [*launch, sys.executable, *program.split()], capture_output=True, text=True, timeout=90, env=dict(os.environ)
    )
    assert done.returncode == 0, done.stderr
    assert "2 workers" in done.stderr

    stores = [Store(Path(folder)) for folder in (serial, done.stdout.split()[-1])]
    for key in ("inputs", "outputs"):
        assert np.array_equal(*(store.read(key, np.arange(60)) for store in stores))
