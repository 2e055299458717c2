"""Test sets and queries are read as the training inputs were: by name, and along the right axis."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.assessment.trust import calibrated
from lightning_dlrom.data.queries import read_queries
from lightning_dlrom.errors import InputError
from lightning_dlrom.surrogate.names import order_of
from tests.helpers import bumps
from tests.untrained import Function

MU, U = bumps()
NAMES = "width (m),wall height,run"


def write(name, header, rows):
    np.savetxt(name, rows, delimiter=",", header=header, comments="")
    return name


def surrogate(inputs, outputs=U):
    """One that repeats its first input, with the names and flags of some data."""
    return calibrated(Function(lambda mu: mu[:, :1] + 0 * U[0]), ArrayDataModule(inputs, outputs).load())


def queries(rom, file, axis=None):
    samples = read_queries(rom, file, axis)[0]
    return samples[np.arange(len(samples))]


@given(st.permutations(range(4)), st.sampled_from([str.upper, str.title, lambda name: f" {name.replace(' ', '_')}"]))
def test_names_match_in_any_order_case_and_spacing(order, spelling):
    names = ["inlet speed", "Re", "x-1", "x1"]
    assert [order[place] for place in order_of(names, [spelling(names[i]) for i in order], "it")] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("wanted", "given"),
    [("a,b", "a,c"), ("a,b", "a,b,c"), ("a,b", "a"), ("p (mPa)", "p (MPa)"), ("L (m)", "L [mm]"), ("Ab,aB", "AB,ab")],
)
def test_other_names_and_units_are_refused(wanted, given):
    with pytest.raises(InputError, match="names and units of training"):
        order_of(wanted.split(","), given.split(","), "it")


def test_queries_and_test_sets_are_matched_by_name():
    mu = np.c_[MU[:, :2], np.arange(120) % 3]
    rom = surrogate(write("p.csv", NAMES, mu))
    assert np.array_equal(queries(rom, write("q.csv", "RUN,Wall_Height [m],Width", mu[:3, ::-1])), mu[:3])
    with pytest.raises(InputError, match="lacks 'wall height' and has 'depth'"):
        queries(rom, write("q.csv", "width,depth,run", mu))
    assert rom({"Run": 1, "WIDTH": 0.25, "wall_height": 0.5}, check=False)[0] == 0.25

    class Frame(list):
        columns = ("run", "wall height", "Width")

    assert rom(Frame([[1, 0.5, 0.25]]), check=False)[0, 0] == 0.25
    test = write("t.csv", "Wall Height,run,width", mu[100:, [1, 2, 0]])
    inputs = ArrayDataModule(write("p.csv", NAMES, mu[:100]), U[:100], test, U[100:]).load().inputs
    assert np.array_equal(inputs.take(inputs.splits["test"]), mu[100:])


def test_names_are_not_asked_for_if_training_had_none():
    rom = surrogate(MU)
    assert np.array_equal(queries(rom, write("q.csv", "a,b,c", MU)), MU)
    with pytest.raises(InputError, match="pandas"):
        queries(rom, write("q.csv", "0,1,2", MU))
    assert np.array_equal(queries(surrogate(write("p.csv", "0,1,2", MU)), "q.csv"), MU)


def test_a_square_file_is_refused_where_it_reads_both_ways():
    square = 0.3 + 0.4 * MU[:3]
    np.save("rows.npy", square)
    np.save("columns.npy", square.T)
    assert np.array_equal(queries(surrogate(MU), "rows.npy"), square)
    rom = surrogate(MU.T, U.T)
    with pytest.raises(InputError, match="--inputs_axis"):
        queries(rom, "columns.npy")
    assert np.array_equal(queries(rom, "columns.npy", -1), square)

    # Parameters of different sizes show which way is meant.
    units = np.array([1, 1e3, 1e6])
    np.save("rows.npy", (1 + square) * units)
    np.save("columns.npy", ((1 + square) * units).T)
    rom = surrogate(((1 + MU) * units).T, U.T)
    assert np.array_equal(queries(rom, "columns.npy"), queries(rom, "rows.npy"))
    with pytest.raises(InputError, match="only its columns"):
        queries(surrogate((1 + MU) * units), "columns.npy")


def test_a_query_with_a_line_for_each_parameter_is_matched_by_name():
    rom = surrogate(write("p.csv", "width,height", MU[:, :2]))
    Path("q.csv").write_text("Height,0.4\nWidth,0.3\n")
    assert queries(rom, "q.csv").tolist() == [[0.3, 0.4]]
    for names, cause in ((("depth", "width"), "lacks 'height' and has 'depth'"), (("a", "b"), "samples of shape")):
        Path("q.csv").write_text("{},0.4\n{},0.3\n".format(*names))
        with pytest.raises(InputError, match=cause):
            queries(rom, "q.csv")
