"""A cached set serves exactly the solvers that would give its solutions."""

import importlib.util
import itertools
import logging
import os
import pickle
import shutil
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from lightning_dlrom import ArrayDataModule, ProblemDataModule
from lightning_dlrom.data.repeatability import reproduces
from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import Normal, Uniform
from lightning_dlrom.problems import PythonProblem, SignFlip
from lightning_dlrom.problems.identity.code import UserCode
from lightning_dlrom.problems.identity.fingerprint import fingerprint
from lightning_dlrom.problems.worker import Recipe
from lightning_dlrom.spaces import Space
from tests.helpers import ROOT, InProcess, command


class Holder(PythonProblem):
    def __init__(self, value=None):
        self._value = value

    def law(self):
        return Uniform(0, 1)

    def output_space(self):
        return Space.grid(4)

    def solve(self, a):
        return np.full(4, a)


def parts(problem):
    return fingerprint(problem, UserCode.of(type(problem))).parts


Scheme, Pair = Enum("Scheme", "upwind central"), namedtuple("Pair", "a b")


@dataclass
class Material:
    k: float


def scaled(k):
    return lambda x: k * x


def with_default(k):
    return lambda x, k=k: k * x


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 2)


MAKERS = {
    "path": lambda k: Path(f"table{k}.txt"),
    "enum": lambda k: Scheme(k),
    "set": lambda k: {"a", "b", k},
    "complex": lambda k: k * 1j,
    "shape": lambda k: np.zeros((k, 2 // k)),
    "tensor": lambda k: torch.full((2,), k, dtype=torch.bfloat16),
    "sparse": lambda k: sp.eye_array(3, k=k, format="csr"),
    "sparse tensor": lambda k: (k * torch.eye(3)).to_sparse(),
    "ufunc": lambda k: (np.sin, np.cos)[k - 1],
    "lambda": lambda k: (lambda x: x, lambda x: 2 * x)[k - 1],
    "closure": scaled,
    "default": with_default,
    "partial": lambda k: partial(np.power, k),
    "cached": lambda k: cache(scaled(k)),
    "method": lambda k: Material(k).__eq__,
    "dataclass": Material,
    "namedtuple": lambda k: Pair(1, k),
    "spline": lambda k: CubicSpline([0, 1, 2], [0, k, 0]),
    "network": network,
    "generator": np.random.default_rng,
    "deep": lambda k: [[[[[[[[{"_k": k}]]]]]]]],
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_any_kind_of_attribute_counts_by_its_value(make):
    first = parts(Holder(make(1)))
    assert first == parts(pickle.loads(Recipe.of(Holder(make(1)), "embedded", None).problem))
    assert [name.strip("()") for name, other in parts(Holder(make(2))).items() if first[name] != other] == [
        "self._value"
    ]


LEAVES = st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([1.0, "1", "None", b"1"])
TREES = st.recursive(LEAVES, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.sampled_from("ab"), x))


@given(st.lists(TREES, max_size=8))
def test_plain_data_has_the_same_hash_only_if_it_reads_the_same(trees):
    for a, b in itertools.combinations([*trees, *trees[:1]], 2):
        assert (parts(Holder(a)) == parts(Holder(b))) == (repr(a) == repr(b))


# Every branch here is one that no stored sample is likely to take, so that solving again would not show an edit.
FILES = {
    "rod.py": '''
import functools, logging, tempfile
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
import numpy as np
import tools
from tools import Wall
from lightning_dlrom.fields import Uniform
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.spaces import Space

LIMIT, LEVEL, CALLS = 0.1001, 7.0, []
log = logging.getLogger(__name__)

class Side(Enum):
    LEFT = 1

@dataclass
class Options:
    tags: frozenset = frozenset({"x", "y", "z"})

@functools.cache
def grid():
    return np.linspace(0, 1, 4)

def drag(u):
    return u[0] * LEVEL

class Rod(PythonProblem):
    """A rod."""
    gain = 1.25

    def __init__(self):
        self.side, self.options, self._bias, self.cut = Side.LEFT, Options(), 0.5, 3.5
        self.scratch, self.noise = tempfile.mkdtemp(), None
        self.calls = 0
        self._memo = {}

    def law(self):
        return {"a": Uniform(0, 1), "b": Uniform(0, 1)}

    def output_space(self):
        return Space.grid(4)

    def solve(self, a, b):
        """Solve it."""
        import late
        self.calls += 1
        CALLS.append(a)
        self._memo[a] = b
        log.debug("solving")
        result = a * grid() + b  # a comment
        if 0.1 < a < LIMIT and "q" not in {"r", "s", "t"}:
            return self.rare() + late.extra() + tools.response(b) + Wall().heat() + self._bias
        return result

    def rare(self):
        return self.gain * np.loadtxt(Path(__file__).parent / "rare.txt")

    def plot(self):
        return "red"

    def quantities(self):
        return {"drag": drag, "high": lambda u: u.max() > self.cut}

if __name__ == "__main__":
    from lightning_dlrom.problems.identity.code import UserCode
    from lightning_dlrom.problems.identity.fingerprint import fingerprint
    from lightning_dlrom.problems.worker import Recipe
    import pickle
    sent = Recipe.of(Rod(), 'embedded', None).problem
    del grid
    print(fingerprint(pickle.loads(sent), UserCode.of(Rod)).parts)
''',
    "tools.py": """
SLOPE = 2.0
def response(b, power=3):
    return SLOPE * b**power
def unused():
    return 11
class Wall:
    def heat(self):
        return 4.5
""",
    "late.py": "def extra():\n    return 6.5\n",
    "rare.txt": "1 2 3 4\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the files above, with edits, and imports them afresh."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def forget():
        for name in FILES:
            sys.modules.pop(Path(name).stem, None)

    def write(*edits, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        for name, text in FILES.items():
            for old, new in edits:
                text = text.replace(old, new)
            (folder / name).write_text(text)
        assert all(old in "".join(FILES.values()) for old, _ in edits)
        forget()
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("rod").Rod()

    yield write
    forget()


def module_of(problem, count=12, **options):
    return ProblemDataModule(problem, count, "cache", workers=InProcess(), **options)


def folder_of(problem, **options):
    return module_of(problem, **options).generate().folder


@pytest.fixture
def told(caplog, monkeypatch):
    """What the library logs, even after the command line has taken over its logger."""
    monkeypatch.setattr(logging.getLogger("lightning_dlrom"), "handlers", [caplog.handler])
    return caplog


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("0.1001", "0.1002", "LIMIT"),
        ("1.25", "1.5", "gain"),
        ("Options(), 0.5", "Options(), 0.6", "self._bias"),
        ("SLOPE = 2.0", "SLOPE = 3.0", "SLOPE"),
        ("power=3", "power=2", "response()"),
        ("4.5", "5.5", "Wall"),
        ("6.5", "7.5", "extra()"),
        ("+ self._bias", "- self._bias", "solve()"),
        ("1 2 3 4", "1 2 3 5", "the file rare.txt"),
        ('"a": Uniform(0, 1), "b"', '"b": Uniform(0, 1), "a"', "the order of the inputs"),
    ],
)
def test_an_edit_that_can_change_a_solve_starts_a_new_set_and_is_named(project, told, old, new, part):
    first = folder_of(project())
    assert folder_of(project((old, new))) != first
    assert f"new set: {part} changed" in told.text
    assert f"--data.adopt {first}" in told.text
    assert folder_of(project()) == first


def test_edits_that_cannot_change_a_solve_keep_the_set_and_cost_no_solves(project, tmp_path):
    first = folder_of(project())
    harmless = [
        ("a comment", "another\n\n"),
        ('"""Solve it."""', ""),
        ("A rod.", "A bar."),
        ("result", "u"),
        ("7.0", "8.0"),
        ("u[0] * LEVEL", "u[1] * LEVEL"),
        ("3.5", "4.25"),
        ('"high"', '"higher"'),
        ('"red"', '"blue"'),
        ("return 11", "return 12"),
        ("    import pickle", "    import pickle, os"),
    ]
    data = module_of(project(*harmless, folder=tmp_path / "copy"))
    assert (data.generate().folder, data.n_solves) == (first, 0)
    data.problem.solve(0.5, 0.5)
    assert data.generate().folder == first
    assert folder_of(project(("1 2 3 4", "1 2 3 5"), folder=tmp_path / "copy")) != first


def test_the_parts_are_the_same_for_a_script_and_under_another_hash_seed(project, tmp_path):
    ours = parts(project())
    assert command("rod.py", env={"PYTHONHASHSEED": "7", "TMPDIR": str(tmp_path)}).stdout.strip() == str(ours)


def test_members_that_are_looked_up_by_a_computed_name_count(project):
    computed = ("self.rare()", 'getattr(self, "ra" + str(self.side))()')
    assert parts(project(computed)) != parts(project(computed, ("1.25", "1.5")))


class Reader(Holder):
    def solve(self, a):
        with Path("solves.txt").open("a") as log:
            log.write("one more\n")
        np.save("scratch.npy", np.full(4, a))
        return np.load("scratch.npy") * (self._value() if a > 0.5 else 1.0)


def read_text():
    return float(Path("".join(["k", "-table"])).read_text())


def read_code():
    spec = importlib.util.spec_from_file_location("by_path", "by_path.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.K


def read_program():
    return float(subprocess.run(["table-tool"], capture_output=True, check=True).stdout)


def read_folder():
    return sum(float(path.read_text()) for path in Path("tables").iterdir())


def read_hdf5(number=3):
    with h5py.File(f"table{number}.h5") as file:
        return file["k"][()]


def write_hdf5(k):
    with h5py.File("table3.h5", "w") as file:
        file["k"] = k


@pytest.mark.parametrize(
    ("read", "write"),
    [
        (read_text, lambda k: Path("k-table").write_text(str(k))),
        (read_folder, lambda k: Path(f"tables/{k}").write_text(str(k))),
        (read_code, lambda k: Path("by_path.py").write_text(f"K = {k}" + k * " ")),
        (read_hdf5, write_hdf5),
    ],
)
def test_files_that_a_solver_reads_count_and_those_that_it_writes_do_not(read, write):
    Path("tables").mkdir()
    write(2)
    first = folder_of(Reader(read))
    write(2)
    data = module_of(Reader(read), 20)
    assert (data.generate().folder, data.n_solves) == (first, 8)
    write(3)
    store = module_of(Reader(read)).generate()
    a, u = (store.read(key, store.indices) for key in ("inputs", "outputs"))
    assert store.folder != first
    assert u[:, :1] == pytest.approx(a * np.where(a > 0.5, read(), 1.0))


def test_a_program_on_the_path_counts_by_its_content(monkeypatch, tmp_path, told):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    (tool := tmp_path / "bin/table-tool").parent.mkdir()
    tool.touch(0o755)
    for text in ("echo 2", "test -e rare && echo 3 || echo 2"):
        tool.write_text(f"#!/bin/sh\n{text}\n")
        folder_of(Reader(read_program))
    assert "the file table-tool changed" in told.text


def test_a_table_that_is_edited_during_the_solves_spoils_the_set():
    Path("k-table").write_text("2")
    data = module_of(Reader(read_text), 40)
    with data.solver() as pool:
        pool(np.ones((1, 1)))
        Path("k-table").write_text("30")
        with pytest.raises(SolverError, match="k-table was edited during the solves"):
            data.generate()
    (spoilt,) = Path("cache").resolve().glob("*/set.h5")
    for text in ("2", "30"):
        Path("k-table").write_text(text)
        assert folder_of(Reader(read_text)) != spoilt.parent


class Tuned(Holder):
    @cached_property
    def factor(self):
        return self._value

    def solve(self, a):
        Path(os.environ.get("ROD_LOG", os.devnull)).write_text("solving")
        return np.full(4, self.factor * (float(os.environ.get("ROD_GAIN", 1)) if a < 1e-3 else a))


def test_environment_variables_count_unless_they_name_a_log(monkeypatch, told):
    monkeypatch.setenv("ROD_LOG", "first.txt")
    first = folder_of(Tuned(1.0))
    monkeypatch.setenv("ROD_LOG", "second.txt")
    data = module_of(Tuned(1.0))
    assert (data.generate().folder, data.n_solves) == (first, 0)
    monkeypatch.setenv("ROD_GAIN", "2")
    assert folder_of(Tuned(1.0)) != first
    assert "$ROD_GAIN changed" in told.text


def test_a_value_cached_by_hand_neither_splits_a_set_nor_spoils_one():
    first, warm = folder_of(Tuned(1.0)), Tuned(1.0)
    warm.solve(0.5)
    assert folder_of(warm) == first
    warm._value = 2.0  # Its cached factor is now out of date.
    assert folder_of(warm) != folder_of(Tuned(2.0))


class Outside(Holder):
    def solve(self, a):
        k = float(subprocess.run(["sh", "program"], capture_output=True, check=True).stdout)
        return k * (1 + a) * (1 + self._value * np.random.default_rng().normal(size=4))


@pytest.mark.parametrize("noise", [0.0, 1e-8, 1e-3])
def test_an_outside_program_is_checked_by_solving_as_far_as_it_repeats(noise):
    Path("program").write_text("cat unseen")
    Path("unseen").write_text("2")
    first, data = folder_of(Outside(noise)), module_of(Outside(noise))
    assert data.generate().folder == first
    assert 0 < data.n_solves <= (4 if noise < 1e-7 else 16)
    Path("unseen").write_text("2.2")
    assert folder_of(Outside(noise)) != first


@pytest.mark.parametrize("shape", [(1,), (50,)], ids=["one factor", "each value"])
@pytest.mark.parametrize("count", [1, 4])
def test_noise_is_seldom_taken_for_a_change_nor_a_clear_change_for_noise(shape, count):
    rng, truth = np.random.default_rng(0), np.ones((count, 50))

    def attempt(inputs):
        return truth * (1 + 1e-3 * rng.normal(size=(count, *shape))), {}

    pool = SimpleNamespace(attempt=attempt, output_space=Space.grid(50))
    change = 1.1 if shape == (1,) else 1.01
    assert all(reproduces(pool, truth, attempt(truth)[0]) for _ in range(200))
    assert not any(reproduces(pool, truth, change * attempt(truth)[0]) for _ in range(200))


class Odd(Holder):
    def law(self):
        return Normal()

    def symmetries(self):
        return [SignFlip()]

    def solve(self, a):
        return a * np.arange(1, 5) + self._value + 1e-4 * np.random.default_rng().normal(size=4)


def test_a_noisy_solver_keeps_its_set_and_its_symmetry_without_further_solves():
    assert len(module_of(Odd(0.0)).load().inputs.symmetries) == 1
    again = module_of(Odd(0.0))
    assert (len(again.load().inputs.symmetries), again.n_solves) == (1, 0)
    assert not module_of(Odd(0.5)).load().inputs.symmetries


def surrogate_of(data):
    """All that `check` looks at."""
    snapshots = data.load()
    spaces = {"input_space": snapshots.inputs.space, "output_space": snapshots.outputs.space}
    return SimpleNamespace(info={"origin": snapshots.origin}, **spaces)


def test_a_surrogate_has_the_identity_of_its_set_and_adoption_lasts(project):
    folder, edit = folder_of(project()), ("1 2 3 4", "1 2 3 4 # kelvin")
    rom = surrogate_of(ArrayDataModule(snapshots=folder))
    assert module_of(project()).check(rom) == 0
    with pytest.raises(InputError, match=rf"another PDE: the file rare\.txt changed.*--data\.adopt {folder}"):
        module_of(project(edit)).check(rom)
    assert module_of(project(edit), adopt="surrogate.pt").check(rom) > 0
    assert module_of(project(edit), adopt=folder).check(rom) > 0
    assert module_of(project(edit)).check(rom) == 0
    assert folder_of(project(edit), count=20) == folder
    assert folder_of(project(("1 2 3 4", "5 2 3 4"))) != folder


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (("a * grid()", "2 * a * grid()"), {}, "other solutions"),
        (('"a": Uniform(0, 1)', '"a": Uniform(0, 2)'), {}, "another law"),
        (("A rod.", ""), {"seed": 1}, "another seed"),
    ],
)
def test_a_set_that_is_clearly_another_cannot_be_adopted(project, edit, options, message):
    folder = folder_of(project())
    with pytest.raises(InputError, match=message):
        folder_of(project(edit), adopt=folder, **options)


class Gappy(Holder):
    """The problem of the stored sets below."""

    def solve(self, a):
        return np.arange(4) * (a if a < 0.8 else np.nan)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_sets_of_each_version_open_and_own_up_to_their_failures(version):
    folder = ROOT / "tests/fixtures" / version / "failures"
    with pytest.raises(SolverError, match=r"solves .* failed(.|\n)*mu = 0\.[89](.|\n)*skip_failed"):
        ArrayDataModule(snapshots=folder).load()
    snapshots = ArrayDataModule(snapshots=folder, skip_failed=True).load()
    assert snapshots.outputs.rows == pytest.approx(snapshots.inputs.rows * np.arange(4))
    assert len(snapshots.inputs.rows) + snapshots.origin["n_failed"] == 20
    assert len(snapshots.failed_inputs) == snapshots.origin["n_failed"] > 0
    assert snapshots.failed_inputs.min() >= 0.8
    assert snapshots.sampler()(torch.zeros(1, 1).double()).item() == 0.5


def test_a_set_of_version_1_is_adopted_and_its_surrogates_pass_by_their_witnesses(told):
    old = Path(shutil.copytree(ROOT / "tests/fixtures/v1/failures", "cache/gappy-old-1")).resolve()
    elsewhere = Path(shutil.copytree(old, "elsewhere")).resolve()
    rom = surrogate_of(ArrayDataModule(snapshots=old, skip_failed=True))
    rom.info["origin"] = {key: rom.info["origin"][key] for key in ("law", "witness")}
    assert module_of(Gappy()).check(rom) > 0
    with pytest.raises(InputError, match="another PDE"):
        module_of(Holder()).check(rom)

    assert folder_of(Gappy(), skip_failed=True) != old
    assert f"--data.adopt {old}" in told.text
    assert folder_of(Gappy(), skip_failed=True, adopt=elsewhere).resolve() == elsewhere
    assert folder_of(Gappy(), skip_failed=True, count=30).resolve() == elsewhere
