"""Coverage and tightness of error bounds, on stand-in networks and on kernel interpolants."""

import copy
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RBFInterpolator

from lightning_dlrom import load
from lightning_dlrom.assessment.trust import bound_figures, bound_sentence, calibrated
from lightning_dlrom.fields import draw
from lightning_dlrom.nn.guard import Affine
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate import TrustWarning
from lightning_dlrom.surrogate.bounds import Calibration
from lightning_dlrom.surrogate.queries import Scales
from recipes.burgers import Burgers
from tests.untrained import Function, X, gaussian_fields, snapshot_set

FLOW = Space.product({"speed": Space.grid(len(X)), "pressure": Space.grid(len(X))})


def wave(mu):
    return np.exp(0.4 * mu[:, :1]) * np.sin(3 * X * (1 + 0.15 * mu[:, 1:2]) + 0.3 * mu[:, 2:3])


def conduction(log_conductivity):
    resistance = np.exp(-log_conductivity)
    centre = (resistance * X).sum(axis=1, keepdims=True) / resistance.sum(axis=1, keepdims=True)
    return np.cumsum(resistance * (centre - X), axis=1) / len(X)


def interpolant(snapshots):
    """A network with no error on its training data."""
    mu, u = next(snapshots.blocks("train"))
    return Function(RBFInterpolator(mu, u, kernel="inverse_multiquadric", epsilon=0.3 / np.linalg.norm(mu.std(axis=0))))


def errors(rom, prediction, u):
    return rom.output_space.norm(prediction.value - u)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=40), st.integers(1, 99))
def test_with_one_row_a_case_the_quantile_is_the_split_conformal_one(scores, percent):
    rank = -(-percent * (len(scores) + 1) // 100)
    found = Calibration.of(np.array(scores)[:, None], np.arange(len(scores))).quantiles(percent / 100)
    assert found == [[*sorted(scores), np.inf][rank - 1]]


def test_bounds_cover_at_their_level_over_calibration_sets():
    rng, shares = np.random.default_rng(0), []
    mu = rng.normal(size=(60, 3))
    network = interpolant(snapshot_set(mu, wave(mu)))
    for _ in range(150):
        mu[:19], new = rng.normal(size=(19, 3)), rng.normal(size=(400, 3))
        rom = calibrated(network, snapshot_set(mu, wave(mu)))
        # Flags add coverage of their own, so they are left out.
        scales = rom.error_scale(torch.from_numpy(new), value := network(torch.from_numpy(new)))[:, 0].numpy()
        scores = rom.output_space.norm(value.numpy() - wave(new)) / scales
        shares.append([np.mean(scores <= rom.calibration.quantiles(level)) for level in (0.8, 0.95)])
    # Three standard errors of Beta(16, 4) and Beta(19, 1).
    assert np.mean(shares, axis=0)[0] == pytest.approx(0.8, abs=0.022)
    assert np.mean(shares, axis=0)[1] == pytest.approx(0.95, abs=0.012)


def test_bounds_hold_for_rows_of_a_new_case():
    def cases(count):
        """Cases whose error is their own secret. The worse ones have fewer rows."""
        offsets = np.exp(rng.normal(size=count))
        groups = np.arange(count).repeat(np.where(offsets > 1.5, 2, 12))
        mu = np.column_stack([rng.uniform(size=(count, 2))[groups], rng.uniform(size=len(groups))])
        return mu, wave(mu) + 0.01 * offsets[groups, None], groups

    rng, shares = np.random.default_rng(1), []
    for _ in range(40):
        mu, u, groups = cases(40)
        rom = calibrated(Function(wave), snapshot_set(mu, u, groups=groups))
        mu, u, groups = cases(100)
        firsts = np.unique(groups, return_index=True)[1]
        prediction = rom.predict(mu[firsts], 0.8)
        shares.append(np.mean(errors(rom, prediction, u[firsts]) <= prediction.bound))
    assert rom.calibration.n_cases == 19
    assert 0.77 < np.mean(shares) < 0.9


@pytest.mark.parametrize("own_test", [False, True])
def test_held_out_snapshots_give_scores_and_nothing_else(own_test):
    mu = np.random.default_rng(2).normal(size=(200, 3))
    plain = snapshot_set(mu, wave(mu), own_test=own_test)
    network, held_out = interpolant(plain), np.arange(200)[:, None] < 30
    changed = snapshot_set(np.where(held_out, 3 * mu, mu), np.where(held_out, 5.0, wave(mu)), own_test=own_test)
    first, second = (calibrated(network, snapshots) for snapshots in (plain, changed))
    assert all(torch.equal(a, b) for a, b in zip(first.buffers(), second.buffers(), strict=True))
    assert first.calibration.n_cases == (15 if own_test else 30)


def test_with_few_cases_the_fit_says_which_level_it_supports():
    mu = np.random.default_rng(3).uniform(size=(40, 3))
    rom = calibrated(Function(lambda mu: 1.01 * wave(mu)), snapshot_set(mu, wave(mu), held_out=12))
    assert "up to the 92% level" in bound_sentence(rom)
    assert np.isfinite(rom.predict(mu[-1], bound_figures(rom)["level"]).bound)
    with pytest.warns(TrustWarning, match="level=0.92"):
        assert np.isinf(rom.predict(mu[-1], 0.93).bound)


def test_the_smallest_set_has_no_bound_and_says_so():
    mu = np.random.default_rng(3).uniform(size=(5, 3))
    rom = calibrated(Function(wave), snapshot_set(mu, wave(mu), held_out=1, own_test=True))
    assert "infinite" in bound_sentence(rom)
    assert json.loads(json.dumps(bound_figures(rom), allow_nan=False))["median_bound_over_error"] is None


def parameter_laws(rng):
    mu = rng.normal(size=(1000, 3))
    return wave, rng.normal(size=(600, 3)), mu, [1.2 * mu, 1.5 * mu, 2 * mu, 0.5 * mu, mu + 1, mu - 2]


def field_laws(rng):
    mu, shorter = gaussian_fields(rng, 1000), [gaussian_fields(rng, 500, length) for length in (0.27, 0.24, 0.18)]
    return conduction, gaussian_fields(rng, 600), mu, [1.2 * mu, 1.5 * mu, 2 * mu, mu + 1, mu - 2, *shorter]


@pytest.mark.parametrize("laws", [parameter_laws, field_laws])
@pytest.mark.parametrize("kind", ["interpolant", "truncated"])
def test_bounds_are_tight_in_the_law_and_hold_or_flag_off_it(laws, kind):
    solve, mu, usual, others = laws(np.random.default_rng(4))
    snapshots = snapshot_set(mu, solve(mu), held_out=200)
    modes = snapshots.outputs.spectrum(3 if solve is wave else 6)
    network = interpolant(snapshots) if kind == "interpolant" else Function(lambda mu: modes.project(solve(mu)))
    rom = calibrated(network, snapshots)
    prediction = rom.predict(usual)
    found = errors(rom, prediction, solve(usual))
    ratio, with_one_bound_for_all = np.median(prediction.bound / found), np.quantile(found, 0.95) / np.median(found)
    # In three dimensions an interpolant's errors span decades: they vanish at each training input.
    assert 1 < ratio < (with_one_bound_for_all / 3 if (solve, kind) == (wave, "interpolant") else 3)
    assert bound_figures(rom)["median_bound_over_error"] == pytest.approx(ratio, rel=0.2)
    for inputs in others:
        prediction = rom.predict(inputs)
        assert np.mean(errors(rom, prediction, solve(inputs)) <= prediction.bound) >= 0.9


@pytest.mark.parametrize("laws", [parameter_laws, field_laws])
def test_bounds_at_training_inputs_and_at_their_mean_are_of_the_usual_size(laws):
    solve, mu, usual, _ = laws(np.random.default_rng(4))
    snapshots = snapshot_set(mu[:150], solve(mu[:150]))
    rom = calibrated(interpolant(snapshots), snapshots)
    bounds = rom.predict(np.vstack([mu[40:150], 0 * mu[:1]])).bound
    assert max(np.median(bounds[:-1]), bounds[-1]) < 3 * np.median(rom.predict(usual).bound)


def test_bounds_widen_for_inputs_that_are_remote_for_their_size():
    rng, problem = np.random.default_rng(7), Burgers(cells=len(X))
    mu, new = np.split(draw(problem.law().sampler(problem.output_space()), 0, range(1400)), [900])
    # The error is the same everywhere, so that only caution can widen a bound.
    snapshots = snapshot_set(mu, conduction(mu) + 0.01 * rng.choice([-1, 1], mu.shape))
    rom = calibrated(Function(conduction), snapshots)
    usual, halved = (rom.predict(rows[new.max(axis=1) > 0.2]).bound for rows in (new, new / 2))
    assert np.mean(halved > 1.2 * np.median(usual)) > 0.75


def flow(mu):
    return np.hstack([1e-3 * wave(mu), 1e5 + 1e3 * wave(mu[:, ::-1])])


@pytest.fixture(scope="module")
def linear_flow():
    """A linear surrogate of two fields of very different size, and new inputs."""
    rng = np.random.default_rng(5)
    mu = rng.uniform(size=(1500, 3))
    snapshots = snapshot_set(mu, flow(mu), (None, FLOW), held_out=1000)
    weights = np.linalg.lstsq(np.column_stack([mu, np.ones(1500)])[-400:], flow(mu)[-400:])[0]
    return calibrated(Affine(weights[:3], weights[3]).double(), snapshots), rng.uniform(size=(2000, 3))


def test_each_field_has_its_own_bound(linear_flow):
    rom, mu = linear_flow
    value, bound, flagged = prediction = rom.predict(mu, 0.9)
    for name, error in zip(FLOW.fields, np.split(value - flow(mu), 2, axis=1), strict=True):
        norms = np.sqrt(np.mean(error**2, axis=1))
        assert np.mean(norms <= prediction.field_bounds[name]) == pytest.approx(0.9, abs=0.035)
        assert np.median(prediction.field_bounds[name] / norms) < 3
    assert bound.shape == flagged.shape == (2000,)
    assert list(prediction.arrays()) == ["value", "bound", "flagged", "bound_speed", "bound_pressure"]
    assert np.isinf(list(rom.predict([9, 9, 9]).field_bounds.values())).all()


def test_bounds_are_the_same_however_they_are_asked_for(linear_flow):
    rom, mu = linear_flow[0], linear_flow[1][:5]
    rom.save("rom.pt")
    expected = rom.predict(mu)
    for found in (
        load("rom.pt").predict(mu),
        copy.deepcopy(rom).double().predict(mu),
        rom.predict(torch.tensor(mu, requires_grad=True)),
        pickle.loads(pickle.dumps(expected)),
    ):
        assert np.asarray(found.field_bounds["speed"]) == pytest.approx(expected.field_bounds["speed"], rel=1e-4)
    assert rom.predict(mu[3]).bound == pytest.approx(expected.bound[3], rel=1e-4)
    assert Scales(rom.error_scale, torch.device("cpu"), mu, expected.value).replay is not None
    assert rom.predict(mu[:0]).bound.shape == (0,)


def test_exact_and_broken_networks_are_calibrated_too():
    mu = np.random.default_rng(6).uniform(size=(100, 3))
    snapshots = snapshot_set(mu, wave(mu))
    assert (calibrated(Function(wave), snapshots).predict(mu[50:]).bound == 0).all()
    assert np.isinf(calibrated(Function(lambda mu: np.nan * wave(mu)), snapshots).predict(mu).bound).all()
    constant = replace(snapshots, inputs=replace(snapshots.inputs, rows=np.ones((100, 3))))
    assert np.isfinite(calibrated(Function(wave), constant).predict(np.ones(3)).bound)
