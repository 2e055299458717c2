"""What every format's reader gives: steps, each with arrays that are read only if they are wanted."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.spaces.space import Array

Item = TypeVar("Item")


class Stored(NamedTuple):
    """An array of one step.

    Attributes:
        name: Its name in the file.
        in_cells: Whether it has a row for each cell, rather than for each point.
        load: Gives its mesh and its values. It works until the next step is read.
        is_marker: Whether it labels the mesh, as subdomain numbers do. Those are read only when named.
    """

    name: str
    in_cells: bool
    load: Callable[[], tuple[Mesh, Array]]
    is_marker: bool = False


class Step(NamedTuple):
    """The arrays of one time.

    Attributes:
        name: What messages call it.
        time: Its time, if the file states one.
        arrays: What it holds.
    """

    name: str
    time: float | None
    arrays: list[Stored]


def by_step(entries: Iterable[tuple[float | None, Hashable, Item]]) -> list[tuple[float | None, list[Item]]]:
    """Gather (time, part, item) by time. A part that comes again at the same time starts another step.

    >>> by_step([(0, "u", 1), (0, "u", 2), (5, "u", 3), (0, "p", 4)])
    [(0, [1, 4]), (0, [2]), (5, [3])]
    """
    seen: Counter[Hashable] = Counter()
    steps: dict[tuple[float | None, int], list[Item]] = {}
    for time, part, item in entries:
        seen[time, part] += 1
        steps.setdefault((time, seen[time, part]), []).append(item)
    return [(time, items) for (time, _), items in steps.items()]
