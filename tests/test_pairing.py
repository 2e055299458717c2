"""Each output here holds its own parameters, so a wrong pair shows at once."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.data.readers.case_names import in_order
from lightning_dlrom.errors import InputError

COUNT = 12
RNG = np.random.default_rng(0)
MU = RNG.uniform(1, 2, size=(COUNT, 2)).round(6)
SHUFFLED, IN_ORDER = RNG.permutation(COUNT), np.arange(COUNT)
SWEEP = np.array([0.1, 0.125, 0.15, 0.2, 0.25, 0.5, 0.75, 1.0, 1.25, 2.0, 10.0, 12.5])


def solution(mu):
    return np.resize(mu, 20)


def write_cases(names, mu, folder="out"):
    for name, row in zip(names, mu, strict=True):
        path = Path(folder, f"{name}.npy")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, solution(row))


def write_table(path, columns, rows=None):
    lines = [",".join(map(str, cells)) for cells in zip(*columns.values(), strict=True)]
    Path(path).write_text("\n".join([",".join(columns), *(lines if rows is None else [lines[i] for i in rows])]))


def paired(inputs="mu.csv", outputs="out", **options):
    snapshots = ArrayDataModule(inputs, outputs, groups="none", keep_outliers=True, **options).load()
    mu, u = snapshots.inputs.rows, snapshots.outputs.rows
    assert np.array_equal(u, [solution(row) for row in mu])
    return snapshots


def refused(message, inputs="mu.csv", outputs="out", **options):
    with pytest.raises(InputError, match=message) as error:
        ArrayDataModule(inputs, outputs, **options).load()
    assert len(str(error.value)) < 400


@given(
    values=st.lists(st.integers(-5000, 5000), min_size=2, max_size=8, unique=True),
    lead=st.sampled_from(["nu_", "nu=", "run3_T_", ""]),
    style=st.sampled_from(["{}", "{:+.3f}", "{:.3e}", "{:g}"]),
)
def test_names_sort_by_value(values, lead, style):
    rising = [lead + style.format(value / 1000) + ".vtu" for value in sorted(values)]
    assert in_order(sorted(rising)) == rising


@pytest.mark.parametrize("rows", [IN_ORDER, SHUFFLED], ids=["rising", "shuffled"])
@pytest.mark.parametrize(
    ("header", "values", "name"),
    [
        ("nu", SWEEP, lambda v: f"nu_{v}"),
        ("viscosity [m2/s]", SWEEP, lambda v: f"nu{v:.2e}"),
        ("nu", SWEEP, lambda v: f"nu_{v}".replace(".", "p")),
        ("nu", SWEEP / 3, lambda v: f"nu_{v:.3f}/u"),
        ("nu", SWEEP / 3, lambda v: f"nu_{v:.2g}"),
        ("angle", SWEEP - 0.5, lambda v: f"a{v:g}"),
        ("angle", SWEEP - 0.5, lambda v: f"a_{v:g}".replace("-", "m")),
        ("T", -SWEEP, lambda v: f"T{v}"),
        ("Re", 100 * (IN_ORDER + 1), lambda v: f"case-{v}"),
        ("Re", 1000 * SWEEP / 7, lambda v: f"Re{v:.0f}"),
        ("alpha", 2 * IN_ORDER, lambda v: f"aoa{v}"),
        ("n", IN_ORDER + 1, lambda v: f"n_{v}"),
    ],
)
def test_files_named_by_value_go_with_the_row_of_that_value(header, values, name, rows):
    write_cases(map(name, values), values)
    write_table("mu.csv", {header: values}, rows)
    assert paired().choices["pairing"].value == f"by {header}"


def test_several_values_in_a_name_are_matched_by_their_columns():
    a, b = (grid.ravel() for grid in np.meshgrid([0.5, 1.0, 1.5], [0.5, 1.0, 1.5]))
    write_cases([f"b{y}_a{x}" for x, y in zip(a, b, strict=True)], np.c_[a, b])
    write_table("mu.csv", {"a": a, "b": b}, SHUFFLED[SHUFFLED < 9])
    paired()
    # Without names, either column could be either number.
    refused("--data.pair_by", np.c_[a, b])


@pytest.mark.parametrize("rows", [SHUFFLED, sorted(IN_ORDER, key=str)], ids=["shuffled", "ls"])
@pytest.mark.parametrize(
    ("header", "cell", "name"),
    [
        ("file", "job{}.npy", "job{}"),
        ("Filename", r"C:\runs\Job{}.npy", "job{}"),
        ("case", "{}", "job_{:03d}"),
        ("id", "{}", "case{0}/VTK/case{0}_20/u"),
        ("Run ID", "sim{}", "sim{}/u"),
        ("design", "wing_{}x", "wing_{}x"),
    ],
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_column_names_the_files_wherever_it_stands(header, cell, name, rows, place):
    write_cases(map(name.format, IN_ORDER), MU)
    columns = [("a", MU[:, 0]), ("b", MU[:, 1])]
    columns.insert(place, (header, list(map(cell.format, IN_ORDER))))
    write_table("mu.csv", dict(columns), rows)
    assert paired().choices["pairing"].value == f"by {header}"


def test_names_without_numbers_need_a_column():
    names = [f"wing_{letter}" for letter in "lkjihgfedcba"]
    write_cases(names, MU)
    refused("Add a column `file`", MU)
    paired(MU[::-1], pair_by="position")
    write_table("mu.csv", {"row": IN_ORDER, "a": MU[:, 0], "b": MU[:, 1], "name": names})
    paired("mu.csv:a,b")


def outputs_table(label, rows):
    write_table("u.csv", {**{f"u{i}": MU[:, i % 2] for i in range(20)}, **label}, rows)


@pytest.mark.parametrize("cells", [IN_ORDER + 100, [f"c{i}" for i in IN_ORDER], list("qwertyuiopas")])
def test_two_tables_are_matched_by_their_ids(cells):
    write_table("mu.csv", {"case": cells, "a": MU[:, 0], "b": MU[:, 1], "status": ["ok"] * COUNT}, SHUFFLED)
    outputs_table({"ID": cells, "status": ["ok"] * COUNT}, SHUFFLED[::-1])
    paired(outputs="u.csv")


def test_two_tables_with_repeated_cases_in_different_orders_are_refused():
    write_table("mu.csv", {"case": IN_ORDER // 3, "a": MU[:, 0]})
    outputs_table({"case": IN_ORDER // 3}, SHUFFLED)
    refused("same values of 'case' in different orders", outputs="u.csv")


def test_groups_are_matched_as_files_are():
    with h5py.File("u.h5", "w") as file:
        file.update({f"{i + 5:04d}/data": solution(row) for i, row in enumerate(MU)})
    write_table("mu.csv", {"a": MU[:, 0], "b": MU[:, 1], "sample": IN_ORDER + 5}, SHUFFLED)
    paired(outputs="u.h5:data")


def test_two_folders_are_matched_by_their_names():
    Path("in").mkdir()
    for i, row in enumerate(MU):
        write_table(f"in/mu_{i}.csv", {"a": row[:1], "b": row[1:]} if i % 2 == 0 else {"b": row[1:], "a": row[:1]})
    write_cases([f"u{i:02d}" for i in IN_ORDER], MU)
    assert list(paired("in").inputs.space.fields) == ["a", "b"]
    Path("out/u03.npy").rename("out/u12.npy")
    refused("no output for mu_3.csv and there is no input for u12.npy", "in")


def test_a_missing_output_is_refused_or_skipped_and_a_spare_one_is_left_out():
    write_cases([f"job{i}" for i in IN_ORDER], MU)
    columns = {"case": IN_ORDER, "a": MU[:, 0], "b": MU[:, 1]}
    write_table("mu.csv", columns, SHUFFLED[SHUFFLED != 7])
    assert "left out job7.npy" in paired().choices["outputs"].reason
    write_table("mu.csv", columns, SHUFFLED)
    Path("out/job4.npy").unlink()
    refused("no output for 4 of mu.csv.*--data.skip_failed")
    snapshots = paired(skip_failed=True)
    assert np.array_equal(snapshots.failed_inputs, MU[4:5])


def test_test_files_are_paired_too():
    write_cases([f"job{i}" for i in IN_ORDER], MU)
    columns = {"file": [f"job{i}.npy" for i in IN_ORDER], "a": MU[:, 0], "b": MU[:, 1]}
    write_table("mu.csv", columns, SHUFFLED[:8])
    write_table("test.csv", columns, SHUFFLED[8:])
    assert paired(test_inputs="test.csv", test_outputs="out").count("test") == 4


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ([f"u_{i}" for i in IN_ORDER], {}),
        ([f"u-{i + 1}" for i in IN_ORDER], {"": IN_ORDER}),
        ([f"u_{i}" for i in IN_ORDER], {"No.": IN_ORDER + 1}),
        ([f"u_{50 * i}" for i in IN_ORDER], {"note": ["first", *["ok"] * (COUNT - 1)]}),
        ([f"a_{i + (i > 4)}" for i in IN_ORDER], {}),
        ([f"run{i // 3}_step{i % 3}" for i in IN_ORDER], {}),
        ([f"{i:03d}_{'ok' if i % 3 else 'restarted'}" for i in IN_ORDER], {}),
        ([f"case{i}/case{i}_{97 * i % 31}/u" for i in IN_ORDER], {}),
        ([f"a{MU[i, 0]:.1f}_case{i}" for i in IN_ORDER], {}),
    ],
)
def test_names_that_count_go_by_position(names, columns):
    write_cases(names, MU)
    write_table("mu.csv", {**columns, "a": MU[:, 0], "b": MU[:, 1]})
    paired()


@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        ([f"nu_{v}" for v in SWEEP], {"nu": 1000 * SWEEP}, "seem to give nu"),
        ([f"nu_{v}" for v in SWEEP], {"nu": [*SWEEP[:-1], 13.0]}, "seem to give nu"),
        ([f"angle_{i}" for i in IN_ORDER], {"angle": np.radians(SHUFFLED)}, "seem to give angle"),
        ([f"nu_{v}" for v in SWEEP], {"Re": 1 / SWEEP}, "Cannot tell"),
        ([f"nu_{v}".replace(".", "_") for v in SWEEP], {"k": SWEEP}, "Cannot tell"),
        ([f"Re{100 * (i + 1)}" for i in IN_ORDER], {"nu": 0.01 / (IN_ORDER + 1)}, "Cannot tell"),
        (
            [f"u{i}" for i in IN_ORDER],
            {"case": IN_ORDER + 1, "a": SWEEP},
            "no output for 12 and there is no input for u0",
        ),
        ([f"u{i}" for i in IN_ORDER], {"case": [f"u{i or 1}" for i in IN_ORDER], "a": SWEEP}, "Cannot match"),
        ([f"u{i}" for i in IN_ORDER], {"file": list("qwertyuiopas"), "a": SWEEP}, "Cannot match"),
        ([f"u{i}" for i in IN_ORDER], {"": SHUFFLED, "a": SWEEP}, "--data.pair_by index or"),
        ([f"u{i}" for i in IN_ORDER], {"layers": SHUFFLED}, "--data.pair_by layers"),
        (
            [f"c{i}_nu{v}" for i, v in enumerate(SWEEP)],
            {"id": SHUFFLED, "nu": SWEEP},
            "pair_by id or --data.pair_by nu",
        ),
    ],
)
def test_what_cannot_be_shown_to_agree_is_refused(names, columns, message):
    write_cases(names, MU)
    write_table("mu.csv", columns)
    refused(message)
    assert ArrayDataModule("mu.csv", "out", pair_by="position", keep_outliers=True).load()


def test_ids_out_of_order_beside_a_bare_array_need_the_option():
    u = np.array([solution(row) for row in MU])
    write_table("mu.csv", {"a": MU[:, 0], "case": IN_ORDER + 1, "b": MU[:, 1]}, SHUFFLED)
    refused("--data.pair_by case if", outputs=u)
    paired(outputs=u, pair_by="Case")
    paired(outputs=u.T, pair_by="case")
    paired(outputs=u[SHUFFLED], pair_by="position")
    refused("cannot be 'job'", outputs=u, pair_by="job")
    refused("counts of samples differ", outputs=u[:5], pair_by="case")
    outputs_table({"case": IN_ORDER}, SHUFFLED)
    paired(MU, "u.csv", pair_by="case")


def test_a_case_that_is_there_twice_is_no_input_and_hides_no_shuffle():
    columns = {"case": np.where(IN_ORDER == 5, 4, IN_ORDER), "a": MU[:, 0], "b": MU[:, 1]}
    np.save("u.npy", [solution(row) for row in MU])
    write_cases([f"u_{i}" for i in IN_ORDER], MU)
    write_table("mu.csv", columns)
    assert list(paired(outputs="u.npy").inputs.space.fields) == ["a", "b"]
    refused("no output for the second 4")
    write_table("mu.csv", columns, SHUFFLED)
    refused("out of order", outputs="u.npy")


def test_the_case_of_each_time_step_pairs_and_is_no_data_but_a_load_case_is():
    cases, t = np.repeat(IN_ORDER, 3), np.tile([0, 0.5, 1], COUNT)
    write_table("mu.csv", {"case": cases, "a": MU[cases, 0], "t": t})
    write_table("u.csv", {"Case": cases, "lift": MU[cases, 0], "drag": t}, np.argsort(-cases, kind="stable"))
    snapshots = ArrayDataModule("mu.csv", "u.csv", keep_outliers=True).load()
    assert np.array_equal(snapshots.inputs.rows, np.c_[MU[cases, 0], t])
    assert np.array_equal(snapshots.outputs.rows, snapshots.inputs.rows)
    write_table("mu.csv", {"case": IN_ORDER % 3, "a": MU[:, 0]})
    assert list(ArrayDataModule("mu.csv", MU).load().inputs.space.fields) == ["case", "a"]


def test_a_point_between_two_counts_is_no_decimal_mark():
    write_cases([f"case1.{i}" for i in IN_ORDER], MU)
    write_table("mu.csv", {"a": MU[:, 0], "b": MU[:, 1]})
    paired()
