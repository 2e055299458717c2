"""Which inputs are flagged. No network is needed for that."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_dlrom.assessment.coordinates import fit_coordinates
from lightning_dlrom.assessment.flags import fit_guard
from lightning_dlrom.assessment.ranges import ends, gaps
from lightning_dlrom.fields import Joint, LogNormal, Normal, Uniform, draw
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate.queries import Queries
from lightning_dlrom.surrogate.replay import Replay
from tests.untrained import X, gaussian_fields, parameters, snapshot_set

FIELD_AND_NUMBERS = Space.product({"field": Space.grid(len(X)), "a": parameters(1), "b": parameters(1)})


def flags_of(mu, space=None, **more):
    """The guard of some inputs as a function of arrays, which checks that NumPy's replay agrees with torch."""
    snapshots = snapshot_set(mu, spaces=(space, space), **more)
    guard = fit_guard(snapshots, fit_coordinates(snapshots))
    network = nn.Identity()
    network.register_buffer("home", torch.zeros(()))
    queries = Queries(network, guard, mu, mu.shape[1])
    assert isinstance(queries.run, Replay)

    def flags(rows):
        rows = np.array(rows, float)
        found = guard(torch.from_numpy(rows)).numpy()
        assert np.mean(queries(rows)[1] != found) < 0.002
        return found

    return flags


def with_first(rows, value):
    return np.column_stack([np.broadcast_to(value, len(rows)), rows[:, 1:]])


def without(rng, count, width, is_left_out):
    rows = rng.uniform(size=(3 * count, width))
    return rows[~is_left_out(rows)][:count]


def in_disc(rows, radius=0.25):
    return np.hypot(rows[:, 0] - 0.45, rows[:, 1] - 0.55) < radius


NUMBERS = {
    "uniform": lambda rng, shape: 300 + rng.uniform(size=shape),
    "normal": lambda rng, shape: 1e-9 * rng.normal(size=shape),
    "heavy": lambda rng, shape: rng.standard_t(2.5, shape),
    "log-uniform": lambda rng, shape: 10 ** rng.uniform(-4, 2, shape),
    "correlated": lambda rng, shape: rng.normal(size=(shape[0], 1)) + 0.05 * rng.normal(size=shape),
    "two clusters": lambda rng, shape: rng.choice([0, 12], shape) + rng.normal(size=shape),
}
FIELDS = {
    "smooth": gaussian_fields,
    "rough": lambda rng, count: gaussian_fields(rng, count, power=1),
    "lognormal": lambda rng, count: np.exp(gaussian_fields(rng, count)),
    "two phases": lambda rng, count: np.where(gaussian_fields(rng, count, 0.15) > 0, 12.0, 3.0),
}


@pytest.mark.parametrize("width", [1, 3, 50])
@pytest.mark.parametrize("law", NUMBERS)
def test_parameters_from_the_training_law_pass(law, width):
    rng = np.random.default_rng(width)
    flags = flags_of(NUMBERS[law](rng, (500, width)), parameters(width))
    assert flags(NUMBERS[law](rng, (3000, width))).mean() <= 0.02


@pytest.mark.parametrize("law", FIELDS)
def test_fields_from_the_training_law_pass(law):
    rng = np.random.default_rng(0)
    assert flags_of(FIELDS[law](rng, 500))(FIELDS[law](rng, 3000)).mean() <= 0.02


def test_few_inputs_are_flagged_with_few_snapshots():
    rng = np.random.default_rng(0)
    shares = [flags_of(law(rng, (60, 3)))(law(rng, (500, 3))).mean() for law in NUMBERS.values() for _ in range(3)]
    assert np.mean(shares) < 0.05


def test_new_cases_pass_at_any_time_between_the_steps():
    def rows(count, steps):
        return np.column_stack([rng.normal(size=(count, 3)).repeat(steps, 0), np.tile(np.linspace(0, 2, steps), count)])

    rng = np.random.default_rng(0)
    flags = flags_of(rows(200, 25), groups=np.arange(200).repeat(25))
    assert flags(rows(400, 11)).mean() <= 0.02
    assert flags([[0, 0, 0, 2.1], [0, 0, 0, -0.1]]).all()


@pytest.mark.parametrize("other", NUMBERS)
def test_a_range_does_not_depend_on_the_other_parameters(other):
    rng = np.random.default_rng(1)
    mu = np.column_stack([rng.uniform(size=500), NUMBERS[other](rng, (500, 3))])
    flags = flags_of(mu)
    assert flags(with_first(mu, 1.06)).all()
    assert flags(with_first(mu, -0.06)).all()
    assert flags(with_first(mu, 1.0)).mean() <= 0.02


def test_a_range_follows_the_parameters_own_law():
    rng = np.random.default_rng(2)
    flags = flags_of(np.column_stack([rng.normal(size=600), 10 ** rng.uniform(-3, 3, 600), np.full(600, 0.1)]))
    assert flags([[5, 1, 0.1], [0, 2e-4, 0.1], [0, -1, 0.1], [0, 4e3, 0.1], [0, 1, 0.101], [np.nan, 1, 0.1]]).all()
    assert not flags([[2.5, 1, 0.1], [0, 1e-3, 0.1], [0, 1e3, np.float32(0.1)]]).any()


def test_numbers_beside_a_field_have_their_own_ranges():
    def rows(count):
        return np.column_stack([gaussian_fields(rng, count), rng.uniform(size=count), rng.standard_t(2, count)])

    rng = np.random.default_rng(3)
    flags, new = flags_of(rows(500), FIELD_AND_NUMBERS), rows(1000)
    assert flags(new).mean() <= 0.02
    assert flags(np.column_stack([new[:, :-2], np.full(1000, 1.1), new[:, -1]])).all()
    assert flags(np.column_stack([new[:, :-2] + 8, new[:, -2:]])).all()


def test_a_field_that_never_varied_must_not_vary():
    mu = np.column_stack([np.tile(1 + X, (100, 1)), np.random.default_rng(3).uniform(size=(100, 2))])
    flags = flags_of(mu, FIELD_AND_NUMBERS)
    assert not flags(mu[30:]).any()
    assert flags(with_first(mu, 1.1)).all()


def test_a_known_law_gives_its_exact_support():
    space = Space.parameters(["a", "b", "c"])
    sampler = Joint({"a": Uniform(320, 370), "b": LogNormal(Uniform(-5, 2)), "c": Normal()}).sampler(space)
    flags = flags_of(draw(sampler, 0, range(80)), space, sampler=lambda: sampler)
    assert flags([[370.1, 0.2, 0], [319.9, 0.2, 0], [345, 1.01 * np.exp(2), 0], [345, 0.99 * np.exp(-5), 0]]).all()
    assert not flags([[370, 0.2, 0], [320, 0.2, 0], [345, np.exp(2), 0], [345, 0.2, 2]]).any()


def test_a_two_phase_field_keeps_its_values():
    rng = np.random.default_rng(4)
    flags, new = flags_of(FIELDS["two phases"](rng, 300)), FIELDS["two phases"](rng, 200)
    has_both = np.ptp(new, axis=1) > 0
    assert flags(1.05 * new)[has_both].all()
    assert flags(new - 0.3)[has_both].all()
    assert flags(new.clip(3, 11))[has_both].all()


def test_a_clipped_field_beside_numbers_keeps_its_bound():
    def rows(count, low):
        return np.column_stack([gaussian_fields(rng, count).clip(low), rng.normal(size=(count, 2))])

    rng = np.random.default_rng(4)
    flags, lower = flags_of(rows(500, -0.5), FIELD_AND_NUMBERS), rows(300, -0.7)
    assert flags(rows(2000, -0.5)).mean() <= 0.02
    assert flags(lower)[lower[:, :-2].min(axis=1) == -0.7].all()


def test_a_clipped_field_has_no_plateau_at_another_height():
    rng = np.random.default_rng(4)
    flags, new = flags_of(gaussian_fields(rng, 500).clip(0, 1.5)), gaussian_fields(rng, 2000).clip(0, 1.5)
    assert flags(new).mean() <= 0.02
    assert flags(new / 2)[(new == 1.5).sum(axis=1) > len(X) / 4].all()
    assert flags(new + 0.2)[(new == 0).sum(axis=1) > len(X) / 4].all()


def test_a_saturating_field_keeps_its_range():
    rng = np.random.default_rng(4)
    flags, new = flags_of(np.tanh(gaussian_fields(rng, 500))), np.tanh(gaussian_fields(rng, 2000))
    assert flags(new).mean() <= 0.02
    assert flags(new - 0.3)[new.min(axis=1) < -0.9].all()


@pytest.mark.parametrize("width", [2, 15])
def test_gaps_in_one_parameter(width):
    rng = np.random.default_rng(5)
    mu = rng.uniform(size=(400, width))
    levels = flags_of(with_first(mu, rng.choice([0.1, 0.2, 0.5, 0.9], 400)))
    assert all(levels(with_first(mu, between)).all() for between in (0.3, 0.7, 0.85))
    assert levels(with_first(mu, 0.5)).mean() <= 0.02
    band = flags_of(without(rng, 400, width, lambda rows: np.abs(rows[:, 0] - 0.6) < 0.1))
    assert band(with_first(mu, 0.62)).all()


@pytest.mark.parametrize("width", [2, 20])
def test_correlated_parameters_keep_their_relation(width):
    rng = np.random.default_rng(6)
    mu = rng.uniform(size=(500, width))
    flags = flags_of(with_first(mu, 1 - mu[:, 1] + 0.01 * rng.normal(size=500)))
    assert flags(with_first(mu, 1.1 - mu[:, 1])).all()


@pytest.mark.parametrize("width", [2, 6])
def test_holes(width):
    rng = np.random.default_rng(7)
    flags, new = flags_of(without(rng, 600, width, in_disc)), rng.uniform(size=(4000, width))
    assert flags(new[in_disc(new, 0.12)]).all()
    assert flags(new[~in_disc(new)]).mean() <= 0.02


def test_clusters_of_fields():
    rng = np.random.default_rng(8)
    flags = flags_of(0.3 * gaussian_fields(rng, 300) + rng.choice([-2, 2], (300, 1)))
    assert flags(0.3 * gaussian_fields(rng, 100)).all()


@pytest.mark.parametrize(
    ("width", "fails"),
    [
        (2, lambda rows: np.abs(rows[:, 0] - 0.3) < 0.03),
        (2, lambda rows: in_disc(rows, 0.12)),
        (8, lambda rows: rows[:, 2] + rows[:, 5] > 1.5),
    ],
)
def test_where_solves_failed(width, fails):
    rng = np.random.default_rng(9)
    mu, new = rng.uniform(size=(800, width)), rng.uniform(size=(4000, width))
    flags = flags_of(mu[~fails(mu)], failed_inputs=mu[fails(mu)])
    assert flags(mu[fails(mu)]).all()
    assert flags(new[fails(new)]).mean() > 0.85
    assert flags(new[~fails(new)]).mean() <= 0.02


def test_failures_that_do_not_depend_on_the_input_flag_no_region():
    rng = np.random.default_rng(10)
    mu = rng.uniform(size=(600, 3))
    assert flags_of(mu[60:], failed_inputs=mu[:60])(rng.uniform(size=(3000, 3))).mean() <= 0.01


@given(st.lists(st.integers(-5, 5).map(float) | st.floats(-1e6, 1e6, width=32), min_size=1, max_size=80))
def test_every_value_seen_is_within_the_ends_and_in_no_gap(sample):
    values, cases = np.array(sample), np.arange(len(sample)) // 2
    low, high = ends(values, cases)
    assert low <= values.min() <= values.max() <= high
    assert not any(((start < values) & (values < stop)).any() for start, stop in gaps(values, cases))
