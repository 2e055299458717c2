"""Which stored spaces have dofs that follow Firedrake's numbering, and not the mesh's geometry.

Releases up to 0.2 stored RT, BDM and Nédélec spaces so, and those up to 0.3 the nodes on a periodic mesh's seam. An
array does not show which kind it is of, so once such a space has been opened, `to_function` and `from_function` ask
for the space with any array of its size.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# Those spaces were labelled by Firedrake's long names. Today's are "RT", "BDM", "N1curl" and "N2curl".
_EARLIER_LABELS = ("Raviart-Thomas", "Brezzi-Douglas-Marini", "Nedelec")
# A cell's nodes centre on its middle, to within this share of its width, unless one lies across a seam.
_BEYOND_ROUND_OFF = 0.01
_opened_sizes: set[int] = set()


def is_earlier(element: str) -> bool:
    """Whether a space with this label holds dofs in the earlier order."""
    return any(label in element for label in _EARLIER_LABELS)


def has_earlier_seam(field: Mapping[str, Any]) -> bool:
    """Whether a field, given by its attributes, has no periods although the nodes of some cell lie across a seam."""
    corners = field["corners"] if field.get("box_corners") is None else field["box_corners"]
    if field.get("periods") is not None or corners is None or not field["degree"]:
        return False
    widths = np.ptp(corners, axis=1).max(axis=1)
    offsets = field["nodes"][field["cells"]].mean(axis=1) - corners.mean(axis=1)
    return bool((np.abs(offsets).max(axis=1) > _BEYOND_ROUND_OFF * widths).any())


def note_opened(state: Mapping[str, Any]) -> None:
    """Remember a stored space, given as `Space.state`, if its dofs are in the earlier order."""
    if is_earlier(state["element"]) or any(map(has_earlier_seam, state["fields"].values())):
        times = 1 if state["times"] is None else len(state["times"])
        _opened_sizes.add(math.prod(state["shape"]) // times)
        _opened_sizes.update(math.prod(field["dofs"].shape[1:]) for field in state["fields"].values())


def may_be_earlier(size: int) -> bool:
    """Whether an array of this size could belong to a space in the earlier order."""
    return size in _opened_sizes
