"""Files, programs, variables and noise that reach a solver from outside its code."""

import importlib.util
import os
import subprocess
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from lightning_dlrom.data.repeatability import reproduces
from lightning_dlrom.errors import SolverError
from lightning_dlrom.fields import Normal
from lightning_dlrom.problems import SignFlip
from lightning_dlrom.spaces import Space
from tests.test_identity import Holder, folder_of, module_of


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
