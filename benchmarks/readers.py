"""The readers beside the bare libraries: CPU time on 1000 files and on one large file, and the growth of memory.

    python -m benchmarks.readers [--gigabytes 2] [--files 1000] [--only npy csv]

Each figure is the least of a few runs, each in a new process, on files in the page cache. Ours is `read` and a pass
over all samples as float64. The bare library reads the same values and checks nothing; it is timed both with the
conversion to float64 and without.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import bs4  # noqa: F401 (the reader of text imports it on first use, which is no part of reading)
import h5py
import netCDF4
import numpy as np
import pyvista

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.data.readers import read
from lightning_dlrom.data.readers.source import Samples

SIDE = 64
LARGE_SAMPLE = 2**17
TABLE_ROWS = 10**5
REPEATS = 3


def write_cases(folder: Path, kind: str, count: int) -> None:
    """A file for each case, or one file with a group for each."""
    grid = pyvista.ImageData(dimensions=(SIDE, SIDE, 1)).cast_to_unstructured_grid()
    for i, u in enumerate(np.random.default_rng(0).normal(size=(count, SIDE**2))):
        path = folder / ("all.h5" if kind == "groups" else f"case_{i}.{kind}")
        if kind == "npy":
            np.save(path, u)
        elif kind == "npz":
            np.savez(path, u=u)
        elif kind == "csv":
            np.savetxt(path, np.c_[grid.points[:, :2], u], "%.8g", ",", header="x,y,u", comments="")
        elif kind == "vtu":
            grid["u"] = u
            grid.save(path)
        else:
            with h5py.File(path, "a") as file:
                file[f"{i:04d}/u" if kind == "groups" else "u"] = u


def write_large(folder: Path, kind: str, gigabytes: float) -> None:
    """One file of float32 samples."""
    shape, path = (int(gigabytes * 2**30) // (4 * LARGE_SAMPLE), LARGE_SAMPLE), folder / f"all.{kind}"
    row = np.random.default_rng(0).normal(size=LARGE_SAMPLE).astype(np.float32)

    def fill(array: Any) -> None:
        for i in range(shape[0]):
            array[i] = row * (1 + i / shape[0])

    if kind == "npy":
        fill(np.lib.format.open_memmap(path, "w+", np.float32, shape))
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            fill(file.create_dataset("u", shape, np.float32))
    else:
        with netCDF4.Dataset(path, "w") as file:
            fill(
                file.createVariable("u", "f4", [file.createDimension(*axis) for axis in zip("nx", shape, strict=True)])
            )


def write_table(folder: Path, kind: str, count: int) -> None:
    """One table of eight parameters, with ids and the names of files if it is "labelled"."""
    rows = [",".join(f"{x:.8g}" for x in row) for row in np.random.default_rng(0).normal(size=(count, 8))]
    lines = ["a,b,c,d,e,f,g,h", *rows]
    if kind == "labelled":
        lines = [f"{lines[0]},case,file", *(f"{row},{i},job{i}.vtu" for i, row in enumerate(rows))]
    (folder / "all.txt").write_text("\n".join(lines))


def _bare_table(path: Path) -> Any:
    with path.open() as file:
        has_labels = "file" in file.readline()
        columns = [("parameters", float, 8), *[("case", object), ("file", object)] * has_labels]
        return np.loadtxt(file, columns, delimiter=",")["parameters"]


def _bare_hdf5(path: Path) -> Any:
    with h5py.File(path, "r") as file:
        return file["u"][()] if "u" in file else np.stack([file[f"{name}/u"][()] for name in file])


BARE: dict[str, Callable[[Path], Any]] = {
    ".npy": np.load,
    ".npz": lambda path: np.load(path)["u"],
    ".h5": _bare_hdf5,
    ".nc": lambda path: netCDF4.Dataset(path)["u"][:],
    ".csv": lambda path: np.loadtxt(path, delimiter=",", skiprows=1)[:, 2],
    ".txt": _bare_table,
    ".vtu": lambda path: pyvista.read(path)["u"],
}


def bare(folder: Path, dtype: type | None) -> float:
    """Seconds of the library alone."""
    start = time.process_time()
    arrays = [BARE[path.suffix](path) for path in sorted(folder.iterdir())]
    np.asarray(np.stack(arrays) if len(arrays) > 1 else arrays[0], dtype)
    return time.process_time() - start


def _spec(folder: Path) -> str:
    return f"{folder}" if any(path.suffix in (".npy", ".txt") for path in folder.iterdir()) else f"{folder}:u"


def ours(folder: Path) -> float:
    """Seconds of our reader."""
    spec, start = _spec(folder), time.process_time()
    samples = Samples([(read(spec, ""), 0)])
    for block in samples.blocks():
        samples[block]
    return time.process_time() - start


def memory(folder: Path) -> float:
    """The most megabytes by which a process grows while it reads, screens and splits the set."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    inputs = np.random.default_rng(0).uniform(size=(read(_spec(folder), "").shape[0], 2))
    ArrayDataModule(inputs, _spec(folder)).load()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """A call in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def report(title: str, write: Callable[..., None], kind: str, size: float) -> None:
    """Write some files, and print a row of the table."""
    with tempfile.TemporaryDirectory() as name:
        apart(write, Path(name), kind, size)
        folder = Path(name)
        runs = [[apart(bare, folder, None), apart(bare, folder, float), apart(ours, folder)] for _ in range(REPEATS)]
        megabytes = apart(memory, folder)
    as_stored, as_float64, seconds = np.min(runs, axis=0)
    ratios = f"{seconds / as_float64:.2f} | {seconds / as_stored:.2f}"
    print(f"| {title} | {as_float64:.2f} | {seconds:.2f} | {ratios} | {megabytes:.0f} |", flush=True)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[1, 2])
    parser.add_argument("--only", nargs="*", default=["npy", "npz", "h5", "groups", "nc", "csv", "vtu", "table"])
    options = parser.parse_args()
    print("| Files | Library (s) | Ours (s) | Ratio | Without float64 | Memory (MB) |\n|---|---|---|---|---|---|")
    for kind in options.only:
        if kind == "table":
            for labels in ("plain", "labelled"):
                report(f"{TABLE_ROWS} rows, {labels}", write_table, labels, TABLE_ROWS)
        elif options.files and kind != "nc":
            report(f"{options.files} × {kind}", write_cases, kind, options.files)
        for gigabytes in options.gigabytes if kind in ("npy", "h5", "nc") else ():
            report(f"{gigabytes:g} GB {kind}", write_large, kind, gigabytes)


if __name__ == "__main__":
    main()
