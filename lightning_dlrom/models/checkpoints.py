"""The checkpoint's format, and the migration of its earlier versions."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.state import outline, packed
from lightning_dlrom.nn.networks import Codec, Finish
from lightning_dlrom.storage import Format
from lightning_dlrom.storage.frozen import thaw

CHECKPOINT = Format("checkpoint", 4)


def migrate(checkpoint: dict[str, Any], classes: list[type[torch.nn.Module]]) -> None:
    """Bring a checkpoint of version 1 or 2 to the present version, in place.

    Those kept all in an entry `dlrom`: frozen networks, the best and the last weights, and the kernel correction.
    Version 3 needs nothing: version 4 only adds layers, and entries of the plan that have defaults.

    Args:
        checkpoint: As loaded.
        classes: The user's own network classes.
    """
    CHECKPOINT.check(checkpoint, "The checkpoint")
    if "dlrom" not in checkpoint:
        return
    old = checkpoint.pop("dlrom")
    frozen, plan = old["networks"], Plan(**old["plan"])
    if frozen["attributes"].pop("through_encoder", False):
        frozen["class"] += "ThroughEncoder"
        plan = Plan(**old["plan"], kernel_worthwhile=0.95, kernel_bilinear=False)
    networks = thaw(frozen, classes)
    last = {f"networks.{key}": x.clone() for key, x in (old["last"] or networks.state_dict()).items()}
    if "weights" in old["best"]:
        networks.load_state_dict(old["best"]["weights"])
    corrected: Any = old["best"].get("finish") and thaw(old["best"]["finish"])
    finish = None if corrected is None else Finish(False, corrected.correction, corrected.share)

    parts = {"codec": _codec(old["codec"], networks), "networks": networks, "finish": finish}
    state = {key: x for key, x in checkpoint["state_dict"].items() if not key.startswith(("codec.", "networks."))}
    for name, part in parts.items():
        state.update({} if part is None else part.state_dict(prefix=f"{name}."))
    description = {
        "parts": {name: outline(part, name) for name, part in parts.items()},
        "plan": asdict(plan),
        "choices": {},
        "identity": {**old["identity"], "read_as_checkpoint_2": True},
        "steps_taken": checkpoint["global_step"],
        "calibration": None,
    }
    checkpoint.update(CHECKPOINT.stamp, state_dict={**state, **packed(description)})
    if "optimizer_states" in checkpoint:
        checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]
        checkpoint["callbacks"].update(BestWeights={"last": last, "rng": old["rng"]}, DivergenceCheck=old["history"])


def _codec(frozen: dict[str, Any], networks: torch.nn.Module) -> torch.nn.Module:
    if not frozen["class"].endswith("Codec"):  # An invertible operator kept only its norm there.
        size, dtype = len(frozen["buffers"]["pointers"]), next(networks.parameters()).dtype
        return Codec.reshaping((size,), (size,), np.ones(size), dtype)
    names = {"reader": "from_input", "packer": "from_solution", "writer": "to_solution"}
    children = {names[key]: child for key, child in frozen["children"].items()}
    return thaw({**frozen, "children": {**children, "projection": None}})
