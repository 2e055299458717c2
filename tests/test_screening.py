"""Failed solves are named before training, and odd but true snapshots are not."""

import re

import numpy as np
import pytest

from lightning_dlrom import ArrayDataModule, ProblemDataModule
from lightning_dlrom.errors import InputError
from recipes.burgers import Burgers
from tests.helpers import InProcess

X = np.linspace(0, 1, 50)
BAD = [7, 70, 100]


def waves(mu):
    return 1 + np.sin(3 * mu[:, :1] * X + mu[:, 1:2])


def parameters(count=150, seed=0):
    return np.random.default_rng(seed).uniform(size=(count, 3))


def smooth_fields(count=150, seed=0):
    modes = np.arange(1, 9)[:, None]
    return np.random.default_rng(seed).normal(size=(count, 8)) @ (np.sin(np.pi * modes * X) / modes**2)


def named(*arrays, **options):
    try:
        ArrayDataModule(*arrays, **options).load()
    except InputError as error:
        assert "--data.skip_failed" in str(error)
        return sorted(int(n) for part in re.findall(r"sample ([\d, ]+)", str(error)) for n in re.findall(r"\d+", part))
    return []


DAMAGE = {
    "zeros": lambda u: 0 * u,
    "fill": lambda u: 0 * u - 999,
    "ones": lambda u: 0 * u + 1,
    "thousandfold": lambda u: 1e3 * u,
    "diverged": lambda u: 1e12 * np.random.default_rng(1).normal(size=u.shape),
    "overflowing": lambda u: 1e150 * u,
    "faint noise": lambda u: 1e-9 * np.random.default_rng(1).uniform(size=u.shape),
    "added noise": lambda u: u + u.std() * np.random.default_rng(1).normal(size=u.shape),
    "noise": lambda u: u.mean() + u.std() * np.random.default_rng(1).normal(size=u.shape),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("rows", [BAD, [70]])
@pytest.mark.parametrize("layout", ["one field", "one channel", "field inputs", "any order of nodes", "like channels"])
def test_failed_outputs_are_named(damage, rows, layout):
    mu = smooth_fields() if layout == "field inputs" else parameters()
    u = np.cumsum(np.exp(mu), axis=1) if layout == "field inputs" else waves(mu)
    u[rows] = DAMAGE[damage](u[rows])
    if layout == "any order of nodes":
        u = u[:, np.random.default_rng(0).permutation(len(X))]
    if layout == "like channels":
        u = np.stack([waves(mu), waves(mu), u, waves(mu), waves(mu)], axis=1)
    if layout == "one channel":
        u = np.stack([1e5 * waves(mu[:, ::-1]), u], axis=-1)
    assert named(mu, u) == rows


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("positive", [False, True])
def test_damaged_inputs_are_named(damage, positive):
    mu = np.exp(smooth_fields()) if positive else smooth_fields()
    u = np.cumsum(mu, axis=1)
    mu[BAD] = DAMAGE[damage](mu[BAD])
    assert named(mu, u) == BAD


def test_failures_are_named_among_amplitudes_that_span_decades_or_reach_zero():
    mu = parameters()
    for amplitude in (10 ** (3 * mu[:, 2:]), mu[:, 2:]):
        rows = sorted(np.argsort(mu[:, 2])[[80, 100, 130]])
        for factor in (0, 1e4):
            u = amplitude * waves(mu)
            u[rows] *= factor
            assert named(mu, u) == rows


def test_a_failed_region_and_a_failed_trajectory_are_named():
    mu = parameters()
    for factor in (0, 1e6):
        assert named(mu, waves(mu) * np.where(mu[:, :1] > 0.96, factor, 1)) == list(np.flatnonzero(mu[:, 0] > 0.96))
        rows = np.c_[np.repeat(mu[:15, :2], 8, axis=0), np.tile(np.linspace(0.1, 1, 8), 15)]
        u = waves(rows) * (1 + rows[:, 2:])
        lowest = 8 * mu[:15, 0].argmin()
        u[lowest : lowest + 8] *= factor
        assert named(rows, u) == list(range(lowest, lowest + 8))


def sound_sets(count, seed):
    mu, fields = parameters(count, seed), smooth_fields(count, seed)
    normal = np.random.default_rng(seed).normal(size=(count, 1))
    steps = np.c_[np.repeat(mu[: count // 6, :2], 6, axis=0), np.tile(np.linspace(0, 1, 6), count // 6)]
    loads = np.c_[mu[:, :2], np.r_[0, 1 + mu[1:, 2]]]
    walls = np.stack(np.meshgrid(np.arange(1.0, 8), np.arange(1.0, 8)), axis=-1).reshape(-1, 2)
    nominal = np.r_[0 * fields[:1], fields[1:]]
    modes, white = np.arange(1, 6), np.random.default_rng(seed).normal(size=(count, len(X)))
    return {
        "at rest at first": (steps, waves(steps) * (1 - np.exp(-30 * steps[:, 2:]))),
        "uniform at first": (steps + np.array([0, 0, 5]), 300 + steps[:, :1] + waves(steps) * steps[:, 2:]),
        "round-off at first": (steps, waves(steps) * steps[:, 2:] + 1e-17 * white[: len(steps)]),
        "zero load": (loads, loads[:, 2:] * waves(loads)),
        "equal walls": (walls, 300 + walls[:, :1] + (walls[:, 1:] - walls[:, :1]) * X),
        "equal scalars": (walls, walls**2 + 1),
        "threshold": (mu, (mu[:, 2:] - 0.3).clip(0) * waves(mu)),
        "lognormal": (np.c_[mu, np.exp(2.5 * normal)], np.exp(2.5 * normal) * waves(mu)),
        "lognormal field": (np.exp(2 * fields), np.cumsum(np.exp(-2 * fields), axis=1)),
        "nominal case": (nominal, np.cumsum(np.exp(nominal), axis=1)),
        "resonances": (mu, 1 / (modes**2 - 20 * mu[:, :1] - mu[:, 1:2]) @ np.sin(np.pi * modes[:, None] * X)),
        "narrow pulses": (mu, np.exp(-(((X - mu[:, :1]) / (0.005 + 0.1 * mu[:, 1:2])) ** 2))),
        "rising frequency": (mu, np.sin(150 * mu[:, :1] ** 4 * X + mu[:, 1:2])),
    }


@pytest.mark.parametrize("count", [60, 300])
@pytest.mark.parametrize("seed", range(4))
def test_odd_but_true_snapshots_pass(count, seed):
    assert {name: rows for name, pair in sound_sets(count, seed).items() if (rows := named(*pair))} == {}


def test_burgers_true_zeros_pass_and_failures_among_them_do_not():
    snapshots = ProblemDataModule(Burgers(100, 0.05), 60, workers=InProcess()).load()
    mu, u = snapshots.inputs.rows, snapshots.outputs.rows
    assert (u == 0).all(axis=1).sum() >= 10
    assert named(mu, u) == []
    largest = sorted(np.argsort(u.sum(axis=1))[[-2, -8]])
    for damage in ("zeros", "thousandfold", "noise"):
        damaged = u.copy()
        damaged[largest] = DAMAGE[damage](u[largest])
        assert named(mu, damaged) == largest


class Careless(Burgers):
    def solve(self, mu):
        return super().solve(mu) * (1e9 if mu.mean() > 0.4 else 1)


def test_generated_sets_are_screened_too():
    with pytest.raises(InputError, match="the outputs have blown up in sample"):
        ProblemDataModule(Careless(20, 0.25), 100, workers=InProcess()).load()


def test_the_user_may_keep_them_or_leave_them_out():
    mu = parameters(60)
    u = waves(mu)
    bad = ArrayDataModule(mu, u).load().inputs.splits["test"][:2]
    u[bad] = 0
    kept = ArrayDataModule(mu, u, keep_outliers=True).load()
    assert sum(map(len, kept.inputs.splits.values())) == 60
    skipped = ArrayDataModule(mu, u, skip_failed=True).load()
    assert sorted(np.concatenate([*skipped.outputs.splits.values(), bad])) == list(range(60))
    assert np.array_equal(skipped.failed_inputs, mu[bad])
    assert skipped.count("calibration") + skipped.count("test") == 19


def test_samples_of_test_files_are_counted_in_those_files():
    mu = parameters()
    u = waves(mu)
    u[123] = 0
    with pytest.raises(InputError, match="blank in sample 3 of the test files"):
        ArrayDataModule(mu[:120], u[:120], mu[120:], u[120:]).load()


@pytest.mark.parametrize("streamed", [False, True])
def test_samples_with_nan_are_skipped_too_and_all_keep_their_numbers(streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr("lightning_dlrom.data.arrays.IN_MEMORY_BYTES", 0)
    mu = parameters()
    u = waves(mu)
    u[3], mu[9, 1], u[50], u[135, 2], u[140] = np.nan, np.nan, 0, np.inf, 1e9 * u[140]
    arrays = mu[:130], u[:130], mu[130:], u[130:]
    assert named(*arrays) == [9]
    snapshots = ArrayDataModule(*arrays, groups=np.arange(130) // 2, skip_failed=True).load()

    left_out = snapshots.choices["snapshots left out"]
    assert left_out.value == snapshots.origin["n_failed"] == 5
    assert re.findall(r"sample ([\d, ]*\d)", left_out.reason) == ["3, 9", "5", "50", "10"]
    assert sorted(snapshots.failed_inputs[:, 0]) == sorted(mu[[3, 50, 135, 140], 0])
    numbers = {}
    for name, rows in snapshots.inputs.splits.items():
        inputs = snapshots.inputs.take(rows)
        assert snapshots.outputs.take(rows) == pytest.approx(waves(inputs))
        numbers[name] = np.flatnonzero(np.isin(mu[:, 0], inputs[:, 0]))
    assert sorted(np.concatenate(list(numbers.values()))) == sorted(set(range(150)) - {3, 9, 50, 135, 140})
    assert not set(numbers["train"] // 2) & set(np.r_[numbers["val"], numbers["calibration"]] // 2)


def test_a_set_with_nan_in_every_sample_is_refused_even_if_failures_are_skipped():
    u = waves(parameters())
    u[:] = np.nan
    with pytest.raises(InputError, match="Every sample has NaN"):
        ArrayDataModule(parameters(), u, skip_failed=True).load()


def test_round_off_in_states_that_are_uniform_by_nature_is_not_noise():
    mu, rng = parameters(), np.random.default_rng(0)
    levels = np.column_stack([1 + mu[:, 0], mu[:, 1] - 0.5])
    levels[7, 1] = 0
    u = np.repeat(levels[:, :, None], len(X), axis=2)
    u[7, 1] += 1e-16 * rng.normal(size=len(X))
    assert named(mu, u, output_fields="one") == []
