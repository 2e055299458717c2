"""Where the values of a source lie: its points, and how they compare with those of the training files."""

from dataclasses import replace

import numpy as np

from lightning_dlrom.data.readers.source import Source
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Field, Space
from lightning_dlrom.spaces.matching import SAME_PLACE
from lightning_dlrom.spaces.space import sorted_order


def on_points(points: Array) -> Space:
    """Values at points, with uniform weights. A grid is known as one in whatever order it is listed."""
    order = sorted_order(points)
    in_order = Field(order[None, None], points[order])
    field = in_order if in_order.grid else Field.scalar(points)
    return replace(Space.vectors(len(points)), fields={"u": field}, element="points")


def with_points_checked(source: Source, like: Source | None) -> Source:
    """A source that says if its points move. Test files and queries may have other points only if training did.

    Args:
        source: What was read.
        like: The training files or the surrogate, if the source must match those.
    """
    if like is not None and like.space is not None:
        known = like.space.mesh or {}
        may_move = known.get("points_move") or not known.get("arrays")
        if (source.points_move and not may_move) or _has_other_points(source, like.space):
            raise InputError(
                f"{source.name} is on another mesh than {like.name}: its points have moved, or are listed in another "
                "order. Write it on the training mesh."
            )
    elif source.points_move and source.space is not None and source.space.mesh is not None:
        space = replace(source.space, mesh={**source.space.mesh, "points_move": True})
        note = "the points move between snapshots, so values go by their numbers"
        if source.points is None:
            note += "; they move in time too, so the norm is that of the first mesh"
        return replace(source, space=space, notes=(*source.notes, note))
    return source


def _has_other_points(source: Source, space: Space) -> bool:
    """Whether a table of points has other coordinates than those in the tables that a space came from."""
    if source.space is None or not all(each.element.startswith("points") for each in (source.space, space)):
        return False
    ours, theirs = (field.nodes[np.argsort(field.dofs[0, 0])] for field in (source.space.field(), space.field()))
    return ours.shape != theirs.shape or np.abs(ours - theirs).max() > SAME_PLACE * np.abs(theirs).max()
