"""A model's calibration as plain data, so that a checkpoint gives a surrogate without the snapshots."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from lightning_dlrom.assessment.trust import calibrated
from lightning_dlrom.errors import InputError, TrainingError
from lightning_dlrom.models.times import between_times
from lightning_dlrom.sketches import same_sketches
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.bottleneck import Bottleneck
from lightning_dlrom.surrogate.law import stored_law
from lightning_dlrom.surrogate.saving import agree, answers, copied

Calibration = dict[str, Any]
"""A surrogate's `trust`, the training "mean", the "answers" to the probes in its info, and a "derived_identity"."""

# Training inputs that are kept for checking that a network is still the same.
PROBES = 3


def renewed(
    kept: Calibration | None,
    network: nn.Module,
    snapshots: Snapshots | None,
    kind: type[Surrogate],
    info: dict[str, Any],
    validated: nn.Module | None = None,
) -> Calibration:
    """The kept calibration if it is of this very network, and else a new one; see `trust.calibrated`."""
    network.eval()
    if kept is not None:
        found = answers(network, kept["info"]["probes"])
        # Without snapshots it must serve on another machine too, whose round-off differs.
        if np.array_equal(found, kept["answers"]) or (snapshots is None and agree(found, kept["answers"])):
            return kept if "law" in kept or snapshots is None else {**kept, "law": law_of(snapshots)}
    if snapshots is None:
        raise InputError("The weights have changed since the fit. Call model.build(datamodule) to calibrate them anew.")
    made = with_bounds(network, snapshots, kind, validated, **info)
    found = answers(network, made.info["probes"])
    return {**made.trust(), "law": law_of(snapshots), "mean": snapshots.outputs.mean, "answers": found}


def law_of(snapshots: Snapshots) -> dict[str, Any] | str:
    """The law of a set's inputs as a surrogate keeps it, or else why it cannot."""
    if snapshots.sampler is None:
        return (
            "its snapshots came from files or arrays, which do not say how their inputs were drawn. Draw inputs as you "
            "did for those, for example with a law of lightning_dlrom.fields."
        )
    with suppress(InputError):
        if (sampler := snapshots.sampler()) is not None:
            return stored_law(sampler)
    return (
        "the problem's law has layers of your own, and a file holds no code. "
        "`problem.joint_law().sampler(rom.input_space)` gives its map of standard normal numbers."
    )


def with_bounds(
    network: nn.Module, snapshots: Snapshots, kind: type[Surrogate], validated: nn.Module | None, **info: Any
) -> Surrogate:
    """As `trust.calibrated`, with probes and the spline for times in the surrogate's info."""
    probes = snapshots.inputs.take(snapshots.inputs.splits["train"][:PROBES])
    spline = between_times(snapshots.outputs)
    return calibrated(network, snapshots, kind, validated, **info, probes=probes, between_times=spline)


def has_learnt(calibration: Calibration, snapshots: Snapshots) -> bool:
    """Whether a calibration holds the derived outputs of these snapshots, and no others."""
    learnt, wanted = calibration.get("derived_identity", {}), snapshots.derived_identity
    return learnt.keys() == wanted.keys() and all(same_sketches(learnt[name], wanted[name]) for name in wanted)


def check_reproduces(calibration: Calibration, model: nn.Module) -> None:
    """Refuse a surrogate that does not answer as its model does."""
    if not agree(answers(model, calibration["info"]["probes"]), calibration["answers"]):
        raise TrainingError(
            "The surrogate would not answer as the model does. Remove the model's forward hooks and any randomness "
            "in evaluation mode; to change its predictions, override `forward` in a subclass."
        )


def surrogate(
    calibration: Calibration, network: nn.Module, kind: type[Surrogate], bottleneck: Bottleneck | str
) -> Surrogate:
    """The surrogate of a network that this calibration is of."""
    return kind.around(network, copied(calibration), bottleneck)


def spaces(calibration: Calibration) -> list[Space]:
    """The spaces of inputs and of solutions."""
    return [Space.from_state(state) for state in calibration["info"]["spaces"]]
