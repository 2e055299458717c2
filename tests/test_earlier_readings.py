"""A checkpoint of release 0.3 finds its snapshots again in files that are now read in another way."""

from pathlib import Path

import meshio
import numpy as np
import pytest

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.errors import InputError
from tests.helpers import ROOT, read_json
from tests.mesh_files import MU, quads, smooth

SETS = {
    "points beside cells": {"inputs": "mu.csv", "outputs": "both:p"},
    "decimal names": {"inputs": "mu.csv", "outputs": "named"},
    "an id as an input": {"inputs": "ids.csv", "outputs": "u.npy"},
    "a fill value": {"inputs": "mu.csv", "outputs": "filled.npy"},
    "a flat vector input": {"inputs": "flat.npy", "outputs": "u.npy", "mesh": "both/u_0.vtu"},
}


def write_files():
    points, cells = quads(7)
    u, in_cells = smooth(points), smooth(points[cells].mean(axis=1))
    np.savetxt("mu.csv", MU, delimiter=",", header="a,b", comments="")
    np.savetxt("ids.csv", np.c_[MU, range(len(MU))], "%g", ",", header="a,b,run", comments="")
    np.save("u.npy", u)
    np.save("filled.npy", np.where(np.arange(len(points)) // 4 == 5, -9999, u))
    np.save("flat.npy", np.stack([u, u**2], axis=-1).reshape(len(u), -1))
    for folder in ("both", "named"):
        Path(folder).mkdir()
    for i in range(len(MU)):
        meshio.Mesh(points, [("quad", cells)], {"p": u[i]}, {"p": [in_cells[i]]}).write(f"both/u_{i}.vtu")
        meshio.Mesh(points, [("quad", cells)], {"p": u[i]}).write(f"named/nu_{i / 8}.vtu")


@pytest.mark.parametrize("name", SETS)
def test_a_set_is_read_as_it_was_for_its_checkpoint(name):
    write_files()
    # What release 0.3 put into its checkpoints for these files.
    identity = read_json(ROOT / "tests/fixtures/v3/identities.json")[name]
    with pytest.raises(InputError):
        ArrayDataModule(**SETS[name]).load().checked_against(identity)
    assert ArrayDataModule(**SETS[name]).load_as(identity).identity["spaces"] == identity["spaces"]
    with pytest.raises(InputError):
        ArrayDataModule(**SETS[name], seed=1).load_as(identity)
