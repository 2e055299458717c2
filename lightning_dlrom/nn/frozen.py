"""Networks as plain data, so that `weights_only=True` loads them and no code comes from a file."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.errors import InputError, StorageError

_OWN = "lightning_dlrom.nn."
_MACHINERY = {*vars(nn.Module()), "_is_fsdp_managed_module", "_fsdp_use_orig_params"}
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)
# Functions that networks commonly keep as an attribute, as in `self.activation = F.gelu`.
_FUNCTIONS = {
    f"{home.__name__}.{name}": getattr(home, name)
    for home in (torch, nn.functional)
    for name in ("relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid", "sin")
    if hasattr(home, name)
}


def freeze(module: nn.Module) -> dict[str, Any]:
    """Describe a network by class names, attributes and tensors. The tensors are not copied.

    >>> thaw(freeze(nn.Sequential(nn.Linear(2, 3), nn.Tanh())))[0]
    Linear(in_features=2, out_features=3, bias=True)
    """
    # FSDP subclasses and hooks the module that it shards.
    sharded = type(module).__name__.startswith("FSDP")
    kind = type(module).__bases__[-1] if sharded else type(module)
    hooked = not sharded and (module._forward_hooks or module._forward_pre_hooks)
    if hooked or nn.utils.parametrize.is_parametrized(module):
        raise InputError(
            f"{kind.__name__} has forward hooks or parametrizations, which a file cannot hold. "
            "Move what they do into its forward method."
        )
    if getattr(nn, kind.__name__, None) is kind:
        name = f"torch.nn.{kind.__name__}"
    else:
        name = f"{kind.__module__}.{kind.__name__}" if kind.__module__.startswith(_OWN) else kind.__name__
    attributes = {
        key: value
        for key, value in vars(module).items()
        if key not in _MACHINERY and not key.startswith("__composable")
    }
    return {
        "class": name,
        "attributes": {key: _plain(value, f"{kind.__name__}.{key}") for key, value in attributes.items()},
        "parameters": {key: None if p is None else p.detach() for key, p in module._parameters.items()},
        "fixed": [key for key, p in module._parameters.items() if p is not None and not p.requires_grad],
        "buffers": dict(module._buffers),
        "transient": sorted(module._non_persistent_buffers_set),
        "children": {key: None if child is None else freeze(child) for key, child in module._modules.items()},
    }


def thaw(frozen: dict[str, Any], classes: Iterable[type[nn.Module]] = ()) -> nn.Module:
    """Rebuild a network from torch's layers, this library's, and the given classes."""
    classes = tuple(classes)
    kind = _find(frozen["class"], classes)
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update({key: _restored(value) for key, value in frozen["attributes"].items() if key not in _MACHINERY})
    for key, value in frozen["parameters"].items():
        module._parameters[key] = None if value is None else nn.Parameter(value, key not in frozen["fixed"])
    module._buffers.update(frozen["buffers"])
    module._non_persistent_buffers_set.update(frozen["transient"])
    module._modules.update({key: child and thaw(child, classes) for key, child in frozen["children"].items()})
    return module


def _find(name: str, classes: tuple[type[nn.Module], ...]) -> type[nn.Module]:
    home, _, short = name.rpartition(".")
    if home == "torch.nn" or name.startswith(_OWN):
        kind = getattr(import_module(home), short, None)
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise StorageError(f"The file names an unknown layer, {name}. Upgrade lightning_dlrom and torch.")
        return kind
    for kind in classes:
        if kind.__name__ == name:
            return kind
    raise InputError(
        f"The file holds a network of your own class {name}, and loading runs no code from a file. "
        f"Pass the class, as in load(path, classes=[{name}]), or use `export`, whose result needs none."
    )


def _plain(value: Any, where: str) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (*_PLAIN, Tensor)):
        return value
    if isinstance(value, np.ndarray):
        return {"$array": torch.tensor(value)}
    if type(value) in (list, tuple):
        return type(value)(_plain(item, where) for item in value)
    if isinstance(value, dict):
        return {key: _plain(item, where) for key, item in value.items()}
    for name, function in _FUNCTIONS.items():
        if value is function:
            return {"$function": name}
    raise InputError(
        f"{where} is a {type(value).__name__}, which a file cannot hold without code. Keep numbers, "
        "text, lists, tensors and nn.Modules as attributes, and make anything else a method."
    )


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        if "$array" in value:
            return value["$array"].numpy()
        if "$function" in value:
            return _FUNCTIONS[value["$function"]]
        return {key: _restored(item) for key, item in value.items()}
    return type(value)(map(_restored, value)) if type(value) in (list, tuple) else value
