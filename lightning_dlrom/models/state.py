"""A `state_dict` that says what its tensors make up, so that it also loads into a model that is not built yet.

Only the `state_dict` comes back from the workers of `ddp_spawn`, so it must hold the whole result. It stays a
dict of tensors: the description is JSON in a tensor of bytes, and names the other entries by their keys.
"""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.storage.frozen import freeze

DESCRIPTION = "description"


def outline(module: nn.Module | None, name: str) -> Any:
    """A frozen module, with each tensor of its `state_dict` replaced by that tensor's key and shape."""
    return None if module is None else outline_of_frozen(freeze(unsharded(module)), name)


def unsharded(module: nn.Module) -> nn.Module:
    """The module, or the plain one of the same structure that a strategy has made it stand for."""
    return vars(module).get("stands_for", module)


def outline_of_frozen(frozen: dict[str, Any], name: str) -> dict[str, Any]:
    """As `outline`, from a module that is frozen already."""

    def keyed(tensors: dict[str, Tensor | None]) -> dict[str, Any]:
        return {
            key: x if x is None or key in frozen["transient"] else {"$key": f"{name}.{key}", "shape": list(x.shape)}
            for key, x in tensors.items()
        }

    children = {key: child and outline_of_frozen(child, f"{name}.{key}") for key, child in frozen["children"].items()}
    return {
        **frozen,
        "parameters": keyed(frozen["parameters"]),
        "buffers": keyed(frozen["buffers"]),
        "children": children,
    }


def packed(description: Any) -> dict[str, Tensor]:
    """The entries of a `state_dict` that hold a tree of plain values, arrays and tensors."""
    entries: dict[str, Tensor] = {}

    def stored(tensor: Tensor) -> str:
        entries[key := f"{DESCRIPTION}.{len(entries)}"] = tensor
        return key

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"$key": stored(value)}
        if isinstance(value, np.ndarray):
            return {"$numpy": stored(torch.tensor(value))}
        if isinstance(value, torch.dtype | torch.device):
            return {f"${type(value).__name__}": str(value).removeprefix("torch.")}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, dict):
            return {"$items": plain([list(pair) for pair in value.items()])}
        if isinstance(value, list | tuple):
            items = [plain(item) for item in value]
            return items if isinstance(value, list) else {"$tuple": items}
        return value.item() if isinstance(value, np.generic) else value

    text = json.dumps(plain(description)).encode()
    return {DESCRIPTION: torch.tensor(np.frombuffer(text, np.uint8)), **entries}


def unpacked(state: dict[str, Tensor]) -> Any:
    """The tree that `packed` stored, with the state's tensors in place of all keys."""
    tags: dict[str, Any] = {
        "$key": lambda key: state[key],
        "$numpy": lambda key: state[key].numpy(force=True),
        "$dtype": lambda name: vars(torch)[name],
        "$device": torch.device,
        "$items": dict,
        "$tuple": tuple,
    }

    def restored(node: dict[str, Any]) -> Any:
        tag = next((tag for tag in tags if tag in node), None)
        return node if tag is None else tags[tag](node[tag])

    return json.loads(state[DESCRIPTION].numpy(force=True).tobytes(), object_hook=restored)


def same_structure(module: nn.Module | None, frozen: dict[str, Any] | None, name: str) -> bool:
    """Whether a module can take the tensors of a frozen one in place."""
    if module is None or frozen is None:
        return module is None and frozen is None
    ours, theirs = packed(outline(module, name)), packed(outline_of_frozen(frozen, name))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key].cpu(), theirs[key].cpu()) for key in ours)
