"""A cached set serves exactly the solvers that would give its solutions."""

import importlib.util
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_dlrom import ArrayDataModule, ProblemDataModule
from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import Uniform
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.problems.identity.code import UserCode
from lightning_dlrom.problems.identity.fingerprint import fingerprint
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
