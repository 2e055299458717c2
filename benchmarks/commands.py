"""Every subcommand on a tiny case and on a 3D unstructured mesh, from the command line and from Python.

Networks train for 200 steps, so that what is timed is all the other work.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
from scipy.spatial import Delaunay

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Matern
from lightning_dlrom.problems import FiredrakeProblem, fd
from lightning_dlrom.problems.firedrake.spaces import mesh_from_arrays


class Cube(FiredrakeProblem):
    """Darcy flow on a Delaunay mesh of a jittered grid in the unit cube."""

    def __init__(self, points: int = 4) -> None:
        self.points = points

    def mesh(self):
        grid = np.array(list(product(np.linspace(0, 1, self.points), repeat=3)))
        vertices = grid + np.random.default_rng(0).uniform(-0.3, 0.3, grid.shape) / self.points * (grid % 1 > 0)
        cells = Delaunay(vertices).simplices
        solid = np.abs(np.linalg.det(vertices[cells[:, 1:]] - vertices[cells[:, :1]])) > 1e-14
        return mesh_from_arrays(vertices, cells[solid])

    def law(self):
        return GaussianField(Matern(1.0, 0.25, 2.5))

    def residual(self, u, v, mu):
        return fd.exp(mu) * fd.inner(fd.grad(u), fd.grad(v)) * fd.dx(degree=2) - 10 * v * fd.dx

    def boundary_conditions(self, space):
        return [fd.DirichletBC(space, 0, "on_boundary")]


COMMANDS = {
    "generate": "",
    "advise": "",
    "fit": "--run_dir fit",
    "test": "--ckpt_path fit/checkpoints/last.ckpt",
    "predict": "--surrogate fit/surrogate.pt --inputs mu.npy --out u.npy",
    "export": "--surrogate fit/surrogate.pt",
    "study": "--latent_dims [2,4]",
    "compare": "",
    "uq": "--surrogate fit/surrogate.pt --n_solves 50",
    "invert": "--surrogate fit/surrogate.pt --observations seen.csv",
}


def timings(points: int, count: int, in_process: bool) -> list[float]:
    """Seconds for each subcommand, in a new folder and cache."""
    times = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        np.save("mu.npy", np.zeros((200, points**3)))
        Path("seen.csv").write_text("x,y,z,value,noise\n0.5,0.5,0.5,0.5,0.05\n0.3,0.6,0.4,0.4,0.05\n")
        shared = f"--problem.points {points} --data.n_snapshots {count} --data.cache_dir cache --trainer.max_steps 200"
        for name, options in COMMANDS.items():
            arguments, start = f"{name} {shared} {options}".split(), time.perf_counter()
            if in_process:
                with contextlib.redirect_stdout(io.StringIO()):
                    main(Cube, args=arguments)
            else:
                subprocess.run([sys.executable, __file__, *arguments], check=True, stdout=subprocess.DEVNULL)
            times.append(time.perf_counter() - start)
    return times


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Cube)
    else:
        from benchmarks.common import show

        cases = {"64 dofs": (4, 100), "4913 dofs": (17, 300)}
        columns = {
            f"{name}, {way}": timings(*case, way == "Python")
            for name, case in cases.items()
            for way in ("CLI", "Python")
        }
        show("commands", ["", *columns], [list(row) for row in zip(COMMANDS, *columns.values(), strict=True)])
