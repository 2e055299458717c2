"""Writing torch files, and checking that a saved network answers as the one in memory does."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.storage import atomic, map_leaves

# Answers agree if they differ by less than this share of their size: well above the round-off of float32 on
# another machine, and far below what a wrong layer does.
AGREEMENT = 1e-3


def answers(network: nn.Module, probes: Any) -> Any:
    """A network's flat float64 values for an array of flat inputs."""
    device = next(network.buffers()).device
    with torch.no_grad(), torch.autocast(device.type, enabled=False), warnings.catch_warnings(action="ignore"):
        return network(torch.tensor(probes, device=device)).flatten(1).double().numpy(force=True)


def agree(first: Any, second: Any) -> bool:
    """Whether two arrays of answers are the same but for round-off, in each of their columns."""
    if first.shape != second.shape:
        return False
    # A column's size is its own, since fields differ in unit; the second part allows for round-off at a zero.
    sizes = np.abs(np.nan_to_num(second, posinf=0.0, neginf=0.0)).max(axis=0)
    tolerance = AGREEMENT * (sizes + np.median(sizes) + AGREEMENT * sizes.max())
    return bool(np.isclose(first, second, rtol=0, atol=tolerance, equal_nan=True).all())


def copied(tree: Any) -> Any:
    """Nested plain values, with tensors of their own on the CPU."""
    return map_leaves(tree, Tensor, lambda tensor: tensor.detach().cpu().clone())


def save_tensors(path: Path, content: dict[str, Any], check: Callable[[dict[str, Any]], None] | None = None) -> None:
    """`torch.save`, atomically. `check` gets what the file loads as, and if it raises, nothing is written."""
    with atomic(path) as partial:
        with partial.open("wb") as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:
                # Torch's writer hides a full disk behind an error of its own.
                raise error.__context__ or error from None
        if check is not None:
            check(torch.load(partial, map_location="cpu", weights_only=True))
