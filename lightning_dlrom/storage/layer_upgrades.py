"""Migrations of layers that were stored by module path, as in surrogates and snapshot sets of version 1."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_dlrom.storage.layer_names import OURS, class_named

Frozen = dict[str, Any]


def upgraded(frozen: Frozen, freeze: Callable[[nn.Module], Frozen]) -> Frozen:
    """One frozen layer as it would be stored today. Its children are left to their own turn."""
    if not frozen["class"].startswith(OURS + "nn.") or ":" in frozen["class"]:
        return frozen
    name = frozen["class"].rpartition(".")[2].lstrip("_")
    if name == "GaussianProcess":
        return freeze(_as_kernel_sum(frozen))
    frozen = {**frozen, "class": OURS + name}
    if name.endswith("KernelSum"):
        frozen["attributes"] = {**frozen["attributes"], "profile": "inverse multiquadric"}
        frozen["buffers"], frozen["children"] = {**frozen["buffers"], "bias": None}, {"warp": None}
    return frozen


def _as_kernel_sum(process: Frozen) -> nn.Module:
    """POD-GPR had a layer of its own: x ↦ (ρ(|s (w(x) − w(centres))|) + a (1 + x·centres)) · weights."""
    kernel_sum, warp_class = (class_named(OURS + name, ()) for name in ("KernelSum", "Warp"))
    logs, centres, weights = process["parameters"], process["buffers"]["centres"], process["buffers"]["weights"]
    linear, warp = logs["log_linear"].exp(), warp_class(logs["log_bends"].exp(), logs["shifts"])
    affine = linear * centres.T @ weights, linear * weights.sum(dim=0)
    return kernel_sum(
        torch.diag(logs["log_scales"].exp()), centres, weights, *affine, process["attributes"]["family"], warp
    )
