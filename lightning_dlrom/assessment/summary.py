"""A trained model's errors beside the eigenvalue tails, as numbers and pictures."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dlrom import figures
from lightning_dlrom.assessment.advice import Tails
from lightning_dlrom.assessment.errors import Approximation, Figures, measure
from lightning_dlrom.figures import Curve
from lightning_dlrom.snapshots import Snapshots, Split

LABELS = {"pod": "POD", "autoencoder": "autoencoder", "rom": "surrogate"}


def labelled(name: str, slope: float | None) -> str:
    """A curve's name with its slope."""
    return name if slope is None else f"{name}, slope {slope:.2f}"


def tail_curves(tails: Tails) -> list[Curve]:
    """Both tails over n. The input's is scaled to start at the output's, since their units differ."""
    found = []
    if len(tails.input) and len(tails.output) and tails.input[0] > 0:
        scaled = tails.input * tails.output[0] / tails.input[0]
        found.append(
            Curve(labelled("input tail (scaled)", tails.input_slope), np.arange(len(scaled)) + 1, scaled, "--")
        )
    return [*found, Curve(labelled("output tail", tails.output_slope), np.arange(len(tails.output)) + 1, tails.output)]


def tail_rows(tails: Tails) -> list[list[Any]]:
    """(n, input tail, output tail). A tail is 0 beyond the rank of its snapshots."""
    count = max(len(tails.input), len(tails.output))
    padded = [np.pad(tail, (0, count - len(tail))).tolist() for tail in (tails.input, tails.output)]
    return [[n, *pair] for n, pair in enumerate(zip(*padded, strict=True), 1)]


@dataclass(eq=False)
class Summary:
    """What the logs and the report show of a model. Each part is computed on first use.

    Attributes:
        snapshots: The set.
        split: Where errors are measured.
        latent_dim: n.
        approximations: The maps to measure; "rom" is the surrogate.
    """

    snapshots: Snapshots
    split: Split
    latent_dim: int
    approximations: dict[str, Approximation]

    @cached_property
    def tails(self) -> Tails:
        """The tails of the training split."""
        return Tails.of(self.snapshots, max(64, self.latent_dim))

    @cached_property
    def errors(self) -> dict[str, Figures]:
        """The four figures of each approximation."""
        return measure(self.snapshots, self.split, self.approximations)

    @cached_property
    def field_errors(self) -> dict[str, Figures]:
        """The surrogate's figures on each field alone, if there are several."""
        names = list(self.snapshots.outputs.space.fields)
        rom = {"rom": self.approximations["rom"]}
        return {name: measure(self.snapshots, self.split, rom, name)["rom"] for name in names} if len(names) > 1 else {}

    @cached_property
    def tails_picture(self) -> bytes:
        """The tails, and the mean errors at n."""
        marks = zip(self.errors.items(), "s^ov*", strict=False)
        points = [Curve(LABELS.get(name, name), [self.latent_dim], [e["mean"]], mark) for (name, e), mark in marks]
        return figures.curves([*tail_curves(self.tails), *points], "latent dimension n", "mean error, and tail")

    @cached_property
    def samples_picture(self) -> bytes:
        """True and predicted solutions: of the split's first block, a typical one and the worst."""
        mu, u = next(self.snapshots.blocks(self.split))
        space, predicted = self.snapshots.outputs.space, self.approximations["rom"](mu, u)
        order = np.argsort(space.norm(u - predicted))
        rows = list(dict.fromkeys([order[len(order) // 2], order[-1]]))
        return figures.fields(space, {"true": u[rows], "predicted": predicted[rows], "error": (predicted - u)[rows]})

    @property
    def bottleneck(self) -> str | None:
        """Which of "autoencoder" and "reduced map" adds more to the squared error, if there are both."""
        if "autoencoder" not in self.errors:
            return None
        rom, autoencoder = (self.errors[name]["mean"] or 0.0 for name in ("rom", "autoencoder"))
        return "autoencoder" if rom**2 <= 2 * autoencoder**2 else "reduced map"
