"""The suite's results: a file for each row, and the tables made from whichever rows there are."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.common import RESULTS
from lightning_dlrom.storage import write_json

OURS, COARSE, COMPARE = "ours", "coarse solver", "our compare"
NO_PEERS = (OURS, COARSE, COMPARE)

Case = tuple[str, int]
"""A problem's name and a number of snapshots."""


@dataclass(frozen=True)
class Row:
    """How one contender did on one case.

    Attributes:
        error: The mean relative error on the test set, of the worst field. None if it is not finite.
        seconds: From loaded snapshots to the finished map, with any search.
        query_seconds: For each query of a batch.
        notes: Our n and family, or a peer's setting.
    """

    problem: str
    count: int
    contender: str
    error: float | None
    seconds: float
    query_seconds: float
    threads: int
    notes: dict[str, Any]

    def store(self) -> None:
        """Keep it, in place of any earlier run's."""
        write_json(_path((self.problem, self.count), self.contender), asdict(self))


def _path(case: Case, contender: str) -> Path:
    return RESULTS / "suite" / f"{case[0]} {case[1]} {contender}.json"


def stored(case: Case, contender: str) -> Row | None:
    """The row of the last run, if there was one."""
    path = _path(case, contender)
    return Row(**json.loads(path.read_text())) if path.exists() else None


def advantage(rows: dict[str, Row]) -> float | None:
    """The best peer's error over ours, if both are among a case's rows."""
    peers = [row.error for name, row in rows.items() if name not in NO_PEERS and row.error is not None]
    if not peers or OURS not in rows:
        return None
    ours = rows[OURS].error
    return min(peers) / (math.inf if ours is None else ours)


def _markdown(header: list[str], lines: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        return "" if value is None else f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)

    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in (header, ["---"] * len(header), *lines))


def tables(cases: list[Case], contenders: list[str]) -> str:
    """The stored errors with best peer / ours and its geometric mean, and then the costs, in Markdown."""
    found = {case: {name: row for name in contenders if (row := stored(case, name))} for case in cases}
    names = [name for name in contenders if any(name in rows for rows in found.values())]
    errors, costs = [], []
    for case, rows in found.items():
        line = [rows.get(name) for name in names]
        notes = rows[OURS].notes if OURS in rows else {}
        percents = [row and ("failed" if row.error is None else 100 * row.error) for row in line]
        errors.append([*case, *percents, advantage(rows), notes.get("n"), notes.get("family")])
        costs.append([*case, *(row and f"{row.seconds:.1f} s, {1e6 * row.query_seconds:.0f} µs" for row in line)])
    parts = [
        "Mean relative error in per cent, of the worst field. The coarse solver and our `compare` are no peers.",
        _markdown(["Problem", "Snapshots", *names, "best peer / ours", "n", "Family"], errors),
    ]
    if ratios := [ratio for rows in found.values() if (ratio := advantage(rows)) is not None]:
        mean = geometric_mean(ratios) if all(ratios) else 0.0
        parts.append(f"Best peer / ours over {len(ratios)} cases: geometric mean {mean:.3g}, least {min(ratios):.3g}.")
    threads = sorted({row.threads for rows in found.values() for row in rows.values()})
    parts.append(f"The time of a fit and of each query in a batch. Threads: {' or '.join(map(str, threads))}.")
    return "\n\n".join([*parts, _markdown(["Problem", "Snapshots", *names], costs)])
