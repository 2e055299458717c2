"""What a run says of several fields, and what it can write of them."""

import re

import meshio
import numpy as np
import pytest

from lightning_dlrom import ArrayDataModule, load
from lightning_dlrom.assessment.summary import Summary
from lightning_dlrom.report.sections import error_section
from lightning_dlrom.spaces.meshes import unit_square
from tests.helpers import cli, darcy_data, read_json
from tests.test_variables import CELLS, MU, VERTICES, channels, flat, on_mesh, variable


def summary_of(u, factors, **options):
    """The summary of a surrogate that is off by a factor at each dof, and of an autoencoder that is off by 0.1%."""
    maps = {"autoencoder": lambda mu, u: 1.001 * u, "rom": lambda mu, u: u * np.ravel(factors)}
    return Summary(ArrayDataModule(MU, u, **options).load(), "test", 2, maps)


def text_of(summary):
    return "\n".join(map(str, error_section(summary).parts))


def test_the_report_shows_the_worst_of_many_fields():
    u = channels(10.0 ** (3 * (np.arange(20) % 3)), 40)
    summary = summary_of(u, np.broadcast_to(np.where(np.arange(20) == 18, 1.5, 1.001), (40, 20)))
    assert summary.errors["rom"]["normalized"] == pytest.approx(0.5)
    assert summary.field_errors["channel 2"]["normalized"] == pytest.approx(0.001)
    assert summary.bottleneck == "reduced map"
    rows = [line.split() for line in text_of(summary).splitlines() if line.startswith("channel")]
    assert len(rows) == 16
    assert (rows[0][1], rows[0][4]) == ("18", "50%")


def test_small_values_that_share_a_field_with_large_ones_are_reported():
    u = flat(1e5 * variable(0, 300), variable(1, 100))
    factors = np.repeat([1.0001, 1.4], [300, 100])
    summary = summary_of(u, factors, output_fields="one")
    assert summary.errors["rom"]["normalized"] < 2e-4
    assert (summary.small_values.share, summary.small_values.error) == pytest.approx((0.25, 0.4))
    assert "25% of the values, which are small and typically off by 40%" in text_of(summary)
    assert summary_of(u, factors).small_values is None
    assert summary_of(u, 1.01, output_fields="one").small_values is None


@pytest.mark.parametrize("axis", [1, -1])
def test_fields_on_a_mesh_are_written_and_moved_to_another(axis, capsys):
    u = on_mesh([1e5, 1, 1, 1, 0], axis=axis)
    meshio.write_points_cells("mesh.vtk", np.pad(VERTICES, [(0, 0), (0, 1)]), [("triangle", CELLS)])
    np.savez("a.npz", mu=MU, u=u, one=MU[0])
    cli("fit --run_dir run --data.inputs a.npz:mu --data.outputs a.npz:u --data.mesh mesh.vtk --trainer.max_steps 3")
    assert "worst of 5 fields" in capsys.readouterr().out
    cli("predict --surrogate run/surrogate.pt --inputs a.npz:one --out u.vtu")
    rom = load("run/surrogate.pt")
    predicted = np.moveaxis(rom(MU[:1], check=False), axis, -1)[0]
    assert meshio.read("u.vtu").point_data["channel 1"] == pytest.approx(predicted[:, 1], abs=1e-6)
    vertices, cells = unit_square(4)
    meshio.write_points_cells("coarse.vtk", np.pad(vertices, [(0, 0), (0, 1)]), [("triangle", cells)])
    coarse = channels([1e5, 1, 1, 1, 0], points=vertices)
    space = ArrayDataModule(MU, coarse, mesh="coarse.vtk").load().outputs.space
    moved = rom.on(outputs=space)(MU[:1], check=False)[0]
    assert moved == pytest.approx(predicted.reshape(9, 9, 5)[::2, ::2].reshape(25, 5), rel=1e-5, abs=1e-5)


def test_an_offset_does_not_hide_the_error_in_the_progress_bar(capsys):
    u = channels([1, 1], 9, 9) + np.array([101_325, 0])
    np.savez("a.npz", mu=MU, u=u)
    cli("fit --run_dir run --data.inputs a.npz:mu --data.outputs a.npz:u --model.latent_dim 1 --trainer.max_steps 200")
    shown = float(re.findall(r"validation error (\S+)%", capsys.readouterr().err)[-1]) / 100
    assert shown == pytest.approx(read_json("run/metrics.json")["errors"]["rom"]["centered"], rel=0.5)


def test_sets_are_read_as_checkpoints_of_format_2_expect():
    """The expected values were computed by the release that wrote that format."""
    x, cases = np.linspace(0, 1, 30), np.random.default_rng(0).uniform(size=(40, 2))
    mu = np.c_[np.repeat(cases, 3, axis=0), np.tile([0, 0.5, 1], 40)]
    waves = [np.sin(x * i * mu[:, :1] + mu[:, 1:2] + mu[:, 2:]) for i in range(1, 6)]
    u = np.stack(waves, axis=-1) * [1e5, 1, 1, 1, 1]
    u[7] = 0
    data = ArrayDataModule(mu, u, skip_failed=True)
    assert data.load().identity["train"] != "34ee34b17ee70c2d"
    data.read_as_checkpoint_2()
    identity = data.load().identity
    assert (identity["train"], identity["spaces"]) == ("34ee34b17ee70c2d", ["729d861ce6537aef", "38fb0cc147c9e878"])

    generated = darcy_data()
    generated.read_as_checkpoint_2()
    splits = generated.split(np.delete(np.arange(70), [5, 21]))
    held_out = [splits[name].tolist() for name in ("test", "val", "calibration")]
    assert held_out == [[1, 10, 29, 39, 49, 59], [2, 20, 40, 60], [5, 24, 44, 64]]
