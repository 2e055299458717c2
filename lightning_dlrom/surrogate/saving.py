"""Writing torch files, and checking that a saved network answers as the one in memory does."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.errors import TrainingError
from lightning_dlrom.storage import atomic, map_leaves
from lightning_dlrom.storage.frozen import freeze, thaw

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


def save_checked(path: Path, network: nn.Module, content: dict[str, Any], size: int) -> None:
    """Write a surrogate's content with its network of `size` inputs, unless that would answer otherwise once loaded."""
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise TrainingError("The weights are not finite, so no surrogate was written. Lower --model.lr.")
    probes = content["info"].get("probes")
    if probes is None or probes.shape[1] != size:
        probes = 1 + np.sin(np.arange(2.0 * size)).reshape(2, size) / 2  # Positive, in case logarithms are taken.
    expected = answers(network, probes)

    def check(loaded: dict[str, Any]) -> None:
        try:
            again = thaw(loaded["network"], [type(module) for module in network.modules()]).eval()
            cause = None if agree(answers(again, probes), expected) else "it gives other values"
        except Exception as error:  # A user's `forward` may raise anything.
            cause = str(error).rstrip(".")
        if cause is not None:
            raise TrainingError(
                f"The surrogate would not work once loaded ({cause}), so nothing was written. All that its "
                "layers use must be in attributes that are numbers, text, lists, tensors or modules."
            )

    content = {**content, "network": freeze(network), "check": {"inputs": probes, "answers": expected}}
    save_tensors(path, map_leaves(map_leaves(content, np.ndarray, torch.tensor), Tensor, Tensor.cpu), check)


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
