"""A trained model's errors beside the eigenvalue tails, as numbers and pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dlrom import figures
from lightning_dlrom.assessment.advice import Tails
from lightning_dlrom.assessment.errors import Approximation, ErrorTally, Figures, OwnShapes, measure, tallies
from lightning_dlrom.assessment.jacobian import jacobian_tails
from lightning_dlrom.assessment.spread import Spread
from lightning_dlrom.figures import Case, Curve
from lightning_dlrom.reduction import some_vanish
from lightning_dlrom.snapshots import Side, Snapshots, Split
from lightning_dlrom.spaces import POINTS, Array, Field, Space
from lightning_dlrom.spaces.moving import moving_space

LABELS = {"pod": "POD", "autoencoder": "autoencoder", "rom": "surrogate"}

# A value below this share of its field's largest adds under 1% as much to a squared norm.
SMALL = 0.1
# Such values are reported apart if their own error is this many times the field's, and above the second figure.
HIDDEN, MIN_HIDDEN_ERROR = 10.0, 0.01
# They must be this share of all values, which those beside a wall or a zero are not.
MIN_HIDDEN_SHARE = 0.05


@dataclass(frozen=True)
class SmallValues:
    """Small values that are far less accurate, each for its own size, than their field is as a whole.

    Attributes:
        share: Their share of all values.
        error: The median of their relative errors.
    """

    share: float
    error: float


def labelled(name: str, slope: float | None) -> str:
    """A curve's name with its slope."""
    return name if slope is None else f"{name}, slope {slope:.2f}"


def tail_curves(tails: Tails) -> list[Curve]:
    """The tails over n. The input's is scaled to start at the output's, since their units differ."""
    found = []
    if len(tails.input) and len(tails.output) and tails.input[0] > 0:
        scaled = tails.input * tails.output[0] / tails.input[0]
        found.append(
            Curve(labelled("input tail (scaled)", tails.input_slope), np.arange(len(scaled)) + 1, scaled, "--")
        )
    found.append(Curve(labelled("output tail", tails.output_slope), np.arange(len(tails.output)) + 1, tails.output))
    if tails.jacobian is not None:
        label, shown = labelled("Jacobian's tail", tails.jacobian_slope), tails.jacobian[: len(tails.output)]
        found.append(Curve(label, np.arange(len(shown)) + 1, shown, "-."))
    return found


def tail_rows(tails: Tails) -> list[list[Any]]:
    """(n, input tail, output tail) and any Jacobian's tail. The first two are 0 beyond the rank of their snapshots."""
    count = max(len(tails.input), len(tails.output))
    columns = [np.pad(tail, (0, count - len(tail))).tolist() for tail in (tails.input, tails.output)]
    if tails.jacobian is not None:
        columns.append([*tails.jacobian.tolist(), *[None] * count][:count])
    return [[n, *row] for n, row in enumerate(zip(*columns, strict=True), 1)]


@dataclass(eq=False)
class Summary:
    """What the logs and the report show of a model. Each part is computed on first use.

    Attributes:
        snapshots: The set.
        split: Where errors are measured.
        latent_dim: n.
        approximations: The maps to measure; "rom" is the surrogate.
        derived: The surrogate's map to each derived output, by name.
        tangents: Those of some training solves, if there are any.
    """

    snapshots: Snapshots
    split: Split
    latent_dim: int
    approximations: dict[str, Approximation]
    derived: dict[str, Approximation] = field(default_factory=dict)
    tangents: Sequence[Array] = ()

    @cached_property
    def tails(self) -> Tails:
        """The tails of the training split."""
        return Tails.of(self.snapshots, max(64, self.latent_dim), jacobian_tails(self.snapshots.outputs, self.tangents))

    @cached_property
    def _tallies(self) -> dict[str, ErrorTally]:
        return tallies(self.snapshots, self.split, self.approximations)

    @cached_property
    def errors(self) -> dict[str, Figures]:
        """The four figures of each approximation. With several fields, each ratio is that of the worst."""
        return {name: tally.overall() for name, tally in self._tallies.items()}

    @cached_property
    def field_errors(self) -> dict[str, Figures]:
        """The surrogate's figures on each field alone, if there are several."""
        return self._tallies["rom"].by_field() if len(self.snapshots.outputs.space.fields) > 1 else {}

    def _set_of(self, name: str) -> Snapshots:
        """The set with a derived output in place of the solution."""
        return replace(self.snapshots, outputs=self.snapshots.derived[name])

    @cached_property
    def derived_errors(self) -> dict[str, Figures]:
        """The surrogate's figures on each derived output."""
        errors = {name: measure(self._set_of(name), self.split, {name: f})[name] for name, f in self.derived.items()}
        if POINTS in errors:  # The size of a position depends on the origin, so only its spread is a fair measure.
            errors[POINTS].update(relative=None, normalized=None)
        for name in self.derived_through_zero:
            errors[name]["relative"] = None
        return errors

    @cached_property
    def derived_through_zero(self) -> list[str]:
        """The derived outputs that vanish for some training inputs, or are one number that takes both signs."""

        def passes_zero(side: Side) -> bool:
            values = np.concatenate(list(side.blocks("train"))) if side.space.size == 1 else np.zeros(1)
            return bool(values.min() < 0 < values.max()) or some_vanish(side)

        return [name for name in self.derived if name != POINTS and passes_zero(self.snapshots.derived[name])]

    @property
    def n_labels(self) -> int:
        """How many of the snapshots are a teacher's."""
        return len(self.snapshots.inputs.rows) - len(self.snapshots.solved.inputs.rows)

    @property
    def worst_fields(self) -> list[str]:
        """The names of the fields, if there are several, by falling `normalized` error."""
        return sorted(self.field_errors, key=lambda name: -(self.field_errors[name]["normalized"] or 0.0))

    @cached_property
    def small_values(self) -> SmallValues | None:
        """The surrogate's error on values that the norm of their field hardly sees, if it is far above that reported.

        A user's arrays may hold variables of different size that could not be told apart. So each dof j is also
        measured against its own size, by Σ|eⱼ| / Σ|uⱼ| over the split.
        """
        if self.snapshots.origin.get("backend") != "files":
            return None
        space = self.snapshots.outputs.space
        errors, sizes = np.zeros((2, space.size))
        for mu, u in self.snapshots.blocks(self.split):
            errors += np.abs(self.approximations["rom"](mu, u) - u).sum(axis=0)
            sizes += np.abs(space.with_masked_as(0.0, u)).sum(axis=0)
        largest = np.empty(space.size)
        for part in space.fields.values():
            largest[part.dofs] = sizes[part.dofs].max()
        small = (sizes > 0) & (sizes < SMALL * largest)
        ratios = errors[small] / sizes[small]
        off = ratios > max(MIN_HIDDEN_ERROR, HIDDEN * (self.errors["rom"]["normalized"] or 0.0))
        if off.sum() < MIN_HIDDEN_SHARE * space.size:
            return None
        return SmallValues(float(off.sum() / space.size), float(np.median(ratios[off])))

    @cached_property
    def tails_picture(self) -> bytes:
        """The tails, and the mean errors at n."""
        marks = zip(self.errors.items(), "s^ov*", strict=False)
        points = [Curve(LABELS.get(name, name), [self.latent_dim], [e["mean"]], mark) for (name, e), mark in marks]
        return figures.curves([*tail_curves(self.tails), *points], "latent dimension n", "mean error, and tail")

    @cached_property
    def spread(self) -> Spread:
        """The surrogate's errors by sample, field and time."""
        return Spread.of(self.snapshots, self.split, self.approximations["rom"])

    @cached_property
    def samples_picture(self) -> bytes:
        """Input, true and predicted solution of the sample with the median error, and of the worst."""
        rom, inputs = self.approximations["rom"], self.snapshots.inputs.space
        return figures.cases(
            inputs, self.snapshots.outputs.space, self._cases(self.snapshots, rom, 2), self.worst_fields
        )

    @cached_property
    def derived_pictures(self) -> dict[str, bytes]:
        """Each derived field for the first of those samples, and each number for many. Moved points show in fields."""
        return {name: self._derived_picture(name) for name in self.derived if name != POINTS}

    def _derived_picture(self, name: str) -> bytes:
        snapshots, approximate = self._set_of(name), self.derived[name]
        if snapshots.outputs.space.size > 1:
            return figures.cases(None, snapshots.outputs.space, self._cases(snapshots, approximate, 1))
        mu, u = next(snapshots.blocks(self.split))
        ends = [u.min(), u.max()]
        lines = [Curve("held-out solves", u[:, 0], approximate(mu, u)[:, 0], "."), Curve("exact", ends, ends, "k:")]
        return figures.curves(lines, f"true {name}", f"predicted {name}", log="")

    def _cases(self, snapshots: Snapshots, approximate: Approximation, count: int) -> list[Case]:
        errors, space = self.spread.of_worst_field, snapshots.outputs.space
        order = np.argsort(errors)
        titles = {order[-1]: "The worst sample", order[(len(order) - 1) // 2]: "A typical sample"}
        cases = []
        for position, title in list(titles.items())[::-1][:count]:
            row = snapshots.inputs.splits[self.split][[position]]
            mu, u = snapshots.inputs.take(row), snapshots.outputs.take(row)
            true, predicted = (space.with_masked_as(np.nan, values)[0] for values in (u, approximate(mu, u)))
            shapes = OwnShapes.of(snapshots, self.split, np.array([position]))
            cases.append(
                Case(
                    f"{title}: the solution's error is {100 * errors[position]:.3g}%",
                    snapshots.inputs.space.with_masked_as(np.nan, mu)[0],
                    true,
                    predicted,
                    None if shapes is None else self._moved_fields(space, mu, shapes),
                )
            )
        return cases

    def _moved_fields(self, space: Space, mu: Array, shapes: OwnShapes) -> tuple[dict[str, Field], dict[str, Field]]:
        """The fields of one sample on its true shape, and on the predicted one."""
        predicted = self.derived[POINTS](mu, shapes.points) if POINTS in self.derived else shapes.points
        moving = moving_space(space, shapes.space)
        return moving.fields_on(shapes.points[0]), moving.fields_on(predicted[0])

    @property
    def bottleneck(self) -> str | None:
        """Which of "autoencoder" and "reduced map" adds more to the squared `normalized` error, if there are both."""
        if "autoencoder" not in self.errors:
            return None
        rom, autoencoder = (self.errors[name]["normalized"] or 0.0 for name in ("rom", "autoencoder"))
        return "autoencoder" if rom**2 <= 2 * autoencoder**2 else "reduced map"
