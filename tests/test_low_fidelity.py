"""A second, low-fidelity set of files as the teacher, against true solutions that it has not seen."""

import numpy as np
import pytest

from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import POINTS
from lightning_dlrom.spaces.meshes import unit_square
from tests.helpers import cli, read_json, trained
from tests.test_coarse import disc, labels_of, taught


def true(mu, size=41):
    x = np.linspace(0, 1, size)
    return (1 + mu[:, :1]) * np.exp(-8 * (x - mu[:, 1:2]) ** 2) + mu[:, 2:3] * x


def cheap(mu, size=21):
    """It is off by about a tenth."""
    return 0.9 * true(mu, size) + 0.1 * mu[:, :1] * np.linspace(0, 1, size) ** 2


def draws(count, seed=0):
    return np.random.default_rng(seed).uniform(size=(count, 3))


LOW = draws(300)


def pair(mu=LOW[:30], low=LOW, **options):
    files = {"inputs": mu, "outputs": true(mu), "low_fidelity_inputs": low, "low_fidelity_outputs": cheap(low)}
    return ArrayDataModule(**{**files, "teacher": "coarse", **options})


def label_error(snapshots):
    mu, labels = labels_of(snapshots)
    return np.mean(np.linalg.norm(labels - true(mu), axis=1) / np.linalg.norm(true(mu), axis=1))


@pytest.mark.parametrize(
    ("mu", "count"),
    [(LOW[:30], 270), (LOW[:30].round(3), 270), (draws(30, 1), 300), (np.r_[LOW[:15], draws(15, 1)], 285)],
    ids=["among", "rounded", "apart", "partly"],
)
def test_labels_are_corrected_whether_or_not_the_true_inputs_are_among_the_cheap_ones(mu, count):
    snapshots = taught(pair(mu))
    assert label_error(snapshots) < 0.003
    assert len(labels_of(snapshots)[0]) == count


def test_outputs_in_other_units_and_with_no_common_domain():
    assert label_error(taught(pair(low_fidelity_outputs=1000 * cheap(LOW) + 273))) < 0.003
    snapshots = taught(pair(low_fidelity_outputs=cheap(LOW, 36).reshape(-1, 6, 6)))
    assert label_error(snapshots) < 0.01
    assert "regression" in snapshots.choices["teacher"].value


def test_nothing_at_a_test_or_calibration_input_reaches_the_labels():
    mu = np.r_[LOW[:40].astype(np.float32), draws(40, 1)]
    splits = pair(mu).load().inputs.splits
    held = np.r_[splits["test"], splits["calibration"]]
    assert len(splits["calibration"])
    outputs, low = true(mu), cheap(LOW)
    outputs[held] *= 1.5
    low[held[held < 40]] *= 1.5
    plain, spoilt = taught(pair(mu)), taught(pair(mu, outputs=outputs, low_fidelity_outputs=low))
    assert np.array_equal(labels_of(plain)[1], labels_of(spoilt)[1])
    assert np.abs(labels_of(plain)[0][:, None] - mu).max(axis=2).min() > 1e-3
    for name in ("test", "calibration"):
        assert np.array_equal(plain.inputs.splits[name], splits[name])


def test_input_fields_on_a_coarser_grid_are_matched_and_carried():
    def field(mu, size):
        return mu @ np.cos(np.outer([1, 2, 3], np.linspace(0, 3, size)))

    snapshots = taught(pair(inputs=field(LOW[:30], 81), low_fidelity_inputs=field(LOW, 34)))
    inputs, labels = labels_of(snapshots)
    assert inputs == pytest.approx(field(LOW[30:], 81), abs=0.02)
    assert labels == pytest.approx(true(LOW[30:]), abs=0.03)


def test_fields_on_two_meshes_of_a_curved_domain():
    def field(mu, points):
        return mu[:, :1] + mu[:, 1:] @ points.T

    (fine, points), (coarse, few) = disc(9), disc(5)
    low = {"inputs": field(LOW, few), "outputs": 1.05 * np.sin(field(LOW, few)), "mesh": coarse}
    inputs = field(LOW[:30], points)
    low = {f"low_fidelity_{key}": value for key, value in low.items()}
    inputs, labels = labels_of(taught(ArrayDataModule(inputs, np.sin(inputs), mesh=fine, teacher="coarse", **low)))
    assert inputs == pytest.approx(field(LOW[30:], points), abs=0.02)
    assert labels == pytest.approx(np.sin(inputs), abs=0.03)


def swept(cases, times):
    return np.column_stack([np.repeat(cases[:, :2], len(times), axis=0), np.tile(times, len(cases))])


def test_the_cases_of_the_test_are_left_out_at_other_times_too():
    mu, low = swept(LOW[:12], np.linspace(0, 1, 4)), swept(LOW[:60], np.linspace(0.05, 0.95, 5))
    snapshots = taught(pair(mu, low, groups=np.repeat(np.arange(12), 4)))
    cases = {name: set(snapshots.inputs.take(rows)[:, 0]) for name, rows in snapshots.inputs.splits.items()}
    assert len(cases["train"]) > 50
    assert not cases["test"] & (cases["train"] | cases["val"])
    assert not cases["train"] & cases["val"]
    assert len(snapshots.groups) == len(snapshots.inputs.rows)
    with pytest.raises(InputError, match="cannot be found and left out"):
        taught(pair(groups=np.arange(30) // 2))


def test_masks_and_failed_cheap_solves():
    outputs, low = true(LOW[:30]), cheap(LOW)
    low[60] *= 1e9
    outputs[:, -4:] = low[:, -2:] = low[50] = np.nan
    snapshots = taught(pair(outputs=outputs, low_fidelity_outputs=low))
    mu, labels = labels_of(snapshots)
    assert len(mu) == 268
    assert labels[:, :-4] == pytest.approx(true(mu)[:, :-4], abs=0.03)
    assert labels[:, -1] == pytest.approx(labels[:, -5])


@pytest.mark.parametrize("has_inputs", [True, False])
def test_shapes_that_vary(has_inputs):
    def files(mu, cells):
        vertices, triangles = unit_square(cells)
        points = vertices * (1 + mu[:, None, :2])
        outputs = np.sin(points[..., 0]) + points[..., 1] ** 2 / 4
        return {"inputs": mu[:, :2] if has_inputs else None, "outputs": outputs, "points": points, "cells": triangles}

    low = {key: x for key, x in files(LOW[:100], 4).items() if x is not None}
    snapshots = taught(ArrayDataModule(**files(LOW[:30], 6), low_fidelity_options=low, teacher="coarse"))
    inputs, labels = labels_of(snapshots)
    expected = files(inputs if has_inputs else inputs[:, -2:] - 1, 6)  # The last point is the far corner.
    points = snapshots.derived[POINTS].take(30 + np.arange(len(labels)))
    assert 65 < len(labels) <= 70
    assert points == pytest.approx(expected["points"].reshape(len(labels), -1), abs=1e-3)
    assert labels == pytest.approx(expected["outputs"], abs=0.01)


def test_a_useless_set_is_not_taken():
    useless = pair(low_fidelity_outputs=cheap(draws(300, 5)), teacher="auto")
    assert taught(useless, unaided=0.02).without_labels is None
    assert taught(pair(teacher="auto"), unaided=0.02).without_labels is not None
    assert "gives no labels" in taught(pair(low=LOW[:30])).choices["teacher"].reason


def test_a_model_goes_on_with_the_same_labels(brief, one_fold):
    first, again = pair(n_labels=100), pair(n_labels=100)
    trained(DLROM(4), first, steps=2).build(again)
    assert np.array_equal(labels_of(first.load())[1], labels_of(again.load())[1])
    assert len(labels_of(again.load())[1]) == 100


def test_a_fit_on_files_whose_columns_are_in_another_order(brief, one_fold):
    np.savetxt("mu.csv", LOW[:20], delimiter=",", header="height,place,slope", comments="")
    np.savetxt("low.csv", LOW[:, ::-1], delimiter=",", header="slope,place,height", comments="")
    np.savez("u.npz", true=true(LOW[:20]), low=cheap(LOW))
    for name in ("none", "coarse"):
        cli(f"fit --run_dir {name} --data.inputs mu.csv --data.outputs u.npz:true --data.low_fidelity_inputs low.csv "
            f"--data.low_fidelity_outputs u.npz:low --data.teacher {name} --trainer.max_steps 1")  # fmt: skip
    alone, helped = read_json("none/metrics.json"), read_json("coarse/metrics.json")
    assert helped["errors"]["rom"]["relative"] < alone["errors"]["rom"]["relative"] / 3
    assert (helped["n_labels"], helped["n_test"], alone["n_labels"]) == (280, alone["n_test"], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low_fidelity_inputs": None}, "Give both --data.low_fidelity_inputs"),
        ({"teacher": "projection"}, "needs a solver"),
        ({"low_fidelity_options": {"seed": 1}}, "but not seed"),
        ({"low_fidelity_inputs": LOW[:, :2]}, "cannot be carried"),
        ({"low_fidelity_outputs": cheap(LOW[:99])}, "In the low-fidelity set"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        taught(pair(**options))
