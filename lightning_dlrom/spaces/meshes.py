"""Meshes as arrays, and the files that hold them (through meshio)."""

import contextlib
import io
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.space import Array, Field, Indices, Space, sorted_order

# How each kind of cell splits into simplices, by its corners. Highest dimension first.
_SPLITS: list[dict[str, list[list[int]]]] = [
    {
        "tetra": [[0, 1, 2, 3]],
        "hexahedron": [[0, 1, 2, 6], [0, 2, 3, 6], [0, 3, 7, 6], [0, 7, 4, 6], [0, 4, 5, 6], [0, 5, 1, 6]],
        "wedge": [[0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]],
        "pyramid": [[0, 1, 2, 4], [0, 2, 3, 4]],
        "tetra10": [
            *([0, 4, 6, 7], [1, 4, 5, 8], [2, 5, 6, 9], [3, 7, 8, 9]),
            *([4, 5, 6, 8], [4, 6, 7, 8], [6, 7, 8, 9], [5, 6, 8, 9]),
        ],
    },
    {
        "triangle": [[0, 1, 2]],
        "quad": [[0, 1, 2], [0, 2, 3]],
        "triangle6": [[0, 3, 5], [1, 4, 3], [2, 5, 4], [3, 4, 5]],
    },
    {"line": [[0, 1]], "line3": [[0, 2], [2, 1]]},
]


def unit_square(cells: int) -> tuple[Array, Indices]:
    """Vertices and triangles of Firedrake's `UnitSquareMesh(cells, cells)`, in sorted order."""
    axis = np.linspace(0, 1, cells + 1)
    vertices = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
    index = np.arange(len(vertices)).reshape(cells + 1, cells + 1)
    a, b, c, d = index[:-1, :-1], index[1:, :-1], index[:-1, 1:], index[1:, 1:]
    return vertices, np.stack([a, b, c, b, d, c], axis=-1).reshape(-1, 3)


def in_sorted_order(vertices: Array, cells: Indices) -> tuple[Array, Indices]:
    """The same mesh without unused vertices, numbered by their coordinates."""
    used = np.unique(cells)
    order = used[sorted_order(vertices[used])]
    number = np.zeros(len(vertices), np.int64)
    number[order] = np.arange(len(order))
    return vertices[order], number[cells]


def open_mesh(path: Path) -> Any:
    """A `meshio.Mesh` from any file that meshio reads."""
    import meshio

    # On a bad file meshio prints its reasons and exits the process.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            return meshio.read(path)
        except (SystemExit, Exception) as error:
            cause = "it does not exist" if not path.exists() else "it is damaged, or in no format that meshio reads"
            raise InputError(f"Cannot read the mesh {path}: {cause}. Check the path, or write it again.") from error


def simplices_of(points: Array, blocks: list[Any], source: object) -> tuple[Array, Indices, Indices]:
    """Vertices, simplices, and the original cell of each simplex, for meshio's top-dimensional cells."""
    for splits in _SPLITS:
        pieces = [block.data[:, splits[block.type]] for block in blocks if block.type in splits]
        if pieces:
            cells = np.concatenate([piece.reshape(-1, piece.shape[2]) for piece in pieces])
            counts = np.concatenate([np.full(len(piece), piece.shape[1]) for piece in pieces])
            # Files pad flat meshes to three coordinates.
            dimension = max(cells.shape[1] - 1, np.flatnonzero(np.ptp(points, axis=0) > 0).max() + 1)
            return np.asarray(points[:, :dimension], np.float64), cells, np.repeat(np.arange(len(counts)), counts)
    kinds = sorted({block.type for block in blocks})
    raise InputError(f"{source} has no cells of a supported kind (it has {kinds}). Use first-order cells.")


def read_mesh(path: Path) -> tuple[Array, Indices]:
    """Vertices and simplices of a mesh file."""
    mesh = open_mesh(path)
    return simplices_of(mesh.points, mesh.cells, path)[:2]


def space_on(points: Array, blocks: list[Any], shape: tuple[int, ...], source: object) -> Space:
    """The space of samples of a shape that hold values at a meshio mesh's vertices or in its cells.

    Axes before the mesh's count as times, and axes after it as components.
    """
    vertices, cells, parents = simplices_of(points, blocks, source)
    count = int(parents[-1]) + 1
    if holds(shape, len(vertices)):
        base = Space.p1(vertices, cells)
        # Mesh files often list points that no cell uses. A tiny weight keeps the norm definite.
        weights = base.gram.diagonal()
        base = replace(base, gram=sp.csr_array(base.gram + sp.diags_array(1e-12 * weights.max() * (weights == 0))))
    elif holds(shape, count):
        base = Space.piecewise_constant(vertices, cells)
        if count < len(cells):
            volumes = np.bincount(parents, base.gram.diagonal())
            centres = np.column_stack([np.bincount(parents, x) / np.bincount(parents) for x in base.coordinates.T])
            field = Field.scalar(centres, parents[:, None], vertices[cells], 0)
            base = Space(sp.diags_array(volumes, format="csr"), (count,), {"u": field}, "DG0")
    else:
        raise InputError(
            f"The mesh of {source} has {len(vertices)} vertices and {count} cells, but a sample has shape {shape}. "
            "Give the mesh that the snapshots were computed on, or their mass matrix as --data.mass."
        )
    return tiled(base, shape)


def holds(shape: tuple[int, ...], size: int) -> bool:
    """Whether samples of a shape have `size` values, in all or along one axis."""
    return size in (math.prod(shape), *shape)


def tiled(base: Space, shape: tuple[int, ...]) -> Space:
    """A scalar space, repeated along the other axes of a shape that `holds` it."""
    if base.size != math.prod(shape):
        axis = shape.index(base.size)
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        base = base.with_components(after) if after > 1 else base
        base = base.over(np.arange(before, dtype=float)) if before > 1 else base
    return replace(base, shape=shape)
