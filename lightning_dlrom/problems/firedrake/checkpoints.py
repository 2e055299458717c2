"""Snapshots from Firedrake's own checkpoint files."""

from pathlib import Path

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems.firedrake.spaces import Layout
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Space


def load_series(path: Path, mesh_name: str, name: str) -> tuple[Array, Space]:
    """All states that were saved with `save_function(f, idx=i)`, by increasing index, and their space."""
    with fd.CheckpointFile(str(path), "r", comm=fd.COMM_SELF) as file:
        mesh = file.load_mesh(mesh_name)
        indices = sorted(int(i) for i in file.get_timestepping_history(mesh, name).get("index", []))
        if not indices:
            raise InputError(f"{path} holds one state of {name!r}. Save snapshot i with save_function(f, idx=i).")
        layout = Layout(file.load_function(mesh, name, idx=indices[0]).function_space())
        rows = np.stack([layout.read(file.load_function(mesh, name, idx=index)) for index in indices])
    return rows.reshape(len(rows), *layout.space.shape), layout.space
