import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom.data.splits import split_by_index
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.spectra import pod

SPACE = Space.p1(*unit_square(9))


def snapshots(seed, count):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, 100)) * 0.7 ** np.arange(100)) @ rng.normal(size=(100, SPACE.size))


@given(st.integers(0, 1000), st.integers(3, 150), st.integers(1, 12), st.integers(1, 5))
def test_mean_squared_pod_error_on_the_training_set_is_the_tail(seed, count, rank, pieces):
    rows = snapshots(seed, count)
    spectrum = pod(lambda: np.array_split(rows, min(pieces, count)), SPACE.gram, rank)
    errors = SPACE.norm(rows - spectrum.project(rows))
    assert np.mean(errors**2) == pytest.approx(spectrum.tails[-1] ** 2, rel=1e-8, abs=1e-12)
    assert spectrum.modes.T @ SPACE.gram @ spectrum.modes == pytest.approx(np.eye(spectrum.rank), abs=1e-10)


def test_eigenvalues_match_a_dense_svd():
    rows = snapshots(0, 200)
    expected = scipy.linalg.svdvals(rows @ np.linalg.cholesky(SPACE.gram.toarray()))[:10] ** 2 / 200
    assert pod(lambda: [rows], SPACE.gram, 10).values == pytest.approx(expected, rel=1e-7)


def test_round_off_modes_are_not_kept():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(50, 3)) @ rng.normal(size=(3, SPACE.size))
    assert pod(lambda: [rows], SPACE.gram, 20).rank == 3


def test_spread_survives_a_large_offset():
    rows = np.random.default_rng(0).normal(size=(60, SPACE.size))
    units = [Side(rows + offset, SPACE, {"train": np.arange(60)}).frame.unit for offset in (0, 1e9)]
    assert units[1] == pytest.approx(units[0], rel=1e-6)


@given(st.integers(3, 300), st.sampled_from([0.1, 0.25, 1 / 6, 0.7]))
def test_a_larger_set_extends_the_splits_of_a_smaller(count, test):
    small, large = (split_by_index(np.arange(n), test, 0.05, 0.05) for n in (count, 400))
    assert sorted(np.concatenate(list(small.values()))) == list(range(count))
    assert all(np.array_equal(small[name], part[part < count]) for name, part in large.items())
    assert abs(len(large["test"]) - 400 * test) <= 1
