"""Rows of one case share a split, and independent rows are split as such."""

import itertools

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import qmc

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.data.splits import split_by_index
from lightning_dlrom.errors import InputError
from tests.helpers import darcy_data

X = np.linspace(0, 1, 23)
TIMES = np.linspace(0, 1, 20)


def drawn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(size=shape)


def solutions(inputs):
    values = inputs.reshape(len(inputs), -1)
    values = (values - values.min(axis=0)) / np.ptp(values, axis=0).clip(1e-300)
    return 2 + np.sin(3 * X + values @ (1 + drawn(values.shape[1], len(X))) / values.shape[1])


def swept(cases, steps):
    """Rows (μ, t), and the case of each. `steps` is an array of times, or gives one for each case."""
    runs = [np.asarray(steps(i) if callable(steps) else steps, float) for i in range(len(cases))]
    labels = np.repeat(np.arange(len(cases)), [len(run) for run in runs])
    return np.c_[np.asarray(cases, float).reshape(len(cases), -1)[labels], np.concatenate(runs)], labels


def product(*axes):
    return np.array(list(itertools.product(*axes)))


def fields(count, size=64):
    return np.sin(5 * drawn(count, 1) * np.linspace(0, 1, size) + 6 * drawn(count, 1, seed=1))


def with_time_channel(axis, steps=TIMES):
    rows, labels = swept(fields(15), steps)
    return np.stack([rows[:, :-1], rows[:, -1:] + 0 * rows[:, :-1]], axis=axis), labels


def copied(rows, *roundings):
    copies = [rows, *(rounding(rows) for rounding in roundings)]
    return np.concatenate(copies), np.tile(np.arange(len(rows)), len(copies))


def rounded_runs():
    rows, labels = swept(drawn(15, 3), TIMES)
    return np.r_[rows, rows.round(4)], np.tile(labels, 2)


def significant(rows, digits=3):
    return np.vectorize(lambda value: float(f"{value:.{digits}g}"))(rows)


GROUPED = {
    "time steps": lambda: swept(drawn(12, 2), TIMES),
    "five runs": lambda: swept(drawn(5, 3), TIMES),
    "two steps": lambda: swept(drawn(70, 3), [0.5, 1]),
    "one parameter": lambda: swept(drawn(15), TIMES),
    "one parameter, few steps": lambda: swept(drawn(60), [1, 2, 3, 4]),
    "rounded parameters": lambda: swept(drawn(80, 3).round(2), TIMES),
    "Sobol points": lambda: swept(qmc.Sobol(2, scramble=False).random(16), TIMES),
    "frequencies": lambda: swept(drawn(15), np.geomspace(10, 1e4, 25)),
    "uneven common steps": lambda: swept(drawn(15, 2), np.sort(drawn(30))),
    "adaptive steps": lambda: swept(drawn(15, 2), lambda i: drawn(10 + i).cumsum()),
    "adaptive steps, five runs": lambda: swept(drawn(5, 3), lambda i: drawn(30 + i).cumsum()),
    "adaptive steps, one parameter": lambda: swept(drawn(15), lambda i: drawn(10 + i).cumsum()),
    "adaptive steps, even parameter": lambda: swept(np.arange(1, 13), lambda i: np.r_[0, drawn(10 + i).cumsum()]),
    "own end times": lambda: swept(drawn(15, 2), lambda i: (1 + drawn(15)[i]) * TIMES[1:]),
    "time and frequency": lambda: swept(drawn(12, 2), product(TIMES[::4], [10, 20, 50])),
    "time and frequency, one parameter": lambda: swept(drawn(12), product(TIMES[::2], np.arange(1, 10))),
    "features of time": lambda: swept(drawn(12, 3), np.c_[TIMES, np.sin(TIMES)]),
    "a level for each case": lambda: swept(np.c_[drawn(30, 2), np.arange(30) % 3], TIMES),
    "many parameters": lambda: swept(drawn(20, 30), TIMES),
    "field and time column": lambda: swept(fields(15), TIMES),
    "rough field and time column": lambda: swept(drawn(15, 400), TIMES),
    "binary field and time column": lambda: swept(drawn(15, 400) > 0.5, TIMES),
    "time channel first": lambda: with_time_channel(1),
    "time channel last": lambda: with_time_channel(2),
    "adaptive time channel": lambda: with_time_channel(2, lambda i: drawn(10 + i).cumsum()),
    "even parameter, five steps": lambda: swept(np.linspace(0.5, 2, 12), np.linspace(0, 1, 5)),
    "even parameter, three times": lambda: swept(np.linspace(0.5, 2, 40), [0.1, 0.5, 2]),
    "few even cases, few steps": lambda: swept(np.linspace(0.5, 2, 6), np.linspace(0.2, 1, 5)),
    "grid of parameters, few steps": lambda: swept(product([2, 3, 4, 5], [0.7, 0.8, 0.9]), np.linspace(0, 1, 5)),
    "duplicates": lambda: copied(drawn(80, 4), np.copy, np.copy),
    "single precision": lambda: copied(drawn(80, 4) * [1e9, 1, 1e-6, 1], np.float32),
    "few digits": lambda: copied(drawn(150, 3), significant, lambda rows: rows.round(5)),
    "few digits, one parameter": lambda: copied(drawn(60, 1), lambda rows: rows.round(6)),
    "few digits of fields": lambda: copied(fields(80), lambda rows: rows.round(3)),
    "rounded copies of runs": rounded_runs,
}

INDEPENDENT = {
    "one parameter": lambda: drawn(300, 1),
    "parameters": lambda: drawn(300, 2),
    "over decades": lambda: 10 ** (8 * drawn(300, 2)),
    "with an offset": lambda: 1e7 + drawn(300, 2),
    "three digits": lambda: np.unique(drawn(400, 2).round(3), axis=0),
    "two digits": lambda: np.unique(drawn(1000, 3).round(2), axis=0),
    "clipped": lambda: np.c_[drawn(300).clip(0.2, 0.8), drawn(300, seed=1)],
    "one trajectory": lambda: swept([[0.3141, 2.7182]], np.linspace(0, 1, 201))[0],
    "a few levels": lambda: np.c_[drawn(300), np.array([100, 400, 1000])[np.arange(300) % 3]],
    "materials": lambda: np.c_[drawn(300, 3), drawn(10, 1)[np.arange(300) % 10]],
    "two inputs with levels": lambda: np.c_[drawn(300), np.arange(300) % 3, np.arange(300) % 4],
    "factorial": lambda: product(*[np.linspace(0.1, 1, 5)] * 3),
    "factorial of round numbers": lambda: product([1, 2, 5, 10], [0.1, 0.3, 1], [70, 110, 210], [0, 1]),
    "square design": lambda: product(np.linspace(1, 2, 11), np.linspace(-1, 1, 11)),
    "a switch beside integers": lambda: np.unique(np.floor(drawn(300, 3) * [20, 20, 2]), axis=0),
    "fields": lambda: fields(300),
    "binary fields": lambda: 1.0 * (drawn(100, 64) > 0.8),
}


def shuffled(rows, labels, seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(rows))
    rows = rows[:, rng.permutation(rows.shape[1])] if rows.shape[1:] < (40,) and rows.ndim == 2 else rows
    return rows[order], labels[order]


def assert_split_by(labels, snapshots):
    assert len(set(zip(labels, snapshots.groups, strict=True))) == len(set(labels)) == len(set(snapshots.groups))
    cases = [set(labels[rows]) for rows in snapshots.inputs.splits.values()]
    assert sum(map(len, cases)) == len(set(labels))


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_the_rows_of_a_case_share_a_split(name, seed):
    rows, labels = GROUPED[name]() if seed is None else shuffled(*GROUPED[name](), seed)
    assert_split_by(labels, ArrayDataModule(rows, solutions(rows)).load())


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_not_grouped(name):
    rows = INDEPENDENT[name]()
    assert ArrayDataModule(rows, solutions(rows)).load().groups is None


@pytest.mark.parametrize("hard", [0, 1])
@pytest.mark.parametrize("counts", [(12, 12), (5, 60)])
def test_a_product_is_split_along_the_axis_that_is_harder_to_predict(hard, counts):
    rows = product(*(np.linspace(0, 1, count) for count in counts))[:, :: 1 - 2 * hard]
    u = np.sin(4 * rows[:, [hard]] + X) + 0.3 * rows[:, [1 - hard]] * X
    assert_split_by(rows[:, hard], ArrayDataModule(rows, u).load())


def test_a_column_that_is_called_time_is_the_sweep():
    rows = product(np.linspace(0, 1, 4), np.linspace(0, 1, 5), [0.5, 1, 2])
    np.savetxt("mu.csv", rows, delimiter=",", header="T,speed,time [s]", comments="")
    snapshots = ArrayDataModule("mu.csv", solutions(rows)).load()
    assert_split_by(np.arange(60) // 3, snapshots)
    assert snapshots.choices["groups"].value == "60 rows in 20 cases"
    assert "differ only in time [s]" in snapshots.choices["groups"].reason


def test_the_user_may_state_the_groups():
    rows, _ = swept(drawn(12, 2), TIMES)
    labels = np.arange(len(rows)) % 7
    np.savez("labels.npz", run=labels)
    np.savetxt("labels.csv", np.c_[labels, rows], delimiter=",", header="run,a,b,t", comments="")
    for groups in (labels, [f"run {i}" for i in labels], "labels.npz:run", "labels.csv:run"):
        assert_split_by(labels, ArrayDataModule(rows, solutions(rows), groups=groups).load())
    assert ArrayDataModule(rows, solutions(rows), groups="none").load().groups is None
    with pytest.raises(InputError, match="there are 240 snapshots"):
        ArrayDataModule(rows, solutions(rows), groups=labels[1:]).load()


def test_too_few_cases_are_refused():
    rows, _ = swept(drawn(2, 3), TIMES)
    with pytest.raises(InputError, match=r"only 2 case.*--data\.groups none"):
        ArrayDataModule(rows, solutions(rows)).load()


@pytest.mark.parametrize("stated", [False, True])
def test_test_files_share_no_case_with_training(stated):
    rows, labels = swept(drawn(14, 2), TIMES)
    u, own, groups = solutions(rows), slice(200), labels[:200] if stated else None
    later = rows[160:] + np.array([0, 0, 0.01])
    snapshots = ArrayDataModule(rows[own], u[own], later, u[160:], groups=groups).load()
    assert snapshots.own_test
    assert np.array_equal(snapshots.inputs.take(snapshots.inputs.splits["test"]), later[40:])
    assert snapshots.choices["test samples left out"].value == 40
    with pytest.raises(InputError, match="Every test sample"):
        ArrayDataModule(rows[own], u[own], later[:40], u[160:200], groups=groups).load()


def test_an_input_that_is_repeated_very_often_trains():
    rows = drawn(200, 3)
    rows[:50] = 0.5
    for seed in range(8):
        assert set(range(50)) <= set(ArrayDataModule(rows, solutions(rows), seed=seed).load().inputs.splits["train"])


def test_streamed_inputs_are_grouped_alike(monkeypatch):
    rows, labels = with_time_channel(2)
    with h5py.File("a.h5", "w") as file:
        file.update({"mu": rows, "u": solutions(rows)})
    monkeypatch.setattr("lightning_dlrom.data.arrays.IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("lightning_dlrom.data.sampling.BLOCK_VALUES", 1000)
    assert_split_by(labels, ArrayDataModule("a.h5:mu", "a.h5:u").load())


@given(count=st.integers(60, 450), steps=st.sampled_from([1, 3]), own_test=st.booleans())
def test_sixty_cases_hold_out_enough_for_a_finite_bound(count, steps, own_test):
    rows, labels = swept(drawn(count, 2), np.arange(steps))
    test = (drawn(5, 3), solutions(drawn(5, 3))) if own_test else ()
    splits = ArrayDataModule(rows, solutions(rows), *test).load().inputs.splits
    cases = {name: len(set(labels[at])) for name, at in splits.items() if not (own_test and name == "test")}
    assert sum(cases.values()) == count
    assert cases["calibration"] + cases.get("test", 0) >= 19
    assert cases["train"] > count / 2


@given(count=st.integers(20, 400))
def test_generated_sets_give_calibration_only_what_the_bound_lacks(count):
    plain, splits = split_by_index(np.arange(count), 0.1, 0.05, 0.05), darcy_data().split(np.arange(count))
    assert sorted(np.concatenate(list(splits.values()))) == list(range(count))
    assert all(np.array_equal(plain[name], splits[name]) for name in ("test", "val"))
    before, after = (len(part["calibration"]) + len(part["test"]) for part in (plain, splits))
    assert after == (max(before, 19) if count >= 60 else before)
