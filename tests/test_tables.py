"""Tables as people, spreadsheets, pandas and COMSOL save them."""

from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom.data.columns import settled
from lightning_dlrom.data.observations import read_observations
from lightning_dlrom.data.readers import Source, read
from lightning_dlrom.data.readers.cells import split_plain_text, split_text
from lightning_dlrom.data.readers.tables import Table
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square

TABLE = np.array([[1.5, -2e-3, 30.0], [0.25, 4.0, 1234.5], [7.125, 0.5, 6.0]])


@given(
    separator=st.sampled_from([",", ";", "\t", " ", ", "]),
    title=st.sampled_from(["", "Runs of 3 May, 2026\n\n", "# made by hand\n"]),
    header=st.sampled_from([None, ["E", "µ", "load"]]),
    comma=st.booleans(),
    index=st.booleans(),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_tables_as_people_save_them(tmp_path_factory, separator, title, header, comma, index, ending, encoding):
    rows = [[f"{x}".replace(".", "," if comma and separator in ";\t" else ".") for x in row] for row in TABLE]
    if header:
        rows = [["id", *header], *([str(i), *row] for i, row in enumerate(rows))] if index else [header, *rows]
    path = tmp_path_factory.mktemp("table") / "p.csv"
    path.write_bytes((title + ending.join(map(separator.join, rows)) + ending).encode(encoding))
    source = read(path, "inputs")
    assert np.array_equal(source.array, TABLE)
    assert header is None or source.columns == header


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,\n5,6\n", "line 3: an empty cell"),
        ("a,b\n#DIV/0!,2\n3,4\n5,6\n", "line 2: '#DIV/0!'"),
        ("a,b,c\n1,2,\n3,4,\n", "line 2: an empty cell"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1: an empty cell"),
        ("1.0,oops\n3,4\n5,6\n", "line 1: 'oops'"),
        ("a;b\n1.234;2,5\n3;4,5\n", "line 2: '1.234' is ambiguous"),
        ("a\tb\n1,234\t2\n3\t4\n", "'1,234' is ambiguous"),
        ("a,b\n1,2\n3,4\nfailed,6\n", "line 4: 'failed'"),
        ("a,b\nn/a,n/a\n3,4\n5,6\n", "line 2: 'n/a'"),
        ("a,b\nfailed,failed\n3,4\n5,6\n", "line 2: 'failed'"),
        ("a,b\n0.1 m,2\n0.2 m,4\n0.3 m,6\n", "line 2: '0.1 m'"),
        ("a,b\n10³,2\n3,4\n5,6\n", "line 2: '10³'"),
        ("material,b\nsteel,2\nwood,4\nsteel,6\n", "line 2: 'steel'"),
        ("name,a,b\nx,1,2\nSubtotal,1,2\ny,5,6\n", "line 3: 'Subtotal'"),
        ("a;b\n1.234,5;2\n3.5;4\n", "line 3: '3.5' is ambiguous"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 cells"),
    ],
)
def test_doubtful_tables_are_refused_by_line(text, message):
    Path("p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read("p.csv", "inputs")


def table(text, key=""):
    Path("p.csv").write_text(text, encoding="utf-8")
    return read(f"p.csv{key}", "inputs")


@given(
    values=st.lists(st.tuples(*[st.floats(allow_nan=False)] * 3), min_size=1, max_size=6),
    separator=st.sampled_from([",", ";", "\t", "  ", ", "]),
    style=st.sampled_from(["{!r}", "{:.3e}", "{:.0f}"]),
)
def test_the_fast_reader_agrees_with_the_general_one(values, separator, style):
    rows = [["a", "name", "b", "c"], *([style.format(a), "x", *map(style.format, rest)] for a, *rest in values)]
    text = "\n".join(map(separator.join, rows))
    assert split_plain_text(text) is not None
    fast, general = Table.of_text(Path("p"), text), Table.of_lines(Path("p"), *split_text(text))
    assert (fast.header, fast.notes, fast.label_columns) == (general.header, general.notes, general.label_columns)
    assert np.array_equal(fast.numbers([0, 2, 3]), general.numbers([0, 2, 3]))


@pytest.mark.parametrize(
    "text",
    [
        'a,b\n0.5,"1,200.0"\n-2,"3,000"\n',
        "a;b\n0,5;1.200,0\n-2;3.000\n",
        "a;b\n0,5;1\u00a0200\n\u22122;3\u00a0000\n",
        "a,b,note\n0.5,1200,nominal\n-2,3000\n",
        "a,b\nm,kPa\n0.5,1200\n-2,3000\n",
        "Shape,Load\na,b\n0.5,1200\na,b\n-2,3000\nExported by the solver\n",
        "# a (m) b [N m]\n0.5 1200\n-2 3000\n",
        ",,a,b\n,,0.5,1200\n,,-2,3000\n",
        "% 2 cases\n%  a  b\n0.5  1.2D+03\n-2  3d3\n",
        "a,Case ID,b,path\n0.5,17,1200,out/1.vtu\n-2,4,3000,out/2.vtu\n",
        "No.,a,b\n1,0.5,1200\n2,-2,3000\nTotal,-1.5,4200\nAverage,-0.75,2100\n",
    ],
)
def test_ordinary_forms_give_the_same_samples(text):
    source = table(text)
    assert source.array.tolist() == [[0.5, 1200], [-2, 3000]]
    assert [name[0] for name in source.columns] == ["a", "b"]


def test_labels_are_handed_on_and_quantities_are_not_taken_for_them():
    source = table("NO,file,index,case,No\n1,a.npy,1.33,007,40\n2,b.npy,1.5,003,95\n")
    assert (source.columns, source.array.tolist()) == (["NO", "index", "No"], [[1, 1.33, 40], [2, 1.5, 95]])
    assert source.labels == {"file": ["a.npy", "b.npy"], "case": ["007", "003"]}
    assert source.notes == ("left out column 'file', 'case'",)
    assert table("viscosity [m2/s]\n0.1\n0.2\n").columns == ["viscosity [m2/s]"]
    assert table("case,a\n0,0.1\n0,0.2\n2,0.3\n").columns == ["a"]
    assert table("case,Wall Height (m),b\n1,0.5,2\n2,0.7,3\n", ":wall_height").labels == {"case": ["1", "2"]}


@pytest.mark.parametrize("last", ["{0:.2f},{1:.2f},", "{0:.2f},{1:.2f},SUM:", "{2:.2f},{3:.2f},mean"])
def test_totals_are_left_out_even_where_rounding_spoils_the_sum(last):
    values = np.random.default_rng(0).uniform(size=(12, 2))
    lines = [f"{a:.2f},{b:.2f},run{i}" for i, (a, b) in enumerate(values)]
    source = table("\n".join(["a,b,name", *lines, last.format(*values.sum(axis=0), *values.mean(axis=0))]))
    assert source.array == pytest.approx(values, abs=0.005)
    assert "left out line 14, totals" in source.notes


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n-1,-1\n-1,1\n1,-1\n1,1\n0,0\n",
        "a,b\n1,10\n1,30\n3,10\n3,30\n2,20\n",
        "a\n0.1\n0.2\n0.4\n0.8\n1.6\n",
        "a\n0\n1\n2\n3\n6\n",
        "name,a\nlow,0.2\nnominal,0.5\nhigh,0.7\nmin,0.1\nmax,0.9\n",
    ],
)
def test_samples_that_resemble_totals_are_kept(text):
    assert len(table(text).array) == 5


def test_a_first_row_of_0_and_1_is_settled_by_the_other_side():
    source = table("0,1\n0.5,0.25\n0.75,0.5\n")
    assert settled(source, Source(np.ones((3, 9)), "u")).array.tolist() == [[0, 1], [0.5, 0.25], [0.75, 0.5]]
    assert settled(source, Source(np.ones((9, 2)), "u")).array.tolist() == [[0.5, 0.25], [0.75, 0.5]]
    assert not table("0,1\n0.5,0.25\n1,0.5\n").doubtful_header
    assert table(",0,1\n0,0.5,0.25\n1,0.75,0.5\n").array.tolist() == [[0.5, 0.25], [0.75, 0.5]]


def test_workbooks_are_read_by_sheet():
    book = openpyxl.Workbook()
    book.active.append(["Version", 2])
    sheet = book.create_sheet("Runs")
    for row in (["Study"], [], [None, "case", "a", "b"], [None, 7, 0.1, 3], [None, 8, 1 / 3, "4"], [None, "Sum", 1, 7]):
        sheet.append(row)
    book.save("p.xlsx")
    source = read("p.xlsx", "inputs")
    assert source.array == pytest.approx(np.array([[0.1, 3], [1 / 3, 4]]), rel=1e-15)
    assert (source.columns, source.labels) == (["a", "b"], {"case": ["7", "8"]})
    book.copy_worksheet(sheet)["D4"] = 5
    book.save("p.xlsx")
    with pytest.raises(InputError, match="sheets 'Runs', 'Runs Copy'"):
        read("p.xlsx", "inputs")
    assert read("p.xlsx:runs copy!b", "inputs").array.tolist() == [[5], [4]]


@pytest.mark.parametrize("separator", [" ", ","])
def test_a_comsol_sweep_gives_a_sample_for_each_case(separator):
    points = np.array([(x, y) for y in (0, 1, 2) for x in (0, 0.5)])
    cases = [(k, h) for k in (1, 2.5) for h in (10, 20)]
    names = [f"{name} @ k={k}, h={h} m" for k, h in cases for name in ("T (K)", "d(T,x) (K/m)")]
    columns = np.array([values for k, h in cases for values in (h + k * points[:, 0], k + 0 * points[:, 0])])
    facts = {"Model": "plate.mph", "Dimension": 2, "Nodes": 6, "Expressions": 8}
    head = [f"{key}{': ' if separator == ' ' else ','}{value}" for key, value in facts.items()]
    head.append(separator.join(["X", "Y", *(names if separator == " " else (f'"{name}"' for name in names))]))
    np.savetxt("T.txt", np.c_[points, columns.T], delimiter=separator, header="\n".join(head), comments="% ")

    both, temperature = read("T.txt", "outputs"), read("T.txt:T", "outputs")
    assert (list(both.space.fields), both.array.T.tolist()) == (["T", "d(T,x)"], columns.reshape(4, 12).tolist())
    assert np.array_equal(temperature.array.T, columns[::2])
    assert np.array_equal(temperature.space.coordinates, points)
    assert temperature.space.field().grid == (2, 3)
    assert both.labels == {"k": ["1", "1", "2.5", "2.5"], "h": ["10", "20", "10", "20"]}
    assert np.array_equal(read("T.txt:k,h", "inputs").array, cases)
    Path("T.txt").write_text("\n".join(Path("T.txt").read_text().splitlines()[:-1]))
    with pytest.raises(InputError, match="announces 6 nodes"):
        read("T.txt", "outputs")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("header", ["T (°C),d (µm)", "Größe [m²],Maß", "é,±"])
def test_names_survive_each_encoding(header, encoding):
    Path("p.csv").write_text(f"{header}\n0.5,1.5\n2.5,3.5\n", encoding=encoding)
    assert read("p.csv", "inputs").columns == header.split(",")


def test_a_date_is_no_input_even_as_a_serial_number():
    assert table("date,a\n46091,0.5\n46091,1.5\n46093,2.5\n").array.tolist() == [[0.5], [1.5], [2.5]]


def test_a_few_round_numbers_that_add_up_are_all_samples():
    assert table("load\n10\n20\n30\n40\n100\n").shape == (5, 1)
    assert table("a,b\n0.1,0.2\n0.3,0.4\n0.2,0.1\n0.6,0.7\n").shape == (4, 2)


SQUARE = Space.p1(*unit_square(4))


def observed(text, space=SQUARE):
    Path("seen.csv").write_text(text, encoding="utf-8")
    return read_observations(Path("seen.csv"), space)


@pytest.mark.parametrize(
    "text",
    [
        "x,y,value,noise (%)\n0.25,0.5,-20,5\n0.6,0.1,50,1\n",
        "x,y,value,noise\nm,m,K,%\n0.25,0.5,-20,5\n0.6,0.1,50,1\n",
        "x,y,value,noise\n0.25,0.5,-20,5 %\n0.6,0.1,50,0.5\n",
        "Error %,Y,X,T\n5,0.5,0.25,-20\n1,0.1,0.6,50\n",
        "sensor,x,y,z,value [K],sigma [K]\n3,0.25,0.5,0,-20,1\n3,0.6,0.1,0,50,0.5\n",
    ],
)
def test_the_noise_of_observations_is_read_in_its_unit(text):
    seen = observed(text)
    assert (seen.points.tolist(), seen.values.tolist()) == ([[0.25, 0.5], [0.6, 0.1]], [-20, 50])
    assert seen.noise == pytest.approx([1, 0.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lat,lon,head\n0.5,0.25,1\n", "Name its columns"),
        ("x,y,value,noise,depth\n0.5,0.25,1,0.1,3\n", "Name its columns"),
        ("x,y,z,noise\n0.5,0.25,1,0.1\n", "Name its columns"),
        ("x,y,z,value\n0.5,0.25,0,1\n0.5,0.25,0.3,1\n", "line 3.*no coordinate z"),
        ("t,x,y,value\n0.3,0.5,0.25,1\n", "column of times"),
        ("x,y,component,value\n0.5,0.25,1,1\n", "component must be"),
        ("x,y,value (m),noise (mm)\n0.5,0.25,1,2\n", "values' unit"),
        ("0,1,2\n0.5,0.25,1.5\n", "pandas"),
    ],
)
def test_observations_that_could_be_misread_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        observed(text)


def test_observations_are_of_the_field_that_heads_them():
    seen = observed("x,y,p (Pa)\n0.25,0.5,1\n", Space.product({"c": SQUARE, "p": SQUARE}))
    assert seen.matrix @ np.repeat([3.0, 7.0], SQUARE.size) == pytest.approx([7])
