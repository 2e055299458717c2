"""Meshes of simplices as arrays, and samples that repeat a mesh's values along further axes."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_dlrom.spaces.space import Array, Indices, Space, sorted_order


def unit_square(cells: int) -> tuple[Array, Indices]:
    """Vertices and triangles of Firedrake's `UnitSquareMesh(cells, cells)`, in sorted order.

    Args:
        cells: Squares along each side.

    Returns:
        Arrays of shapes ((cells + 1)², 2) and (2 cells², 3), as `Space.p1` takes them.
    """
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


def read_mesh(path: Path) -> tuple[Array, Indices]:
    """Vertices and simplices of a mesh file."""
    from lightning_dlrom.spaces.elements import simplices_in
    from lightning_dlrom.spaces.formats import open_mesh

    mesh = open_mesh(path)
    return mesh.vertices, simplices_in(mesh, mesh.owned)[0]


def holds(shape: tuple[int, ...], size: int) -> bool:
    """Whether samples of a shape have `size` values, in all or along one axis."""
    return size in (math.prod(shape), *shape)


def tiled(base: Space, shape: tuple[int, ...]) -> Space:
    """A scalar space, repeated along the other axes of a shape that `holds` it.

    Axes before the space's count as times, and axes after it as components.
    """
    if base.size != math.prod(shape):
        axis = shape.index(base.size)
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        base = base.with_components(after) if after > 1 else base
        base = base.over(np.arange(before, dtype=float)) if before > 1 else base
    return replace(base, shape=shape)
