"""Which rows of a user's arrays belong to one case, and so must share a split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from lightning_dlrom.choices import Choice
from lightning_dlrom.data.copies import rounded_copies
from lightning_dlrom.data.failures import Finite
from lightning_dlrom.data.readers import read
from lightning_dlrom.data.sampling import summaries
from lightning_dlrom.data.sweeps import MIN_CASES, combined, levels, swept_columns
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Rows
from lightning_dlrom.spaces import Array, Indices, Space

OPTION = "--data.groups"
INDEPENDENT = "none"


@dataclass(frozen=True)
class Grouping:
    """The cases of a set.

    Attributes:
        cases: The case of each row, numbered from 0 in the order in which cases first appear.
        reason: How they were found.
    """

    cases: Indices
    reason: str

    @property
    def choice(self) -> Choice:
        """The record of it."""
        return Choice(f"{len(self.cases)} rows in {self.cases.max() + 1} cases", self.reason, OPTION)

    def check_enough(self, count: int) -> None:
        """Refuse it if the first `count` rows were joined into too few cases to split."""
        found = int(self.cases[:count].max()) + 1
        if found < min(MIN_CASES, count):
            raise InputError(
                f"The {count} snapshots are of only {found} case(s): {self.reason}. Training, validation and test "
                f"each need their own, so give at least {MIN_CASES}. Or pass {OPTION} {INDEPENDENT} to split by row; "
                "the errors then hold only for the cases that you gave."
            )


def group_rows(
    given: Any, inputs: Rows, space: Space, names: list[str] | None, outputs: Rows, finite: Finite
) -> Grouping:
    """The cases of a set, as stated or as its values show them.

    Args:
        given: Labels as FILE[:KEY] or an array; "none" if all rows are independent; None to find the cases.
        inputs: All finite inputs, with those of the user's own test last.
        space: Their space.
        names: The names of their columns, if they are a table.
        outputs: All outputs.
        finite: Which of the user's samples these are.
    """
    if given is False or (isinstance(given, str) and given.lower() == INDEPENDENT):
        return Grouping(np.arange(len(inputs)), "you stated that the rows are independent")
    count = int(finite.kept[: finite.n_before_test].sum())
    labels = None if given is None else _read_labels(given, finite)
    if labels is not None and len(labels) == len(inputs):
        return Grouping(_in_order(labels), "you gave their labels")
    found = _find_cases(summaries(inputs, space), space, names, outputs, count)
    if labels is None:
        return found
    # Test rows without labels join the case of a training row that they were found to belong with.
    first_alike = np.unique(found.cases, return_index=True)[1][found.cases]
    padded = np.concatenate([labels, np.arange(count, len(inputs))])
    return Grouping(_in_order(np.concatenate([labels, padded[first_alike[count:]]])), "you gave their labels")


def _read_labels(given: Any, finite: Finite) -> Indices:
    """A number below the count of rows for each finite row, equal where its labels are."""
    count, with_test = finite.n_before_test, len(finite.kept)
    in_file = isinstance(given, str | Path)
    labels = np.asarray(read(given, "the groups").array[...] if in_file else given)
    if labels.ndim == 2 and len(labels) not in (count, with_test):
        labels = labels.T
    name = given if in_file else "The array of groups"
    if labels.ndim not in (1, 2) or len(labels) not in (count, with_test):
        raise InputError(f"{name} has shape {labels.shape}, but there are {count} snapshots. Give one label for each.")
    labels = labels[finite.kept[: len(labels)]]
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError(f"{name} holds NaN or infinity. Give each snapshot the label of its case.")
    columns = labels.reshape(len(labels), -1).astype(str if labels.dtype == object else labels.dtype).T
    return combined([np.unique(column, return_inverse=True)[1] for column in columns], len(labels))


def _find_cases(inputs: Array, space: Space, names: list[str] | None, outputs: Rows, count: int) -> Grouping:
    """Joins rows that repeat one another, and rows that differ only in a sweep."""
    labels = [levels(column) for column in inputs.T]
    duplicates = combined(labels, len(inputs))
    distinct = np.sort(np.unique(duplicates, return_index=True)[1])
    first, second = (distinct[rows] for rows in rounded_copies(inputs[distinct]))
    reasons = ["duplicates"] if len(distinct) < len(inputs) or len(first) else []

    own, whole = distinct[distinct < count], inputs.shape[1] == space.size
    names = names if whole and names else [f"column {i}" for i in range(inputs.shape[1])]
    swept = swept_columns(inputs[own], names, lambda: _solutions(outputs)[own])
    cases = duplicates
    if swept:
        cases = combined([column for i, column in enumerate(labels) if i not in swept], len(inputs))
        varying = " and ".join(names[i] for i in swept) if whole else "a part of the input, such as a time"
        reasons.append(f"rows that differ only in {varying}")
    if not reasons:
        return Grouping(np.arange(len(inputs)), "no rows are duplicates, or steps of one case")
    links = sp.coo_array((np.ones(len(first)), (cases[first], cases[second])), shape=(cases.max() + 1,) * 2)
    joined = connected_components(links, directed=False)[1][cases]
    return Grouping(_in_order(joined), f"{', and '.join(reasons)} share a split")


def _solutions(outputs: Rows) -> Array:
    """A few centred numbers for each output, among which distances are like those among the outputs."""
    size = int(np.prod(np.shape(outputs[np.arange(1)])))
    found = summaries(outputs, Space.vectors(size))
    low, middle, high = np.quantile(found, [0.01, 0.5, 0.99], axis=0)
    return found.clip(low, high) - middle


def _in_order(labels: Indices) -> Indices:
    """The same division of the rows, numbered by first appearance."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]
