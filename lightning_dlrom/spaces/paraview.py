"""Samples as files for ParaView."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.spaces.cells import Cells
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.spaces.space import Array, Space

# By dimension: VTK's name for a cell, and our corners in its order.
_VTK_SIMPLICES = {1: ("line", [0, 1]), 2: ("triangle", [0, 1, 2]), 3: ("tetra", [0, 1, 2, 3])}
_VTK_BOXES = {2: ("quad", [0, 2, 3, 1]), 3: ("hexahedron", [0, 4, 6, 2, 1, 5, 7, 3])}


def write_vtu(path: str | Path, samples: Array, space: Space) -> list[Path]:
    """Write each field's values at the mesh's vertices, or in its cells if it is constant there.

    Several samples or times give numbered files, which ParaView opens as one series.
    """
    paths = series_paths(Path(path), np.size(samples) // space.size, space)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    for name, mesh in zip(paths, series_meshes(samples, space), strict=True):
        mesh.write(name, "vtu")
    return paths


def series_paths(path: Path, count: int, space: Space) -> list[Path]:
    """The files for `count` samples: one for each sample and time."""
    files = count * len(space.field().dofs)
    return [path] if files == 1 else [path.with_stem(f"{path.stem}_{number:04d}") for number in range(files)]


def series_meshes(samples: Array, space: Space) -> Iterator[Any]:
    """A meshio mesh with the values of each sample at each time."""
    import meshio

    fields = {name: field for name, field in space.fields.items() if field.nodes.shape[1]}
    shapes = Cells.of(next(iter(fields.values()), space.field()))
    kind, order = (_VTK_BOXES if shapes.boxes else _VTK_SIMPLICES)[shapes.dimension]
    corners = shapes.corners[:, order]
    dimension = corners.shape[2]
    vertices, cells = np.unique(corners.reshape(-1, dimension), axis=0, return_inverse=True)
    blocks = [(kind, cells.reshape(corners.shape[:2]))]
    matrices = {
        name: evaluation(f, corners.mean(axis=1) if f.degree == 0 else vertices)[0] for name, f in fields.items()
    }

    rows, times = np.reshape(samples, (-1, space.size)), len(space.field().dofs)
    for number in range(len(rows) * times):
        row, time = divmod(number, times)
        mesh = meshio.Mesh(np.pad(vertices, [(0, 0), (0, 3 - dimension)]), blocks)
        for name, field in fields.items():
            values = matrices[name] @ rows[row][field.dofs[time]].T
            values = {1: values[:, 0], 2: np.pad(values, [(0, 0), (0, 1)])}.get(values.shape[1], values)
            if field.degree == 0:
                mesh.cell_data[name] = [values]
            else:
                mesh.point_data[name] = values
        yield mesh
