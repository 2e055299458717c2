"""Learns each derived output, such as a drag or a stress, as a surrogate of its own with its own bound.

Each is fitted like a solution, by a `DLROM` with its defaults, but without a Trainer.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from lightning_dlrom.assessment.scores import score
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.shapes import SHAPES_ARE_INPUTS
from lightning_dlrom.models.calibration import with_bounds
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.dlrom import DLROM
from lightning_dlrom.models.held_out import network_errors
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.search import STILL_HELPS
from lightning_dlrom.models.trials import has_time, train_briefly
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import POINTS, Space
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.bottleneck import Bottleneck
from lightning_dlrom.training.limits import NO_TRIALS, Limits

# A number is read off the predicted solution only if that leaves at most this share of the direct kernel's error.
# The validation split may be ten snapshots, and a query then costs as much as the solution's.
THROUGH_SOLUTION = 0.75


class _Candidate(NamedTuple):
    """A map from flat inputs to one derived output.

    Attributes:
        name: What the record of choices calls it.
        network: The map.
        validated: The same from before it learnt from the validation split.
        bottleneck: Where it narrows.
    """

    name: str
    network: nn.Module
    validated: nn.Module
    bottleneck: Bottleneck


def learn_derived(
    snapshots: Snapshots, solution: nn.Module, validated: nn.Module, dtype: torch.dtype, limits: Limits
) -> tuple[dict[str, Surrogate], Choices]:
    """A calibrated surrogate for each of a set's derived outputs, but for moved points that are the inputs too.

    Args:
        snapshots: The set. All is chosen on its training and validation splits.
        solution: The finished map from flat inputs to flat solutions, on the CPU.
        validated: The same from before it learnt from the validation split.
        dtype: Of the networks.
        limits: For the networks of all derived fields together; `NO_TRIALS` leaves them to the kernel.

    Returns:
        The surrogates by name, and the choices made.
    """
    # What a symmetry does to a derived output is not known.
    plain = snapshots.with_splits(symmetries=False)
    is_given = snapshots.origin.get(SHAPES_ARE_INPUTS, False)
    wanted = {name: side for name, side in plain.derived.items() if not (name == POINTS and is_given)}
    n_fields = sum(not _is_number(side.space) for side in wanted.values())
    each = replace(limits, seconds=limits.seconds / max(1, n_fields))
    surrogates, choices = {}, {}
    for name, side in wanted.items():
        pairs = replace(plain, outputs=side, derived={}, choices={})
        if _is_number(side.space):
            direct = _fitted(pairs, Compressed(), dtype, NO_TRIALS)
            candidates = {direct: 1.0, _through_solution(plain, side, solution, validated, dtype): THROUGH_SOLUTION}
        else:
            candidates = {_fitted(pairs, Compressed(), dtype, each): 1.0}
        errors = {one: score(*network_errors(one.validated, pairs, side), Loss().floor) for one in candidates}
        best = min(candidates, key=lambda one: errors[one] / candidates[one])
        listed = ", ".join(f"{one.name} {error:.3g}" for one, error in errors.items())
        why = f"validation error as a share of the spread: {listed}"
        choices[f"derived {name}"] = Choice(best.name, why, "the problem's `derived`")
        surrogates[name] = _surrogate(best, pairs, plain.outputs)
    return surrogates, choices


def _is_number(space: Space) -> bool:
    """Whether a space holds one number, or one for each time."""
    return space.element == "parameters" and space.field().dofs[0].size == len(space.fields) == 1


class _Given(SnapshotDataModule):
    """A set that is at hand, and has been screened."""

    def __init__(self, snapshots: Snapshots) -> None:
        super().__init__(keep_outliers=True)
        self.given = snapshots

    def _load(self) -> Snapshots:
        return self.given


def _fitted(pairs: Snapshots, architecture: Compressed, dtype: torch.dtype, limits: Limits) -> _Candidate:
    """The three stages of a fit. A network is trained only if it does well in the trials that the limits allow."""
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False), torch.enable_grad():
        torch.default_generator.manual_seed(0)  # So a resumed fit, and every rank, ends alike.
        model = DLROM(architecture=architecture)
        # Given seconds, trials would watch the clock, and the result would depend on the machine's load.
        trials = Limits(steps=limits.steps) if has_time(pairs, limits) else NO_TRIALS
        model.build(_Given(pairs), "64" if dtype == torch.float64 else "32", trials)
        if _is_promising(model.choices):
            plan, data = model.plan, model.encoded
            model.steps_taken = int(min(plan.steps, limits.steps, limits.seconds / plan.step_seconds))
            scales = data.scales(model.loss)
            train_briefly(model.networks, data.split("train"), plan, model.loss, scales, model.steps_taken)
        else:
            model.plan = replace(model.plan, trains=False)
        with torch.no_grad():
            model.eval().closed_form_steps()
    networks = model.network().eval(), model.validated().network().eval()
    bottleneck = Bottleneck.of(model.physical_networks, pairs.inputs.take(pairs.inputs.splits["train"][:1]))
    return _Candidate(model.choices["answered_by"].value, *networks, bottleneck)


def _is_promising(choices: Choices) -> bool:
    """Whether there were trials, in which a network came near enough to the kernel to add to it."""
    scores = dict(choices["trials"].value) if "trials" in choices else {}
    finite = {name: error for name, error in scores.items() if not isinstance(error, str)}
    kernel = finite.pop("kernel", math.inf)
    return any(error < STILL_HELPS * kernel for error in finite.values())


def _through_solution(
    snapshots: Snapshots, side: Side, solution: nn.Module, validated: nn.Module, dtype: torch.dtype
) -> _Candidate:
    """A kernel that is fitted to the true solutions, and reads the predicted one.

    It gains where a network predicts the solution much better than a kernel could, as for rough inputs.
    """
    pairs = Snapshots(snapshots.outputs, side, groups=snapshots.groups)
    # A prediction may dip below zero where no solution does.
    head = _fitted(pairs, Compressed(logarithm=False), dtype, NO_TRIALS)
    networks = nn.Sequential(solution, head.network), nn.Sequential(validated, head.validated)
    return _Candidate("kernel on the predicted solution", *networks, head.bottleneck)


def _surrogate(best: _Candidate, pairs: Snapshots, solutions: Side) -> Surrogate:
    """The candidate with its bound, and with a few of the values that it learnt, by which an edit is noticed."""
    n = best.bottleneck.size
    made = with_bounds(best.network, pairs, Surrogate, best.validated, method=best.name, latent_dim=n)
    rows, info = pairs.inputs.splits["train"][: len(made.info["probes"])], made.info
    info["witness"] = {"solutions": solutions.take(rows), "values": pairs.outputs.take(rows)}
    info["origin"] = {key: value for key, value in pairs.origin.items() if key not in ("witness", "claims")}
    if _is_number(pairs.outputs.space):
        # Values of shape (N, 1) would broadcast against their bounds of shape (N,).
        info["spaces"][1]["shape"] = [] if pairs.outputs.space.times is None else [pairs.outputs.space.size]
    return made.with_parts(info=info, bottleneck=best.bottleneck)
