"""A cheaper version of a problem as the teacher, against true solves that it has not seen."""

import subprocess
from pathlib import Path

import meshio
import numpy as np
import pytest
from scipy.spatial import Delaunay

from benchmarks.common import configured
from lightning_dlrom import ProblemDataModule
from lightning_dlrom.data import lessons
from lightning_dlrom.data.coarse import with_options
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import GaussianField, Uniform
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.spaces import Space
from lightning_dlrom.teachers.carrying import carrier, carrier_of_inputs
from lightning_dlrom.teachers.ridge import Ridge, _kernel, as_side
from recipes.burgers import Burgers
from recipes.darcy import Darcy
from recipes.heat import Heat
from tests.helpers import InProcess, darcy_cli, darcy_data, read_json
from tests.test_teachers import label_errors


class Decay(PythonProblem):
    """u′ = −(rate + x) u from a random state, by Euler's method."""

    def __init__(self, points=17, steps=400, saved=8, fails_above=9.0, blows_up_below=0.0, modal=False, factor=None):
        self.points, self.steps, self.saved, self.modal, self.factor = points, steps, saved, modal, factor
        self.fails_above, self.blows_up_below = fails_above, blows_up_below

    def law(self):
        return {"start": GaussianField(mean=4.0), "rate": Uniform(1, 2)}

    def input_space(self, name):
        return Space.grid(self.points)

    def output_space(self):
        states = Space.grid(self.points).over(np.arange(1, self.saved + 1) / self.saved)
        return Space.vectors(states.size) if self.modal else states

    def solve(self, start, rate):
        if rate > self.fails_above:
            raise RuntimeError("too stiff")
        steps = np.arange(1, self.saved + 1)[:, None] * self.steps / self.saved
        u = start * (1 - (rate + np.linspace(0, 1, self.points)) / self.steps) ** steps
        u *= 1e9 if rate < self.blows_up_below else float(Path(self.factor).read_text()) if self.factor else 1.0
        return np.fft.fft(u).real.ravel() + np.fft.fft(u).imag.ravel() if self.modal else u


CHEAP = {"points": 9, "steps": 8, "saved": 4}


def decay_data(coarse, **options):
    options = {"n_labels": 60, "teacher": "coarse", "cache_dir": "cache", **options}
    return ProblemDataModule(Decay(), 24, workers=InProcess(), coarse=coarse, **options)


def taught(data, unaided=0.1):
    data.teach(lambda *_: unaided)
    return data.load()


def labels_of(snapshots):
    rows = np.arange(len(snapshots.solved.inputs.rows), len(snapshots.inputs.rows))
    return snapshots.inputs.take(rows), snapshots.outputs.take(rows)


def test_carrying_is_exact_for_lines_in_space_and_cubics_in_time():
    def sample(space):
        return np.outer(space.times**3 - space.times, 1 + 2 * space.field().nodes[:, 0]).reshape(1, -1)

    coarse = Space.finite_volumes(5).over(np.linspace(0.2, 1, 5))
    fine = Space.finite_volumes(10).over(np.linspace(0.1, 1, 10))
    assert carrier(coarse, fine)(sample(coarse)) == pytest.approx(sample(fine))


def test_a_carried_input_stays_positive():
    spaces, steep = (Space.finite_volumes(2), Space.finite_volumes(4)), np.array([[0.1, 9.0]])
    assert carrier(*spaces)(steep).min() < 0 < carrier_of_inputs(*spaces)(steep).min()


def test_the_left_out_error_is_that_of_refits():
    x = np.random.default_rng(0).standard_normal((12, 2))
    y = np.hstack([5 + np.sin(x), x**2])
    outputs = as_side(y, Space.vectors(4))
    ridge = Ridge([(x, Space.vectors(2))], y, outputs)
    matrix, centred = _kernel([ridge._views[0](x)], ridge._slope, ridge._lengths), y - y.mean(axis=0)
    noise = np.median((centred - matrix @ ridge._weights) / ridge._weights)
    errors = []
    for i, rest in enumerate(~np.eye(12, dtype=bool)):
        weights = np.linalg.solve(matrix[rest][:, rest] + noise * np.eye(11), centred[rest])
        errors.append(np.linalg.norm(matrix[i, rest] @ weights - centred[i]) / np.linalg.norm(y[i]))
    level = outputs.space.norm(y * outputs.frame.weights).mean()
    assert ridge.error == pytest.approx(np.mean(errors) * level, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "cells", "backend"),
    [(Darcy, 16, "embedded"), pytest.param(Heat, 8, "firedrake", marks=pytest.mark.firedrake)],
)
def test_the_correction_beats_the_coarse_mesh_and_takes_no_true_solve(kind, cells, backend):
    data = darcy_data(kind(cells), 16, backend=backend, coarse={"cells": cells // 2}, teacher="coarse", n_labels=16)
    mu, labels = labels_of(taught(data))
    assert (data.n_solves, data.teaching["n_tangents"]) == (16, 0)
    fine, coarse = kind(cells).solver(backend), kind(cells // 2).solver(backend)
    true, space = np.array([fine(row) for row in mu]), fine.output_space
    cheap = np.array([coarse(row) for row in carrier(fine.input_space, coarse.input_space)(mu)])
    alone = carrier(coarse.output_space, space)(cheap)
    assert space.norm(labels - true).mean() < space.norm(alone - true).mean() / 3


@pytest.mark.parametrize(
    ("coarse", "limit", "how"),
    [(CHEAP, 0.003, "corrected"), (Decay(**CHEAP), 0.003, "corrected"), ({**CHEAP, "modal": True}, 0.02, "regression")],
)
def test_a_python_problem_with_another_grid_and_other_times(coarse, limit, how):
    data = decay_data(coarse)
    assert label_errors(data).mean() < limit
    assert how in data.load().choices["teacher"].value


def disc(rings):
    """Writes a mesh of the unit disc. Returns its file and its points."""
    turns = [ring * np.exp(2j * np.pi * np.arange(6 * ring) / (6 * ring)) for ring in range(1, rings + 1)]
    z = np.concatenate([[0], *turns]) / rings
    points = np.column_stack([z.real, z.imag])
    meshio.write_points_cells(f"disc{rings}.vtu", np.c_[points, 0 * z.real], [("triangle", Delaunay(points).simplices)])
    return Path(f"disc{rings}.vtu"), points


def test_two_meshes_of_a_curved_domain():
    data = darcy_data(None, 24, mesh=disc(9)[0], coarse_mesh=disc(5)[0], teacher="coarse", n_labels=10)
    assert label_errors(data).mean() < 0.025  # The coarse mesh alone is off by 0.038.
    assert data.load().choices["teacher"].value.endswith("corrected")


def test_failed_and_blown_up_coarse_solves_are_no_labels():
    data = decay_data({**CHEAP, "fails_above": 1.92, "blows_up_below": 1.08})
    assert label_errors(data).max() < 0.01
    rates = labels_of(data.load())[0][:, -1]
    assert 40 < len(rates) < 60
    assert 1.08 < rates.min() < rates.max() < 1.92
    assert "too stiff" in data.load().choices["teacher"].reason

    hopeless = taught(decay_data({"fails_above": 0}))
    assert hopeless.without_labels is None
    assert "too stiff" in hopeless.choices["teacher"].reason


def test_labels_do_not_depend_on_the_solves_that_test_and_calibrate():
    def labels(spoil):
        data = decay_data(CHEAP, cache_dir=f"cache-{spoil}")
        outputs = data.load().outputs
        outputs.rows[np.r_[outputs.splits["test"], outputs.splits["calibration"]]] *= spoil
        return labels_of(taught(data))[1]

    assert np.array_equal(labels(1), labels(-50))


def test_labels_are_kept_until_the_coarse_problem_or_a_file_that_it_reads_changes():
    def is_made(**changes):
        asked = []
        decay_data({**CHEAP, "factor": "factor.txt", **changes}).teach(lambda *_: asked.append(1) or 0.1)
        return bool(asked)

    Path("factor.txt").write_text("1.0")
    assert [is_made(), is_made(), is_made(steps=16), is_made()] == [True, False, True, False]
    Path("factor.txt").write_text("1.25")
    assert [is_made(), is_made()] == [True, False]


class Outsourced(Decay):
    def solve(self, start, rate):
        return super().solve(start, rate) * float(subprocess.check_output("cat hidden.*", shell=True))


def test_a_coarse_solver_that_runs_a_program_is_checked_by_solving():
    def is_made():
        asked = []
        decay_data(Outsourced(**CHEAP), n_labels=4).teach(lambda *_: asked.append(1) or 0.1)
        return bool(asked)

    Path("hidden.txt").write_text("1.0")
    assert [is_made(), is_made()] == [True, False]
    Path("hidden.txt").write_text("1.25")
    assert is_made()


def test_it_competes_with_the_other_teachers_and_with_none(monkeypatch):
    assert "coarse" in taught(decay_data(CHEAP, teacher="auto", n_labels=200)).choices["teacher"].value
    assert taught(decay_data(CHEAP, teacher="auto"), unaided=1e-4).without_labels is None
    monkeypatch.setattr(lessons, "OUTNUMBER", 4)
    choice = taught(darcy_data(Darcy(12), 16, coarse={"cells": 2}, n_labels=2000)).choices["teacher"]
    assert "projection" in choice.value
    assert "the coarse version" in choice.reason


def test_a_fit_with_a_coarse_mesh_that_the_command_line_names(brief, one_fold):
    darcy_cli("fit", "--run_dir run --data.n_snapshots 12 --data.coarse.cells 6 --data.teacher coarse "
              "--data.n_labels 150 --data.workers tests.helpers.InProcess "
              "--model.latent_dim 12 --trainer.max_steps 1")  # fmt: skip
    metrics = read_json("run/metrics.json")
    assert metrics["errors"]["rom"]["relative"] < 0.03
    assert (metrics["n_labels"], metrics["n_train"], metrics["n_test"]) == (150, 8, 2)


def test_other_options_are_kept_or_else_the_problem_is_refused():
    assert with_options(Decay(saved=2), {"points": 5}).saved == 2
    assert with_options(Burgers(), {"cells": 250}).steps == Burgers().steps
    with pytest.raises(InputError, match="cannot be made again from its attributes"):
        with_options(Burgers(end_time=1.0), {"cells": 250})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coarse": None}, "Name the cheaper version"),
        ({"coarse": {"cels": 3}}, "names cels, but the options of Decay are: points"),
        ({"coarse": Burgers(20)}, "inputs cannot be carried"),
        ({"coarse": CHEAP, "snapshots": "some"}, "Leave one of them out"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        taught(decay_data(**options))


def test_the_cheaper_version_keeps_the_problems_other_options():
    data = configured("burgers --problem.end_time 1 --data.coarse.cells 250")[1]
    assert (data.coarse.cells, data.coarse.steps) == (250, 100)
