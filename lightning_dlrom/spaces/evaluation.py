"""Values of discrete functions at arbitrary points, and on other meshes."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.cells import Cells, simplices
from lightning_dlrom.spaces.domains import PRINTED, require_same_domain
from lightning_dlrom.spaces.space import Array, Field, Space

__all__ = ["evaluation", "project", "simplices", "transfer"]

# A cell's polynomial is continued this many cell heights beyond it: from the middle of a grid's corner cell to the
# corner. Farther points, which thin cells on a curved boundary give, get the value at the cell's edge.
EXTRAPOLATION = 1 + 1e-6


def evaluation(field: Field, points: Array) -> tuple[sp.csr_array, Array]:
    """The matrix from a field's nodal values to its values at points, and how far outside each lies.

    Args:
        field: Of Lagrange elements or on a grid, such as `rom.output_space.field()`.
        points: Of shape (P, dimension).

    Returns:
        A sparse matrix of shape (P, nodes), and each point's distance outside the mesh in cell heights, of shape (P,).

    >>> line = Space.p1(np.array([[0.0], [1.0]]), np.array([[0, 1]]))
    >>> matrix, outside = evaluation(line.field(), np.array([[0.25], [1.5]]))
    >>> matrix.toarray()[0], outside
    (array([0.75, 0.25]), array([0. , 0.5]))
    """
    cells = Cells.of(field)
    if points.shape[1] != field.nodes.shape[1]:
        raise InputError(f"The points have {points.shape[1]} coordinates, but the mesh has {field.nodes.shape[1]}.")
    found, outside = cells.locate(points)
    local, far = cells.local(found, points[:, None]), outside > EXTRAPOLATION
    local[far] = cells.clamped(local[far])

    def monomials(at: Array) -> Array:
        return np.prod(at[..., None, :] ** cells.powers, axis=-1)

    # A cell's nodes determine one polynomial, so its Vandermonde matrix gives the shape functions.
    weights = monomials(local) @ np.linalg.inv(monomials(cells.local_nodes(found, field.nodes)))
    pointers = cells.nodes.shape[1] * np.arange(len(points) + 1)
    entries = weights.ravel(), cells.nodes[found].ravel(), pointers
    return sp.csr_array(entries, shape=(len(points), len(field.nodes))), outside


def transfer(source: Space, target: Space) -> sp.csr_array:
    """The matrix that interpolates flat samples of `source` into `target`.

    Both must have the same fields, the same domain in the same units, and the same times.
    Fields are matched by name if the names agree, and else in order.
    """
    names = source.fields if source.fields.keys() == target.fields.keys() else target.fields
    olds, news = list(source.fields.values()), [target.fields[name] for name in names]
    layouts = [[field.dofs.shape[:2] for field in fields] for fields in (olds, news)]
    if layouts[0] != layouts[1]:
        raise InputError(
            f"The spaces hold different fields: (times, components) are {layouts[0]} and {layouts[1]}. "
            "Give a space with the same fields, components and times."
        )
    _require_same_times(source.times, target.times)
    rows, columns, values = [], [], []
    for old, new in zip(olds, news, strict=True):
        matrix = _interpolation(old, new).tocoo()
        rows.append(new.dofs[..., matrix.row].ravel())
        columns.append(old.dofs[..., matrix.col].ravel())
        values.append(np.resize(matrix.data, len(rows[-1])))
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    return sp.csr_array(entries, shape=(target.size, source.size))


def _require_same_times(first: Array | None, second: Array | None) -> None:
    if first is None or second is None:
        return
    span = np.ptp(first) or np.abs(first).max()
    if np.abs(np.subtract(first, second)).max() > PRINTED * span:
        listed = [np.array2string(np.asarray(times), threshold=8, separator=", ") for times in (first, second)]
        raise InputError(
            f"One space holds the times {listed[0]} and the other {listed[1]}. A surrogate knows only the times "
            "that it was trained on: give a space with those, as in space.over(rom.output_space.times)."
        )


def _interpolation(old: Field, new: Field) -> sp.csr_array:
    """The matrix from the nodal values of one field to those of another."""
    if old.degree is None or new.degree is None:
        raise InputError("Only spaces whose dofs are point values can be interpolated. Give Lagrange elements.")
    if not old.nodes.shape[1] and not new.nodes.shape[1]:
        if len(old.nodes) != len(new.nodes):
            raise InputError(f"{len(old.nodes)} numbers with no positions cannot become {len(new.nodes)}. Give meshes.")
        return sp.eye_array(len(old.nodes), format="csr")
    require_same_domain(old, new)
    return evaluation(old, new.nodes)[0]


def project(columns: Array, source: Space, target: Space) -> Array:
    """P_V of functions of `source`, in the inner product that both spaces discretize; V is `target`.

    Inner products are taken on the finer mesh, which is exact where the meshes are nested.
    """
    if target.size >= source.size:
        return transfer(source, target) @ columns
    lifting = transfer(target, source)
    weighted = lifting.T @ source.gram
    return splu(sp.csc_array(weighted @ lifting)).solve(weighted @ columns)
