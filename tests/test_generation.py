import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from lightning_dlrom import ArrayDataModule, ProblemDataModule
from lightning_dlrom.fields import Exponential, GaussianField, Uniform
from lightning_dlrom.problems import PythonProblem, Reflection
from lightning_dlrom.spaces import Space
from recipes.darcy import Darcy
from tests.helpers import InProcess, cli, darcy_data, finish, read_json, start


def arrays(data):
    snapshots = data.load()
    return [side.take(np.arange(len(side.rows))) for side in (snapshots.inputs, snapshots.outputs)]


def chunks(cache):
    return {path: path.stat().st_mtime_ns for path in Path(cache).glob("*/samples-*.h5")}


def test_samples_do_not_depend_on_workers_or_on_how_the_set_grew():
    whole = arrays(darcy_data(n_snapshots=300, cache_dir="a", workers=2))
    darcy_data(n_snapshots=70, cache_dir="b").load()
    before = chunks("b")
    grown = arrays(darcy_data(n_snapshots=300, cache_dir="b", workers=1))
    assert all(np.array_equal(a, b) for a, b in zip(whole, grown, strict=True))
    assert before.items() < chunks("b").items()
    assert not np.allclose(arrays(darcy_data(n_snapshots=300, cache_dir="b", seed=1))[0], whole[0])


def test_another_mesh_or_law_gets_its_own_set_and_none_is_deleted():
    problems = [Darcy(4), Darcy(5), Darcy(4, Exponential()), Darcy(4, Exponential(2.0)), Darcy(4)]
    folders = [darcy_data(problem, 10, cache_dir="cache").generate().folder for problem in problems]
    assert len(set(folders)) == 4
    assert folders[0] == folders[-1]
    assert all(folder.exists() for folder in folders)


HELPER = """
import numpy as np
def kernel(x, y):
    return np.exp(-np.abs(x - y)[..., 0] / 1.0)  # a comment
def response(mu):
    return np.minimum(mu, 100.0) * 2
"""


class UsesHelper(PythonProblem):
    def law(self):
        return GaussianField(sys.modules["helper"].kernel)

    def output_space(self):
        return Space.grid(6)

    def solve(self, mu):
        return sys.modules["helper"].response(mu)


@pytest.mark.parametrize(
    ("old", "new", "reused"),
    [("a comment", "another", True), ("* 2", "* 2.001", False), ("/ 1.0", "/ 1.01", False), ("100.0", "2.9", False)],
)
def test_an_edit_to_an_imported_helper_is_noticed(old, new, reused, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folders = []
    for text in (HELPER, HELPER.replace(old, new)):
        (tmp_path / "helper.py").write_text(text)
        monkeypatch.delitem(sys.modules, "helper", raising=False)
        importlib.invalidate_caches()
        importlib.import_module("helper")
        folders.append(ProblemDataModule(UsesHelper(), 500, "cache", workers=InProcess()).generate().folder)
    assert (folders[0] == folders[1]) == reused


class Fragile(PythonProblem):
    def law(self):
        return Uniform(0, 1)

    def output_space(self):
        return Space.grid(5)

    def solve(self, a):
        if a > 0.95:
            raise ArithmeticError("no convergence")
        return np.arange(5) * (np.nan if a < 0.05 else a)


def test_failed_solves_are_named_and_the_others_kept(capsys):
    with pytest.raises(SystemExit) as exit:
        cli("generate --data.n_snapshots 100 --data.cache_dir cache", Fragile)
    message, stored = capsys.readouterr().err, chunks("cache")
    cli(
        "fit --run_dir run --data.n_snapshots 100 --data.cache_dir cache --data.skip_failed true --trainer.max_steps 5",
        Fragile,
    )
    store = ProblemDataModule(Fragile(), 100, "cache", workers=InProcess(), skip_failed=True).generate()
    failed, kept = np.setdiff1d(np.arange(100), store.indices), store.read("inputs", store.indices)
    assert exit.value.code == 1
    assert f"samples {', '.join(map(str, failed))}." in message
    assert len(failed) > 3
    assert ((kept >= 0.05) & (kept <= 0.95)).all()
    assert chunks("cache") == stored
    assert read_json("run/metrics.json")["failed_share"] == len(failed) / 100


def test_symmetries_are_checked_against_the_solver(darcy):
    class Wrong(Darcy):
        def symmetries(self):
            # A mirror of the nodes but not of the triangles, and a shift that fits neither.
            return [
                Reflection(lambda x: x[:, ::-1]),
                Reflection(lambda x: x * [-1, 1] + [1, 0]),
                Reflection(lambda x: x + 0.01),
            ]

    assert len(darcy.load().inputs.symmetries) == 3
    assert len(darcy_data(Wrong(8), 10).load().inputs.symmetries) == 1


def test_a_store_opens_without_its_recipe_and_streams(darcy, monkeypatch):
    monkeypatch.setattr("lightning_dlrom.data.store.IN_MEMORY_BYTES", 0)
    stored = ArrayDataModule(snapshots=darcy.generate().folder).load()
    assert not isinstance(stored.outputs.rows, np.ndarray)
    assert stored.identity == darcy.load().identity


COUNTING = """
import os, time
import numpy as np
from lightning_dlrom.cli import main
from lightning_dlrom.fields import Uniform
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.spaces import Space

class Counting(PythonProblem):
    def law(self):
        return {"a": Uniform(0, 1), "b": Uniform(0, 1)}
    def output_space(self):
        return Space.grid(12)
    def solve(self, a, b):
        with open("solves.log", "a") as log:
            log.write(f"{a!r}\\n")
        time.sleep(float(os.environ.get("PAUSE", 0.005)))
        return np.sin(a * np.arange(12) / 4 + b)

if __name__ == "__main__":
    main(Counting)
"""


def solved_once(count, repeats):
    """Whether each of `count` samples was solved, and at most `repeats` solves were spent on confirming the set."""
    lines = Path("solves.log").read_text().split()
    return len(set(lines)) == count and len(lines) <= count + repeats


def test_runs_started_together_solve_each_sample_once():
    Path("counting.py").write_text(COUNTING)
    runs = [
        start("counting.py generate --data.n_snapshots 300 --data.workers 1 --data.cache_dir cache") for _ in range(2)
    ]
    assert len({finish(run).stdout.split()[-1] for run in runs}) == 1
    assert solved_once(300, repeats=8)
