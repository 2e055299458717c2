"""Solving until a tolerance is met, and growing a fit."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom import DLROM, load
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.splits import split_by_index, with_enough_calibration
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.learning import error_by_subsets
from lightning_dlrom.workflows import fit as workflow
from lightning_dlrom.workflows import rounds
from lightning_dlrom.workflows.rounds import sizes
from lightning_dlrom.workflows.run import Run
from recipes.burgers import Burgers
from recipes.darcy import Darcy
from tests.helpers import bump_data, cli, darcy_cli, darcy_data, read_json, trained

pytestmark = pytest.mark.usefixtures("one_fold")


def fit(tolerance, budget, folder="run", **options):
    data = darcy_data(None, budget, **options)
    run = Run(folder, {"max_steps": 1}, "disabled", {"data": {"n_snapshots": budget}, "tolerance": tolerance})
    workflow.fit(DLROM(), data, run, tolerance=tolerance)
    return read_json(f"{folder}/metrics.json")


def n_snapshots(metrics):
    return sum(metrics[f"n_{split}"] for split in ("train", "val", "calibration", "test"))


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture
def trainings(monkeypatch):
    """The splits of each set that is trained on."""
    found, train = [], workflow.train

    def noted(model, data, *args, **options):
        found.append(data.load().inputs.splits)
        return train(model, data, *args, **options)

    monkeypatch.setattr(workflow, "train", noted)
    return found


def test_it_stops_at_the_tolerance_and_a_lower_one_goes_on():
    first = fit(0.03, 400, cache_dir="cache")
    assert (first["tolerance"]["met"], first["tolerance"]["stopped_by"]) == (True, "tolerance")
    assert first["n_solves"] == n_snapshots(first) == first["tolerance"]["rounds"][-1]["solves"] < 150
    assert first["tolerance"]["held_out_error"] <= 0.03
    assert first["errors"]["rom"]["relative"] < 0.045
    assert "was met" in Path("run/report.html").read_text()

    second = fit(0.003, 400, cache_dir="cache")
    assert second["n_solves"] == n_snapshots(second) - n_snapshots(first) > 0
    assert second["errors"]["rom"]["relative"] < 0.0045
    assert second["error_by_solves"]["solves"] == [each["solves"] for each in second["tolerance"]["rounds"]]


def test_a_tolerance_out_of_reach_spends_the_budget_and_trains_once(trainings):
    metrics = fit(1e-6, 45)
    assert (metrics["tolerance"]["met"], metrics["tolerance"]["stopped_by"]) == (False, "n_snapshots")
    assert [each["solves"] for each in metrics["tolerance"]["rounds"]] == [13, 20, 30, 45]
    assert len(trainings) == 1
    assert "was not met" in Path("run/report.html").read_text()


def test_the_solves_that_test_and_calibrate_in_the_end_have_steered_nothing(monkeypatch):
    plain = fit(0.005, 100, "plain")
    count, load_set = n_snapshots(plain), ProblemDataModule._load
    assert count >= 60  # So training rows have been moved to the calibration split.
    splits = darcy_data().split(np.arange(count))
    judges = np.r_[splits["test"], splits["calibration"]]

    def spoilt(data):
        snapshots = load_set(data)
        snapshots.outputs.rows[judges[judges < data.n_snapshots]] *= 1.5
        return snapshots

    monkeypatch.setattr(ProblemDataModule, "_load", spoilt)
    other = fit(0.005, 100, "spoilt")
    assert other["tolerance"] == plain["tolerance"]
    assert other["errors"]["rom"]["relative"] > 0.3


@given(budget=st.integers(3, 400))
def test_no_round_judges_a_solve_that_an_earlier_one_learnt_from(budget):
    learnt = set()
    for size in sizes(budget):
        splits = darcy_data().split(np.arange(size))
        assert not learnt & {*splits["test"], *splits["calibration"]}
        learnt |= {*splits["train"], *splits["val"]}


def test_a_slightly_larger_budget_lowers_the_bound_s_level_rather_than_leak(trainings):
    fit(1e-6, 57)
    metrics = fit(1e-6, 61)
    before, after = trainings
    assert not {*before["train"], *before["val"]} & {*after["test"], *after["calibration"]}
    assert metrics["bounds"]["level"] < 0.95


def test_a_killed_run_resumes_and_its_checkpoint_finds_its_set(monkeypatch):
    options = "--run_dir run --tolerance 0.03 --model.latent_dim auto --trainer.max_steps 1"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("lightning_dlrom.workflows.rounds.Rounds.judge", interrupt)
        darcy_cli("fit", options)
    before = read_json("run/rounds.json")["rounds"]
    darcy_cli("fit", options)
    metrics = read_json("run/metrics.json")
    assert [each["forecast"] for each in metrics["tolerance"]["rounds"][: len(before)]] == [
        each["forecast"] for each in before
    ]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["n_snapshots"] == 400 > n_snapshots(metrics)
    cli("test --ckpt_path run/checkpoints/last.ckpt --run_dir test --data.workers 1", Darcy, "darcy")
    assert read_json("test/metrics.json")["errors"]["rom"] == pytest.approx(metrics["errors"]["rom"], rel=1e-4)


def test_a_round_says_when_n_keeps_the_tolerance_out_of_reach(told):
    workflow.fit(DLROM(2), darcy_data(None, 20), Run("run", {"max_steps": 1}, "disabled"), tolerance=0.03)
    assert "raise --model.latent_dim" in told.text


def test_networks_are_tried_in_few_rounds_unless_they_win(monkeypatch):
    def trials(share):
        monkeypatch.setattr(rounds, "unaided_error", lambda snapshots, with_networks: share)
        planned = rounds.Rounds(darcy_data(None, 100), Run(f"run-{share}", wandb="disabled"), 1e-6, None)
        next(planned.worth_a_fit())
        return [(each["solves"], each["by"]) for each in planned.figures()["rounds"] if each["had_trials"]]

    assert trials(np.inf) == [(13, "kernel"), (44, "kernel")]
    assert trials(1e-2) == [(size, "network") for size in (13, 20, 30, 44, 67)]


def test_a_teacher_meets_a_tolerance_with_far_fewer_solves():
    metrics = fit(0.005, 200, teacher="projection", n_labels=300)
    assert metrics["tolerance"]["met"]
    assert metrics["tolerance"]["rounds"][-1]["by"] == "teacher"
    assert n_snapshots(metrics) < 30
    assert metrics["errors"]["rom"]["relative"] < 0.005


@pytest.mark.parametrize(
    ("data", "trainer", "tolerance", "message"),
    [
        (darcy_data, {}, 5.0, "fraction"),
        (bump_data, {}, 0.1, "stored"),
        (darcy_data, {"devices": 2}, 0.1, "one device"),
    ],
)
def test_a_tolerance_that_cannot_be_followed_is_refused(data, trainer, tolerance, message):
    with pytest.raises(InputError, match=message):
        workflow.fit(DLROM(), data(), Run("run", trainer, "disabled"), tolerance=tolerance)
    assert not Path("run").exists()


def test_subsets_foretell_the_solves_for_half_the_error(monkeypatch):
    monkeypatch.setattr("lightning_dlrom.models.kernel_fit.FOLDS", 8)

    def curve(count):
        return error_by_subsets(darcy_data(None, count).load(), {"reduced_map": None}, count)

    small = curve(130)
    assert small.solves == [16, 32, 65, 130]
    assert curve(small.solves_for_half(130)).errors[-1] == pytest.approx(small.errors[-1] / 2, rel=0.35)


def grow(count, more=""):
    cli(
        f"fit --run_dir run --data.n_snapshots {count} --data.workers 1 --data.cache_dir cache --preset paper "
        f"--trainer.max_steps 30 {more}",
        Burgers,
        "burgers",
    )
    return read_json("run/metrics.json")


def test_more_snapshots_keep_the_solves_the_weights_and_the_earlier_surrogate(monkeypatch, capsys):
    first, saved = grow(40), Path("run/surrogate.pt").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(workflow, "conclude", interrupt)
        grow(70)
    assert Path("run/surrogate.pt").read_bytes() == saved

    second = grow(70)
    assert (n_snapshots(second), second["choices"]["earlier_weights"]["value"]) == (70, True)
    assert second["n_solves"] < 10
    assert second["validation"]["normalized"] < first["validation"]["normalized"]
    assert next(Path("run/earlier").glob("40-*/surrogate.pt")).read_bytes() == saved
    assert load("run/surrogate.pt").calibration.n_cases == 19
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["n_snapshots"] == 70

    for count, more in ((60, ""), (90, "--model.lr 0.1")):
        with pytest.raises(SystemExit):
            grow(count, more)
        assert "larger --data.n_snapshots" in capsys.readouterr().err


def test_weights_are_dropped_if_their_solves_now_calibrate():
    grow(57)
    choice = grow(61)["choices"]["earlier_weights"]
    assert not choice["value"]
    assert "calibrate" in choice["reason"]


def test_a_model_whose_calibration_cases_were_taken_at_random_finds_its_set(monkeypatch):
    with monkeypatch.context() as patch:
        at_random = with_enough_calibration(split_by_index(np.arange(70), 0.1, 0.05, 0.05))
        patch.setattr(SnapshotDataModule, "split", lambda *_: at_random)
        model = trained(DLROM(4), darcy_data(None, 70), 1)
    assert darcy_data(None, 70).load().identity["train"] != model.identity["train"]
    found = darcy_data(None, 70).load_as(model.identity).inputs.splits
    assert np.array_equal(found["calibration"], at_random["calibration"])
