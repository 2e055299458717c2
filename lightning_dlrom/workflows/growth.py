"""A fit in a folder that holds the same fit on fewer snapshots: what is kept of that one."""

import copy
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from torch import Tensor, nn

from lightning_dlrom.assessment.scores import score
from lightning_dlrom.choices import Choice
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.checkpoints import migrate
from lightning_dlrom.models.dlrom import DLROM
from lightning_dlrom.models.held_out import network_errors
from lightning_dlrom.models.state import unpacked
from lightning_dlrom.nn.networks import PhysicalNetworks
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Indices
from lightning_dlrom.storage import atomic, map_leaves, write_text
from lightning_dlrom.storage.frozen import thaw
from lightning_dlrom.workflows.run import Run

SPLITS = ("train", "val", "calibration", "test")


def size_of(options: dict[str, Any]) -> int | None:
    """The `--data.n_snapshots` among a run's options, if it has one."""
    size: int | None = options.get("data", {}).get("n_snapshots")
    return size


def keep_results(folder: Path) -> None:
    """Copy the surrogate of a finished fit to `earlier/`, with its figures and options, before another replaces it."""
    metrics = folder / "metrics.json"
    if not (metrics.exists() and (folder / "surrogate.pt").exists()):
        return
    content = metrics.read_bytes()
    solves = sum(json.loads(content)[f"n_{split}"] for split in SPLITS)
    kept = folder / "earlier" / f"{solves}-solves-{hashlib.sha256(content).hexdigest()[:6]}"
    for name in ("surrogate.pt", "config.yaml", "metrics.json"):
        if (folder / name).exists() and not (kept / name).exists():
            with atomic(kept / name) as partial:
                shutil.copyfile(folder / name, partial)


def renew_config(run: Run) -> None:
    """Have `config.yaml` describe the surrogate that has just been saved."""
    if run.options:
        write_text(run.folder / "config.yaml", yaml.safe_dump(run.options, sort_keys=False))


def learnt_from(snapshots: Snapshots) -> Indices:
    """The true solves that a fit learns from or chooses by."""
    return np.union1d(*(snapshots.solved.inputs.splits[name] for name in SPLITS[:2]))  # type: ignore[index]


def judges_any(snapshots: Snapshots, rows: Indices) -> bool:
    """Whether any of some rows tests or calibrates."""
    return any(np.isin(snapshots.inputs.splits[name], rows).any() for name in SPLITS[2:])  # type: ignore[index]


def keep_training(model: DLROM, data: ProblemDataModule, checkpoint: dict[str, Any]) -> None:
    """Start a built model from the networks of a checkpoint on fewer snapshots, where that is sound and helps."""
    if not model.plan.trains:
        return
    migrate(checkpoint, model.own_classes())
    earlier, size = unpacked(checkpoint["state_dict"]), size_of(checkpoint["options"]) or 0
    codec: Any
    networks: Any
    codec, networks = (
        thaw(map_leaves(earlier["parts"][name], Tensor, Tensor.clone), model.own_classes())
        for name in ("codec", "networks")
    )
    snapshots = data.load()

    def error(*parts: Any) -> float:
        return score(
            *network_errors(PhysicalNetworks.of(*parts).chain(), snapshots, snapshots.outputs), model.loss.floor
        )

    is_kept = False
    if model.codec.offset is not None:
        why = "the networks work between POD bases, which the new snapshots change"
    elif _shapes(networks) != _shapes(model.networks):
        why = "other networks suit the new snapshots better"
    elif (rows := _rows_of(data, size, earlier["identity"])) is None:
        why = "they were trained on another set"
    elif judges_any(snapshots, rows):
        why = "some solves that they were trained on now calibrate the bound"
    else:
        is_kept = error(networks.eval(), codec) < error(model.networks.eval(), model.codec)
        why = f"those from {size} solves are {'ahead of' if is_kept else 'behind'} the new ones on validation"
        model.codec, model.networks = (codec, networks) if is_kept else (model.codec, model.networks)
        model.train()
    model.choices["earlier_weights"] = Choice(is_kept, why, "--overwrite")


def _shapes(networks: nn.Module) -> list[tuple[str, Any]]:
    return [(name, x.shape) for name, x in networks.named_parameters()]


def _rows_of(data: ProblemDataModule, size: int, identity: dict[str, Any]) -> Indices | None:
    """The solves that a model of that identity learnt from, if its set is the first so many of this one."""
    if size > data.n_snapshots:
        return None
    with data.solver():
        smaller = copy.copy(data)
        smaller.resize(size)
        try:
            return learnt_from(smaller.load_as(identity))
        except InputError:
            return None
