"""What a fit's report says and shows, on fits whose limit is known."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.assessment.diagnosis import Symptoms, diagnose
from lightning_dlrom.assessment.learning import ErrorBySolves
from lightning_dlrom.assessment.noise import looks_like_noise
from lightning_dlrom.assessment.spread import Coverage, Spread, left_out_quantiles
from lightning_dlrom.assessment.summary import Summary
from lightning_dlrom.callbacks.curve import TrainingCurve
from lightning_dlrom.figures import Case
from lightning_dlrom.figures.panels import figure_of_cases
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate.bounds import Calibration
from lightning_dlrom.teachers.base import Labels
from lightning_dlrom.teachers.regression import Regression
from lightning_dlrom.workflows.fit import fit, train
from lightning_dlrom.workflows.run import Run
from tests.helpers import bump_data, bumps, darcy_data, read_json, trained
from tests.test_unusual_spaces import EDGE, INTERVAL, MESH, NUMBER, RIM


def fitted_limit(model, data, folder="run", **trainer):
    fit(model, data, Run(folder, trainer, "disabled"))
    metrics = read_json(f"{folder}/metrics.json")
    assert metrics["limit"]["evidence"][:20] in Path(f"{folder}/report.html").read_text()
    return metrics["limit"]["cause"], metrics["errors"]["rom"]["normalized"]


@pytest.fixture
def kernel_only(monkeypatch, one_fold):
    """No network is held to add to the kernel, so a fit with no limit ends at once."""
    monkeypatch.setattr("lightning_dlrom.models.search.NETWORKS_FLOOR", 10.0)


def test_too_small_an_n_is_blamed_and_a_larger_one_helps(one_fold):
    cause, error = fitted_limit(DLROM(2), darcy_data(None, 200), max_steps=20)
    assert cause == "latent_dim"
    assert fitted_limit(DLROM(8), darcy_data(None, 200), "larger", max_steps=20)[1] < error / 3


def test_too_few_solves_are_blamed_and_more_help(kernel_only):
    cause, error = fitted_limit(DLROM(), darcy_data(None, 50))
    needed = read_json("run/metrics.json")["error_by_solves"]["solves_for_half"]
    assert cause == "solves"
    assert f"about {needed} in place of 50" in Path("run/report.html").read_text()
    assert fitted_limit(DLROM(), darcy_data(None, needed), "more")[1] < 0.7 * error


def test_a_short_training_is_blamed_and_a_longer_one_helps(one_fold):
    def model():
        return DLROM(12, Compressed(kernel=False, local=None))

    cause, error = fitted_limit(model(), bump_data(), max_steps=10)
    assert cause == "training"
    assert fitted_limit(model(), bump_data(), "longer", max_steps=200)[1] < error / 2


@pytest.mark.parametrize("n", ["auto", 3])
def test_noise_on_each_value_is_blamed_at_any_n(n, kernel_only):
    mu, u = bumps(200)
    noisy = u + 0.05 * np.random.default_rng(0).normal(size=u.shape)
    assert fitted_limit(DLROM(n), ArrayDataModule(mu, noisy), max_steps=150)[0] == "noise"


def test_an_input_that_the_files_leave_out_is_not_taken_for_too_few_snapshots(kernel_only):
    mu, u = bumps(400)
    assert fitted_limit(DLROM(), ArrayDataModule(mu[:, :2], u))[0] == "noise"


def test_errors_at_a_front_are_not_taken_for_noise():
    x, places = np.arange(100), np.arange(20, 80, 3)[:, None]
    fronts = (x < places).astype(float)
    assert not looks_like_noise(Space.grid(100).field(), (x == places) * 0.3, fronts - fronts.mean(axis=0))


def test_a_teacher_that_is_off_is_blamed(kernel_only, monkeypatch):
    label = Regression.label
    monkeypatch.setattr(Regression, "label", lambda *args: Labels(1.3 * label(*args).solutions, 0.0))
    data = darcy_data(None, 20, teacher="regression", n_labels=200, cache_dir="cache")
    assert fitted_limit(DLROM(), data)[0] == "teacher"


def test_too_few_labels_are_blamed_and_more_help(kernel_only):
    cause, error = fitted_limit(DLROM(), darcy_data(None, 30, teacher="projection", n_labels=150), "few")
    assert cause == "labels"
    assert fitted_limit(DLROM(), darcy_data(None, 30, teacher="projection", n_labels=600), "many")[1] < error / 2


def test_what_is_not_learnt_is_told_from_what_does_not_generalise():
    curve = ErrorBySolves("", [50, 100, 200, 400], [0.8, 0.4, 0.2, 0.1])
    seen = Symptoms(0.1, 0.2, 0.09, (0.0, 0.0), None, False, True, False, False, False, True, 400, curve)
    assert diagnose(seen).cause == "training"
    assert diagnose(replace(seen, on_training=0.01)).cause == "solves"
    assert diagnose(replace(seen, is_n_given=True, autoencoder=(0.09, 0.085))).cause == "latent_dim"
    # The basis holds its few snapshots exactly, so a larger n could not help.
    assert diagnose(replace(seen, is_n_given=True, on_training=0.0, autoencoder=(0.09, 0.0))).cause == "solves"
    assert diagnose(replace(seen, on_labels=0.01)).cause == "teacher"
    assert diagnose(replace(seen, on_labels=0.01, of_teacher=0.003, has_network=False)).cause == "labels"
    assert diagnose(replace(seen, centered=2e-6)).cause == "precision"


def test_each_case_s_bound_is_calibrated_on_the_others_alone():
    scores, cases = np.random.default_rng(0).lognormal(size=40), np.random.default_rng(1).integers(12, size=40)
    expected = [Calibration.of(scores[cases != k, None], cases[cases != k]).quantiles(0.8)[0] for k in cases]
    assert left_out_quantiles(scores, cases, cases, 0.8) == pytest.approx(expected)


def test_a_test_set_from_another_solver_is_seen_to_break_the_bound(one_fold):
    mu, u = bumps(200)
    data = ArrayDataModule(mu[:160], u[:160], mu[160:], 1.2 * u[160:])
    rom = trained(DLROM(), data, 1).surrogate()
    coverage = Coverage.of(rom, data.load())
    assert (coverage.is_independent, coverage.level, coverage.covered) == (True, 0.95, 0)
    bounds = rom.predict(mu[160:]).bound
    assert coverage.bounds[np.isfinite(bounds)] == pytest.approx(bounds[np.isfinite(bounds)], rel=1e-3)


def test_errors_by_time_and_field():
    space = Space.product({"a": Space.grid(5), "b": Space.grid(5)}).over(np.arange(3.0))
    mu = np.random.default_rng(0).uniform(1, 2, size=(30, 1))
    snapshots = ArrayDataModule(mu, mu[:, :, None] * np.ones((3, 10)), spaces=[NUMBER, space]).load()
    factors = 1 + np.outer([0, 0.1, 0.2], np.repeat([1, 0], 5)).ravel()
    spread = Spread.of(snapshots, "test", lambda mu, u: u * factors)
    assert spread.by_time == pytest.approx(np.array([[0, 0], [0.1, 0], [0.2, 0]]))
    assert spread.of_worst_field == pytest.approx(np.sqrt(0.05 / 3))


def test_a_derived_number_that_changes_sign_has_no_relative_error():
    snapshots = bump_data().load()
    mu = bumps()[0][:, :1]
    numbers = {"drag": mu + 1, "lift": np.sign(mu - 0.5) + mu / 10}
    snapshots = replace(snapshots, derived={name: Side(x, NUMBER, {}) for name, x in numbers.items()})
    errors = Summary(snapshots, "test", 2, {}, dict.fromkeys(numbers, lambda mu, u: 1.01 * u)).derived_errors
    assert (errors["drag"]["relative"], errors["lift"]["normalized"]) == pytest.approx((0.01, 0.01))
    assert errors["lift"]["relative"] is None


def panels(inputs, outputs, true, predicted):
    figure = figure_of_cases(inputs, outputs, [Case("$\\sample", np.arange(float(inputs.size)), true, predicted)])
    return {axes.get_title(): axes for axes in figure.axes if axes.get_title()}


def test_true_and_predicted_share_a_scale_and_the_error_s_is_centred():
    true = np.linspace(0, 1, 64)
    found = panels(NUMBER, Space.grid(8, 8), true, 2 * true + 0.5)
    limits = {title: axes.images[0].get_clim() for title, axes in found.items() if axes.images}
    assert limits == {"true": (0, 2.5), "predicted": (0, 2.5), "predicted − true": (-1.5, 1.5)}
    assert found["input numbers"].texts[0].get_text() == "number = 0"


@pytest.mark.parametrize("is_grid", [True, False])
def test_a_volume_is_shown_by_its_three_middle_slices(is_grid):
    nodes = Space.grid(5, 5, 5).field().nodes ** (1 if is_grid else 2)
    space = Space.grid(5, 5, 5)
    space = replace(space, fields={"u": replace(space.field(), nodes=nodes)})
    u = nodes @ [1, 10, 100]
    corners = [image.get_array()[[0, 0, -1], [0, -1, 0]] for image in panels(NUMBER, space, u, u)["true"].images]
    assert np.array(corners) == pytest.approx(np.array([[50, 51, 60], [5, 6, 105], [0.5, 100.5, 10.5]]))


def test_inputs_on_a_boundary_or_in_time_are_curves():
    inputs, outputs = Space.product({"edge": EDGE, "rim": RIM, "force": INTERVAL}), MESH.over(np.arange(2.0))
    found = panels(inputs, outputs, np.ones(outputs.size), np.ones(outputs.size))
    labels = [found[f"input {name}"].get_xlabel() for name in inputs.fields]
    assert labels == ["x", "angle about its centre, °", "time"]
    assert found["input edge"].lines[0].get_ydata() == pytest.approx(np.arange(EDGE.size))
    assert "true at t = 1" in found


def test_a_resumed_fit_keeps_its_training_curve(one_fold):
    curves = TrainingCurve(), TrainingCurve()
    for steps, curve in zip((20, 40), curves, strict=True):
        run = Run("run", {"max_steps": steps, "val_check_interval": 10, "log_every_n_steps": 10}, "disabled")
        train(DLROM(4, Compressed(local=None)), bump_data(batch_size=48), run, Path("last.ckpt"), None, curve)
    assert [step for step, _, _ in curves[1].points] == [10, 20, 30, 40]
    assert curves[1].points[:2] == curves[0].points
    assert np.isfinite(curves[1].points).all()
