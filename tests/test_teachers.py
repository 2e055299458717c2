"""Teachers against true solves that they have not seen, and what a fit does with their labels."""

import shutil

import numpy as np
import pytest

from lightning_dlrom import DLROM, ProblemDataModule
from lightning_dlrom.data import lessons
from lightning_dlrom.data.splits import split_by_index
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import GaussianField, Joint, Matern, Normal, Thresholded, Uniform, draw
from lightning_dlrom.fields.laws import normals
from lightning_dlrom.problems import fd
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Space
from lightning_dlrom.teachers.axes import directions, leading_axes
from lightning_dlrom.teachers.base import Draws, Evidence
from lightning_dlrom.teachers.regression import Regression, _Data, _Interpolant
from recipes.darcy import Darcy
from recipes.heat import Heat
from recipes.semilinear import Semilinear
from tests.helpers import InProcess, darcy_cli, darcy_data, read_json, trained
from tests.test_forms import Ring
from tests.test_solving import OpenLevel
from tests.test_tangents import Cooling


@pytest.fixture(autouse=True)
def taught(monkeypatch, brief, one_fold):
    monkeypatch.setattr(lessons, "OUTNUMBER", 4)


def label_errors(data, unaided=0.1):
    """The relative errors of the first labels, against the solver."""
    data.teach(lambda snapshots, with_networks: unaided)
    snapshots = data.load()
    rows = len(snapshots.solved.inputs.rows) + np.arange(6)
    with data.solver() as pool:
        true = pool(snapshots.inputs.take(rows))
    return pool.output_space.norm(snapshots.outputs.take(rows) - true) / pool.output_space.norm(true)


def test_the_axes_are_the_leading_modes_of_the_law():
    space, law = Space.finite_volumes(200), GaussianField(Matern(length=0.3))
    sampler = law.sampler(space)
    changes = directions(sampler, np.zeros(sampler.dimension), leading_axes(sampler, space))
    assert space.norm(changes[:20]) ** 2 == pytest.approx(law.spectrum(space).values[:20], rel=1e-6)
    assert not len(leading_axes(Thresholded(law, 1, 2).sampler(space), space))


def test_the_kernel_interpolates_values_and_slopes():
    points = normals(2, 0, range(12))
    values, slopes = np.sin(points @ [[1.0], [2.0]]), np.cos(points[:8] @ [[1.0], [2.0]])[:, None] * [[1.0], [2.0]]
    fit = _Interpolant(_Data(points, values, slopes), np.array([1.0, 2.0]), 1e-13)
    assert fit(points) == pytest.approx(values, abs=1e-7)
    for axis, step in enumerate(1e-4 * np.eye(2)):
        assert (fit(points[:8] + step) - fit(points[:8] - step)) / 2e-4 == pytest.approx(slopes[:, axis], abs=1e-5)


@pytest.mark.parametrize(
    ("problem", "teacher", "limit"),
    [(Darcy(12), "projection", 1e-3), (Darcy(12), "regression", 0.02), (Semilinear(cells=40), "projection", 1e-3)],
)
def test_labels_of_the_embedded_solvers(problem, teacher, limit):
    assert label_errors(darcy_data(problem, 16, teacher=teacher, n_labels=300)).mean() < limit


class Thick(OpenLevel):
    def law(self):
        return Uniform(0.02, 0.1)


@pytest.mark.firedrake
@pytest.mark.parametrize(
    "problem", [Thick(convection=True), Heat(6), Cooling(), Ring(True)], ids=lambda p: type(p).__name__
)
def test_labels_of_mixed_nonlinear_unsteady_and_moving_forms(problem):
    data = ProblemDataModule(problem, 8, workers=InProcess(), teacher="projection", n_labels=10)
    assert label_errors(data, unaided=0.002).mean() < 1e-3
    assert all(len(side.rows) == len(data.load().inputs.rows) for side in data.load().derived.values())


def test_a_fit_gains_from_labels_and_is_tested_on_true_solves_alone():
    for name in ("none", "auto"):
        darcy_cli("fit", f"--run_dir {name} --data.n_snapshots 30 --data.teacher {name} --data.n_labels 600 "
                  f"--data.cache_dir cache-{name} --model.latent_dim auto --trainer.max_steps 1")  # fmt: skip
    alone, taught = read_json("none/metrics.json"), read_json("auto/metrics.json")
    assert taught["errors"]["rom"]["relative"] < alone["errors"]["rom"]["relative"] / 10
    assert "projection" in taught["choices"]["teacher"]["value"]
    for key in ("n_solves", "n_train", "n_val", "n_test", "n_calibration"):
        assert taught[key] == alone[key]
    assert (taught["n_solves"], alone["n_labels"], alone["n_tangents"]) == (30, 0, 0)
    assert 550 < taught["n_labels"] <= 600
    assert taught["n_tangents"] % taught["n_train"] == 0 < taught["n_tangents"]
    assert taught["bounds"]["n_cases"] == taught["n_test"] + taught["n_calibration"]
    assert taught["seconds"].keys() == {"generate", "tangents", "teacher", "labels", "train"}


def test_labels_do_not_depend_on_the_solves_that_test_and_calibrate():
    def labels(spoil):
        data = darcy_data(None, 30, n_labels=200, cache_dir=f"cache-{spoil}")
        outputs = data.load().outputs
        outputs.rows[np.r_[outputs.splits["test"], outputs.splits["calibration"]]] *= spoil
        data.teach(lambda *_: 0.1)
        return data.load().outputs.take(np.arange(30, 130))

    assert np.array_equal(labels(1), labels(-50))


def test_a_teacher_that_would_not_beat_the_true_solves_is_not_taken():
    asked = []

    def unaided(snapshots, with_networks):
        asked.append(with_networks)
        return 1e-9 if with_networks else 1e-5

    data = darcy_data(Darcy(24, Matern(length=0.3, smoothness=0.5)), 6, n_labels=100)
    data.teach(unaided)
    assert data.load().without_labels is None
    assert "none would clearly help" in data.load().choices["teacher"].reason


def test_tangents_and_labels_are_kept_and_a_set_without_them_gets_them_without_a_solve(monkeypatch):
    options = {"n_labels": 200, "cache_dir": "cache", "symmetries": False}
    store = darcy_data(None, 20, **options, teacher="none").generate()
    assert not (store.folder / "tangents").exists()
    first = darcy_data(None, 20, **options)
    model = trained(DLROM(4), first, steps=2)
    assert first.n_solves == 0 < first.teaching["n_tangents"]

    # A model knows its set by the true solves, whatever has become of the labels.
    darcy_data(None, 20, **options, teacher="none").load_as(model.identity)
    monkeypatch.setattr(lessons, "trials", None)
    again = darcy_data(None, 20, **options)
    again.teach(None)
    assert np.array_equal(*(data.load().outputs.take(np.arange(100)) for data in (first, again)))

    monkeypatch.undo()
    shutil.rmtree(store.folder / "labels")
    next((store.folder / "tangents").glob("sample-*")).unlink()
    resumed = darcy_data(None, 20, **{**options, "cache_dir": store.folder.parent}, teacher="regression")
    resumed.teach(lambda *_: 0.1)
    assert (resumed.n_solves, resumed.teaching["n_tangents"]) == (0, first.teaching["n_tangents"])


@pytest.mark.firedrake
def test_a_form_that_cannot_be_differentiated_trains_on_values():
    class Kinked(Darcy):
        def residual(self, u, v, mu):
            # The root's derivative is infinite at zero.
            return super().residual(u, v, mu + fd.sqrt(fd.Constant(0) * mu))

    data = ProblemDataModule(Kinked(4), 12, workers=InProcess(), n_labels=100, symmetries=False)
    data.teach(lambda *_: 0.1)
    assert data.load().count("train") == data.load().solved.count("train")
    assert "could not be differentiated" in data.load().choices["teacher"].reason
    assert data.n_solves == 12


def test_labels_do_not_hide_where_solves_fail():
    data = darcy_data(None, 80, n_labels=1000, symmetries=False)
    snapshots = data.load()
    # As if the solver had failed on the largest inputs, which the teacher labels all the same.
    new = draw(snapshots.sampler(), 5, range(400))
    is_large = new.mean(axis=1) > 0.5
    train = snapshots.inputs.splits["train"]
    data._loaded = snapshots.with_splits(train=train[snapshots.inputs.take(train).mean(axis=1) <= 0.5])
    data._loaded.failed_inputs = new[:80][is_large[:80]]
    rom = trained(DLROM(4), data, steps=1).surrogate()
    assert data.load().without_labels is not None
    assert rom.predict(new[80:][is_large[80:]]).flagged.mean() > 0.6


def test_the_regression_takes_uniform_numbers_as_they_are():
    """This solution is linear in a uniform load, and so far from linear in its ξ."""
    law, space = Joint({"level": Normal(), "load": Uniform(1, 2)}), Space.parameters(["level", "load"])
    sampler, mixing = law.sampler(space), np.array([[1.0, 2.0, 0.5], [3.0, -1.0, 2.0]])
    xi, axes = normals(2, 0, range(12)), leading_axes(sampler, space)
    mu, splits = draw(sampler, 0, range(12)), split_by_index(np.arange(12), 0.1, 0.1, 0)
    snapshots = Snapshots(Side(mu, space, splits), Side(mu @ mixing, Space.vectors(3), splits))
    tangents = {row: directions(sampler, xi[row], axes) @ mixing for row in splits["train"].tolist()}
    teacher = Regression(Evidence(snapshots, xi, axes, tangents, tuple(np.flatnonzero(sampler.is_uniform()))))
    far = np.array([[0.0, -4.0]])
    assert teacher.label(Draws(None, far)).solutions[0] == pytest.approx(mixing[1], abs=1e-3)


@pytest.mark.firedrake
def test_labels_on_tangled_meshes_are_left_out():
    class Risky(Ring):
        def law(self):
            return Uniform(0.7, 2.3)

    data = ProblemDataModule(Risky(False), 12, workers=InProcess(), teacher="regression", n_labels=40, skip_failed=True)
    data.teach(lambda *_: 0.1)
    taught = data.load()
    assert 20 < taught.count("train") < taught.solved.count("train") + 36
    assert next(taught.inputs.blocks("train", size=100)).max() < 2


def test_an_unknown_teacher_is_refused():
    with pytest.raises(InputError, match="auto, projection, regression, none"):
        darcy_data(teacher="galerkin")
