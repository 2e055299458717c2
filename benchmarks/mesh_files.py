"""The CPU time of reading 1000 steps from mesh files, over that of the bare library: `-m benchmarks.mesh_files`."""

import contextlib
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import meshio
import numpy as np
import pyvista as pv

from lightning_dlrom.data.readers.meshes import read_mesh_file
from lightning_dlrom.spaces.meshes import unit_square

FILES = [Path(f"u_{step}.vtu") for step in range(1000)]


def write(cells: int) -> None:
    """The same steps as .vtu files, as a .pvd of those, and as XDMF."""
    vertices, triangles = unit_square(cells)
    grid = pv.UnstructuredGrid({pv.CellType.TRIANGLE: triangles}, np.pad(vertices, [(0, 0), (0, 1)]))
    with meshio.xdmf.TimeSeriesWriter("u.xdmf") as series:
        series.write_points_cells(vertices, [("triangle", triangles)])
        for step, path in enumerate(FILES):
            grid["u"] = values = np.sin(vertices @ [3.0, step / len(FILES)])
            grid.save(path)
            series.write_data(step, point_data={"u": values})
    entries = "".join(f'<DataSet timestep="{step}" file="{path}"/>' for step, path in enumerate(FILES))
    Path("u.pvd").write_text(f'<VTKFile type="Collection"><Collection>{entries}</Collection></VTKFile>')


def seconds(work: Callable[[], object]) -> float:
    """The best of three runs."""
    return min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))


def each_file() -> object:
    """As for one file a case."""
    first = read_mesh_file(FILES[0], None, "first")
    return [read_mesh_file(path, None, "case", first) for path in FILES[1:]]


def bare_xdmf() -> object:
    """All steps through meshio."""
    with meshio.xdmf.TimeSeriesReader("u.xdmf") as series:
        series.read_points_cells()
        return np.array([series.read_data(step)[1]["u"] for step in range(len(FILES))])


def main() -> None:
    """Print the ratios for a small mesh and a larger one."""
    for cells in (8, 64):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write(cells)
            bare_vtu = seconds(lambda: np.array([pv.read(path)["u"] for path in FILES]))
            pvd = seconds(lambda: read_mesh_file(Path("u.pvd"), None, "u")) / bare_vtu
            xdmf = seconds(lambda: read_mesh_file(Path("u.xdmf"), None, "u")) / seconds(bare_xdmf)
            print(
                f"{(cells + 1) ** 2} points: .pvd {pvd:.2f}, .vtu {seconds(each_file) / bare_vtu:.2f}, .xdmf {xdmf:.2f}"
            )


if __name__ == "__main__":
    main()
