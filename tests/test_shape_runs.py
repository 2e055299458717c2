"""What a run reports and predicts of shapes, derived outputs and times."""

from pathlib import Path

import numpy as np
import pytest
import pyvista as pv
import scipy.io

from lightning_dlrom import load
from lightning_dlrom.spaces import POINTS, Space
from tests.helpers import cli, read_json
from tests.mesh_files import MU
from tests.test_shape_files import AREAS, CELLS, SHAPES, VERTICES, U, write_cases

FIT = "fit --run_dir run --trainer.max_steps 30 --model.latent_dim 4 --data.test_fraction 0.2"
PREDICT = "predict --surrogate run/surrogate.pt"


def test_errors_and_predictions_are_on_each_samples_shape():
    write_cases("out", SHAPES[:20], U[:20])
    write_cases("test", SHAPES[20:], U[20:])
    np.savez("mu.npz", train=MU[:20], test=MU[20:])
    cli(f"{FIT} --data.inputs mu.npz:train --data.outputs out --data.test_inputs mu.npz:test --data.test_outputs test")
    rom, metrics = load("run/surrogate.pt"), read_json("run/metrics.json")
    value, points = rom(MU[20:], check=False), rom.derived[POINTS](MU[20:], check=False)
    errors = [Space.p1(x, CELLS).norm(e[None]) for x, e in zip(SHAPES[20:], value - U[20:], strict=True)]
    assert metrics["errors"]["rom"]["mean"] == pytest.approx(np.mean(errors), rel=1e-3)
    assert metrics["derived_errors"][POINTS]["centered"] < 0.05
    assert "own shape" in Path("run/report.html").read_text()
    cli("test --run_dir again --ckpt_path run/checkpoints/last.ckpt")
    assert read_json("again/metrics.json")["errors"]["rom"]["mean"] == pytest.approx(np.mean(errors), rel=1e-2)

    for suffix in ("vtu", "npy", "mat"):
        cli(f"{PREDICT} --inputs mu.npz:test --out p.{suffix}")
    assert pv.read("p_0001.vtu").points[:, :2] == pytest.approx(points[1])
    assert pv.read("p_0001.vtu")["T"] == pytest.approx(value[1])
    assert np.load("p_points.npy") == pytest.approx(points)
    assert scipy.io.loadmat("p.mat")[POINTS] == pytest.approx(points)
    cli("predict --run_dir held_out --ckpt_path run/checkpoints/last.ckpt --out q.npz")
    assert np.load("q.npz")[POINTS] == pytest.approx(points)

    Path("mine_points.npy").write_text("mine")
    with pytest.raises(SystemExit):
        cli(f"{PREDICT} --inputs mu.npz:test --out mine.npy")
    assert Path("mine_points.npy").read_text() == "mine"
    with pytest.raises(SystemExit):
        cli(f"{PREDICT} --inputs mu.npz:test --out p.npy --times 0.5")


def test_shapes_alone_are_the_input():
    write_cases()
    cli(f"{FIT} --data.outputs out")
    assert read_json("run/metrics.json")["errors"]["rom"]["relative"] < 0.02
    np.savez("xy.npz", x=SHAPES[..., 0], y=SHAPES[..., 1])
    for number, inputs in enumerate(["out", "xy.npz:x,y"]):
        cli(f"{PREDICT} --inputs {inputs} --out p{number}.vtu")
        grid = pv.read(f"p{number}_0005.vtu")
        assert grid.area == pytest.approx(AREAS[5])
        assert grid["T"] == pytest.approx(U[5], rel=0.05)


def test_a_trajectory_is_written_at_the_times_asked_for():
    write_cases()
    np.savez("a.npz", mu=MU, u=U[:, None] * (1 + np.arange(5.0))[:, None], x=SHAPES)
    cli(f"{FIT} --data.inputs a.npz:mu --data.outputs a.npz:u --data.points a.npz:x --data.mesh out/case_0.vtu")
    rom = load("run/surrogate.pt")
    states = rom(MU, check=False)
    between = np.stack([states[:, :2].mean(axis=1), states[:, 3]], axis=1)
    cli(f"{PREDICT} --inputs a.npz:mu --times [0.5,3] --out p.npz")
    written = np.load("p.npz")
    assert written["value"] == pytest.approx(between, rel=1e-3)
    assert written["times"].tolist() == [0.5, 3]
    assert written[POINTS].shape == (24, *VERTICES.shape)
    cli(f"{PREDICT} --inputs a.npz:mu --times 0.5 --out p.vtu")
    assert pv.read("p_0023.vtu")["u"] == pytest.approx(between[23, 0], rel=1e-3)
    assert not Path("p_0024.vtu").exists()
