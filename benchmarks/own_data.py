"""Defaults on other projects' snapshot sets, and against `compare` and EZyRB on small parametric sets."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import errors_of, ranking_of, show, timed_fit
from benchmarks.peers import FNO_SETTINGS, ezyrb_rbf, fno
from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.problems.embedded import Diffusion
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.surrogate import Surrogate

COMPARED = ["fit %", "`compare` keeps", "its %", "fit / that"]


def compared(data: ArrayDataModule) -> list[Any]:
    """From `compare` with all defaults: the default fit's error, the method kept and its error, and their ratio."""
    torch.manual_seed(0)
    ranking = ranking_of(DLROM(), data)[1]
    errors = {row["method"]: 100 * row["test"]["relative"] for row in ranking}
    kept = ranking[0]["method"]
    return [errors["DL-ROM"], kept, errors[kept], errors["DL-ROM"] / errors[kept]]


def relative(predict, data: ArrayDataModule, split="test") -> float:
    """In per cent."""
    shape = data.load().inputs.space.shape
    function = (lambda mu: predict(mu.reshape(-1, *shape), check=False)) if isinstance(predict, Surrogate) else predict
    return 100 * errors_of(function, data.load(), split)["relative"]


def darcy(folder: Path) -> None:
    """neuraloperator's Darcy set, beside its FNO at equal time."""
    files = [
        f"{folder}/neuraloperator/darcy_{name}.pt:{key}" for name in ("train_16", "test_16", "test_32") for key in "xy"
    ]
    torch.manual_seed(0)
    data, model = ArrayDataModule(*files[:4]), DLROM()
    seconds = timed_fit(model, data)
    rom = model.surrogate()
    peer = min(
        (fno(data.load(), seconds, **setting) for setting in FNO_SETTINGS), key=lambda p: relative(p, data, "val")
    )
    fine = ArrayDataModule(*files[4:], *files[4:], groups="none")
    # The coarse samples are every other point of the fine ones, which therefore reach 1/30 beyond them.
    grid = Space.grid(32, 32)
    grid.field().nodes[:] *= 31 / 30
    rows = [
        [f"DL-ROM, n = {rom.latent_dim}", seconds, relative(rom, data), relative(rom.on(grid, grid), fine)],
        ["FNO", seconds, relative(peer, data), None],
        ["POD-RBF", None, relative(ezyrb_rbf(data.load(), 0, rank=128, kernel="thin_plate_spline"), data), None],
    ]
    show("darcy16", ["", "seconds", "16² %", "32² %"], rows)


def pina(folder: Path) -> None:
    """PINA's advection and holed Poisson sets."""
    advection = [
        f"{folder}/pina/advection_{side}_{part}.pt" for part in ("training", "testing") for side in ("input", "output")
    ]
    holed = [f"{folder}/pina/holed_poisson.pt:{key}" for key in ("mu", "u")]
    rows = []
    for name, data in {
        "advection": ArrayDataModule(*advection),
        "holed Poisson": ArrayDataModule(*holed, test_fraction=0.7),
    }.items():
        rows.append([name, data.load().count("train") + data.load().count("val"), *compared(data)])
    show("pina", ["", "snapshots", *COMPARED], rows)


def thermal_block(mu: Array) -> Array:
    """One conductivity from 0.1 to 1 for each parameter, in blocks."""
    diffusion, across = Diffusion(24), int(np.ceil(mu.shape[1] ** 0.5))
    cell = (
        (diffusion.space.coordinates[diffusion.mesh.t.T].mean(axis=1) * across).astype(int) @ [1, across] % mu.shape[1]
    )
    return np.array([diffusion.solve(0.1 + 0.9 * row[cell], diffusion.space.gram.sum(axis=1)) for row in mu])


def pulse(mu: Array) -> Array:
    """A Gaussian whose position, and with more parameters width and height, vary."""
    position, width, height = np.pad(mu, [(0, 0), (0, 3 - mu.shape[1])]).T[..., None]
    return (1 + height) * np.exp(-(((np.linspace(0, 1, 300) - 0.2 - 0.6 * position) / (0.05 + 0.1 * width)) ** 2))


def oscillator(mu: Array) -> Array:
    """A damped oscillation, by frequency, damping, phase, amplitude and drift."""
    (frequency, damping, phase, amplitude, drift), t = mu.T[..., None], np.linspace(0, 1, 400)
    return (1 + amplitude) * np.exp(-3 * damping * t) * np.cos((8 + 6 * frequency) * t + phase) + drift * t


SETS = [
    (pulse, 1, 50),
    (thermal_block, 2, 50),
    (pulse, 3, 150),
    (thermal_block, 4, 100),
    (oscillator, 5, 300),
    (thermal_block, 9, 200),
    (thermal_block, 12, 500),
]


def parametric(folder: Path) -> None:
    """Generated sets, each with 200 further snapshots to test on. POD-RBF's kernel is chosen on validation."""
    rows = []
    for function, parameters, count in SETS:
        mu = np.random.default_rng(count).uniform(size=(count + 200, parameters))
        u = function(mu)
        data = ArrayDataModule(mu[:count], u[:count], mu[count:], u[count:])
        ours, snapshots = compared(data), data.load()
        settings = [
            {"kernel": k, "epsilon": e}
            for k in ("thin_plate_spline", "cubic", "gaussian")
            for e in ([0.3, 1, 3] if k == "gaussian" else [1])
        ]
        best = min(settings, key=lambda setting: relative(ezyrb_rbf(snapshots, 0, **setting), data, "val"))
        # The peer's final fit gets every snapshot that is not for the test.
        snapshots.inputs.splits["train"] = np.arange(count)
        default, tuned = (relative(ezyrb_rbf(snapshots, 0, **setting), data) for setting in ({}, best))
        rows.append([function.__name__, parameters, count, *ours, default, tuned])
    show("parametric", ["", "p", "snapshots", *COMPARED, "POD-RBF %", "tuned %"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["darcy", "pina", "parametric"])
    parser.add_argument("folder", type=Path, nargs="?", help="holds neuraloperator/ and pina/ with their data files")
    arguments = parser.parse_args()
    {"darcy": darcy, "pina": pina, "parametric": parametric}[arguments.part](arguments.folder)
