"""The trials that choose the reduced map: what they read, how long they take, and when there are none."""

import math
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback, Timer

from lightning_dlrom import DLROM, ArrayDataModule, Run
from lightning_dlrom.models import trials
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.dense import Dense
from lightning_dlrom.models.held_out import folds
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.operator import Operator
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.spaces import Space
from lightning_dlrom.training.limits import Limits
from lightning_dlrom.workflows.fit import fit
from tests.fields_on_domains import local_map, on, on_grid, random_fields
from tests.helpers import QUIET, read_json, trained

NEW = random_fields(20, 64, seed=1)


def ring(count=120, **options):
    """A local map, which a kernel cannot learn from so few snapshots."""
    return on_grid(count, 64, **options)


@pytest.fixture
def rounds(monkeypatch):
    """The name and the steps of each round of each trial, summed over its folds."""
    seen, run = [], trials.Trial.run

    def noted(trial, steps, *args, **kwargs):
        seen.append((trial.name, steps * len(trial.folds)))
        return run(trial, steps, *args, **kwargs)

    monkeypatch.setattr(trials.Trial, "run", noted)
    return seen


def test_a_fit_without_options_finds_that_the_map_is_local(brief):
    rom = fit(DLROM(), ring(), Run("run", wandb="disabled"))
    metrics = read_json("run/metrics.json")
    choices = {name: choice["value"] for name, choice in metrics["choices"].items()}
    assert choices["reduced_map"] == "operator"
    assert {"kernel", "dense"} < set(choices["trials"])
    assert (choices["latent_dim"], choices["steps"]) == (rom.latent_dim, metrics["steps"])
    assert metrics["errors"]["rom"]["centered"] < 0.3 * float(choices["trials"]["kernel"])


def test_a_plain_trainer_without_limits_stops_at_the_planned_steps(brief):
    Trainer(**QUIET).fit(model := DLROM(), ring())
    assert "trials" in model.choices
    assert model.steps_taken == model.plan.steps


def test_a_trainer_that_is_told_to_go_on_is_not_stopped_at_the_planned_steps(brief):
    def stop(trainer, model, *_):
        trainer.should_stop = trainer.global_step > model.plan.steps

    Trainer(max_epochs=-1, callbacks=[LambdaCallback(on_train_batch_end=stop)], **QUIET).fit(model := DLROM(), ring())
    assert model.steps_taken == model.plan.steps + 1


@pytest.mark.parametrize(("given", "epochs"), [({}, math.inf), ({"max_epochs": 1000}, 1000)])
def test_a_thousand_epochs_are_a_limit_only_if_the_user_gave_them(given, epochs, monkeypatch):
    def stop(architecture, snapshots, request):
        raise StopIteration(request.limits)

    monkeypatch.setattr(Compressed, "search", stop)
    trainer = Trainer(**given, **QUIET)
    for _ in range(2):  # By the second fit, Lightning has filled in its default.
        with pytest.raises(StopIteration) as stopped:
            trainer.fit(DLROM(), ring())
        assert stopped.value.value == Limits(epochs=epochs)


@pytest.mark.parametrize(("second", "winner", "count"), [([9, 3, 1.15, 0.4], "b", 4), ([9, 6, 4, 0.1], "a", 3)])
def test_two_close_networks_play_a_further_round(second, winner, count, monkeypatch):
    curves = {"a": [4, 1.5, 0.8, 0.7], "b": second}

    def run(trial, steps, *_):
        trial.scores.append(curves[trial.name][len(trial.scores)])
        trial.steps.append(steps + sum(trial.steps[-1:]))

    monkeypatch.setattr(trials.Trial, "run", run)
    candidates = dict.fromkeys(curves, lambda _: SimpleNamespace(plan=Plan()))
    best, _ = trials.race(candidates, [ring().load()], Loss(), Limits(), math.inf)
    assert (best.name, len(best.scores)) == (winner, count)


def test_no_network_is_trained_where_the_kernel_is_exact(rounds):
    mu = random_fields(120, 64)
    Trainer(**QUIET).fit(model := DLROM(), ArrayDataModule(mu, np.cumsum(mu, axis=1)))
    assert (rounds, model.steps_taken) == ([], 1)
    assert "kernel" in model.choices["answered_by"].value
    assert model.surrogate()(NEW, check=False) == pytest.approx(np.cumsum(NEW, axis=1), abs=0.02)


@pytest.mark.parametrize(("limit", "steps"), [({"max_steps": 300}, 300), ({"max_epochs": 5}, 5 * 240 // 4)])
def test_trials_are_short_beside_the_steps_that_the_trainer_allows(limit, steps, rounds):
    Trainer(**limit, **QUIET).fit(model := DLROM(), ring(300, batch_size=4, val_fraction=0.1, calibration_fraction=0))
    assert model.steps_taken == steps
    assert 0 < sum(count for _, count in rounds) < steps


def test_few_epochs_of_large_batches_leave_no_trials(rounds):
    Trainer(max_epochs=30, **QUIET).fit(model := DLROM(), ring(batch_size=64))
    assert (rounds, model.steps_taken) == ([], 30)


def test_a_fast_dev_run_has_no_trials(rounds):
    fit(model := DLROM(), ring(), Run("run", {"fast_dev_run": True}, "disabled"))
    assert (rounds, model.steps_taken) == ([], 1)


def test_trials_count_in_max_time():
    clock, data = [], ring()
    data.load()
    note = LambdaCallback(on_train_start=lambda *_: clock.append(time.monotonic()))
    model = DLROM()
    model.build(data, limits=Limits(seconds=2))
    spent, timer = model.trial_seconds, Timer({"seconds": 2})
    trained(model, data, -1, callbacks=[note, timer])
    assert spent > 0
    assert timer.time_elapsed() == pytest.approx(spent + timer.end_time() - clock[0], abs=0.05)


def test_trials_end_when_their_share_of_max_time_is_spent(rounds, monkeypatch):
    DLROM().build(ring(), limits=Limits(seconds=3))
    assert max(Counter(name for name, _ in rounds).values()) > 1
    # A machine so slow that each trial takes a minute gets no second round.
    rounds.clear()
    monkeypatch.setattr(time, "perf_counter", lambda: 60.0 * len(rounds))
    DLROM().build(ring(), limits=Limits(seconds=3))
    assert max(Counter(name for name, _ in rounds).values()) == 1


@pytest.mark.parametrize(
    ("architecture", "limits"),
    [
        (Compressed(family=Dense()), Limits()),
        (Compressed(family=Operator()), Limits()),
        (Compressed(local=None), Limits()),
        (Compressed(width=20), Limits()),
        (Compressed(), Limits(steps=10)),
    ],
)
@pytest.mark.parametrize("n", ["auto", 8])
def test_explicit_options_and_tight_limits_leave_no_trials(architecture, limits, n, rounds):
    (model := DLROM(n, architecture)).build(ring(), limits=limits)
    assert rounds == []
    assert "trials" not in model.choices


def test_a_resumed_fit_runs_no_trials_and_ends_as_it_would_have(rounds, brief):
    def save(trainer, *_):
        if trainer.global_step == 100:
            trainer.save_checkpoint("middle.ckpt")

    options = {"val_check_interval": 100, "check_val_every_n_epoch": None, **QUIET}
    Trainer(callbacks=[LambdaCallback(on_validation_end=save)], **options).fit(whole := DLROM(), ring())
    assert rounds
    rounds.clear()
    Trainer(**options).fit(resumed := DLROM(), ring(), ckpt_path="middle.ckpt")
    assert rounds == []
    assert (resumed.choices, resumed.steps_taken) == (whole.choices, whole.steps_taken)
    assert resumed.surrogate()(NEW, check=False) == pytest.approx(whole.surrogate()(NEW, check=False), abs=1e-4)


def test_poisoned_test_and_calibration_snapshots_change_nothing_of_the_fit():
    mu, found = np.exp(random_fields(120, 64) / 2), []
    u, spaces, options = local_map(mu), [Space.grid(64)] * 2, {"calibration_fraction": 0.1, "keep_outliers": True}
    splits = on(*spaces, mu, u, **options).load().inputs.splits
    held_out = np.concatenate([splits["test"], splits["calibration"]])
    assert len(splits["calibration"]) > 0
    for factor in (1, -40):
        torch.manual_seed(0)
        scales = np.where(np.isin(np.arange(120), held_out), factor, 1)[:, None]
        model = trained(DLROM(), on(*spaces, scales * mu, scales**2 * u, **options), 250)
        assert "trials" in model.choices
        choices = {name: choice.value for name, choice in model.choices.items()}
        found.append((choices, model.surrogate()(np.exp(NEW / 2), check=False).tolist()))
    assert found[0] == found[1]


@given(st.integers(0, 100), st.integers(12, 60), st.integers(1, 40), st.integers(1, 8))
def test_folds_are_apart_and_keep_groups_whole(seed, cases, wanted, most):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(cases), rng.integers(1, 4, cases)))
    mu = rng.normal(size=(len(labels), 2))
    snapshots = ArrayDataModule(mu, np.sin(mu), groups=labels, inputs_axis=0, outputs_axis=0).load()
    splits, found = snapshots.inputs.splits, folds(snapshots, wanted, most)
    rows = np.concatenate(found)
    assert 1 <= len(found) <= most
    assert len(set(rows)) == len(rows)
    assert set(rows) < {*splits["train"], *splits["val"]}
    assert all(np.array_equal(fold, np.flatnonzero(np.isin(labels, labels[fold]))) for fold in found)
    assert len(found) == most or len(set(labels[rows])) >= min(wanted, cases // 2)
    for fold in trials.fold_sets(snapshots):
        assert not {*labels[fold.inputs.splits["val"]]} & {*labels[fold.inputs.splits["train"]]}
        assert np.array_equal(fold.inputs.splits["test"], splits["test"])


def test_a_small_set_is_judged_on_more_than_its_validation_split():
    snapshots = ring(25).load()
    assert sum(fold.count("val") for fold in trials.fold_sets(snapshots)) >= 2 * snapshots.count("val")


@pytest.mark.parametrize(("count", "n"), [(3, "auto"), (4, 1), (6, "auto")])
def test_tiny_sets_get_through_the_trials(count, n, monkeypatch):
    monkeypatch.setattr(trials, "WARM_UP", 1)  # So that rounds of a few steps count.
    model = trained(DLROM(n), ring(count), 60)
    assert "trials" in model.choices
    assert np.isfinite(model.surrogate()(NEW, check=False)).all()


@pytest.mark.parametrize("is_linear_in_logarithms", [True, False])
def test_held_out_error_decides_on_the_logarithm_of_the_input(is_linear_in_logarithms):
    mu = np.exp(random_fields(120, 32, width=3))
    u = np.cumsum(np.log(mu) if is_linear_in_logarithms else mu, axis=1)
    (model := DLROM(4)).build(ArrayDataModule(mu, u), limits=Limits(steps=1))
    assert model.choices["input_logarithm"].value == is_linear_in_logarithms


@pytest.mark.parametrize("is_exponential", [True, False])
def test_held_out_error_decides_on_the_log_amplitude(is_exponential):
    mu, x = np.random.default_rng(0).uniform(-1, 1, (100, 6)), np.linspace(0, 1, 20)
    shape = 1 + 0.05 * mu[:, 1:] @ np.sin(np.outer(np.arange(1, 6), 3 * x))
    u = np.exp(mu.sum(axis=1, keepdims=True)) * shape if is_exponential else shape + 0.6 * mu[:, :1]
    (model := DLROM(4)).build(ArrayDataModule(mu, u, keep_outliers=True), limits=Limits(steps=1))
    assert model.choices["log_amplitude"].value == is_exponential
