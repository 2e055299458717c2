"""Solves that gave no solution, and how they are named to the user."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_dlrom.spaces import Array, Space

# What fits in a message of a few lines.
LISTED_SAMPLES = 50
DESCRIBED_SAMPLES = 5


@dataclass(frozen=True)
class Failure:
    """Why a solve gave no solution.

    Attributes:
        kind: "error" if the solver raised, exited or returned no numbers; "crash" if its process ended; "killed" if
            memory ran out or a signal came from outside; "hang" if it ran past the time limit; "unknown" for
            a gap in a set of format version 1.
        reason: The same in words.
        seconds: The time limit that a hang ran past.
    """

    kind: Literal["error", "crash", "killed", "hang", "unknown"]
    reason: str
    seconds: float = 0.0

    @classmethod
    def hang(cls, limit: float) -> "Failure":
        """The failure of a solve that ran past a limit in seconds."""
        return cls(
            "hang", f"it was stopped as a hang after {limit:.3g} s, a limit that --data.solve_timeout sets", limit
        )


def describe_input(mu: Array, space: Space) -> str:
    """A flat input in words: each number by name, and the range of each field."""
    words = []
    for name, field in space.fields.items():
        values = mu[field.dofs.ravel()]
        words.append(
            f"{name} = {values[0]:.6g}" if len(values) == 1 else f"{name} from {values.min():.3g} to {values.max():.3g}"
        )
    return ", ".join(words)


def describe_failures(failures: Mapping[int, Failure], inputs: Array | None, space: Space, total: int) -> str:
    """How many solves failed and which, with the inputs and reasons of the first few.

    Args:
        failures: By sample.
        inputs: One row for each failure, in increasing order of samples; None if they are not known.
        space: That of the inputs.
        total: The number of solves, failed or not.

    Returns:
        Whole lines of text. Every kind of failure is among those described.
    """
    samples = sorted(failures)
    listed = ", ".join(map(str, samples[:LISTED_SAMPLES])) + (", …" if len(samples) > LISTED_SAMPLES else "")
    lines = [f"{len(samples)} of {total} solves ({len(samples) / total:.1%}) failed: samples {listed}."]
    first_of_each_kind = np.unique([failures[sample].kind for sample in samples], return_index=True)[1]
    for row in sorted({*range(min(DESCRIBED_SAMPLES, len(samples))), *first_of_each_kind}):
        given = "" if inputs is None else f" ({describe_input(inputs[row], space)})"
        lines.append(f"  Sample {samples[row]}{given}: {failures[samples[row]].reason.rstrip('.')}.")
    return "\n".join(lines) + "\n"
