"""Networks as plain data, so that `weights_only=True` loads them and no code comes from a file."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.storage.layer_names import class_named, name_of
from lightning_dlrom.storage.layer_upgrades import upgraded

_MACHINERY = set(vars(nn.Module()))
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)
# Functions that networks commonly keep as an attribute, as in `self.activation = F.gelu`.
_FUNCTIONS = {
    f"{home.__name__}.{name}": getattr(home, name)
    for home in (torch, nn.functional)
    for name in ("relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid", "sin")
    if hasattr(home, name)
}


class Options(dict[str, Any]):
    """A dict whose entries are attributes too, as a LightningModule's `hparams` are."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def freeze(module: nn.Module) -> dict[str, Any]:
    """Describe a network by class names, attributes and tensors. The tensors are not copied.

    An attribute or a submodule that a file cannot hold is refused, unless the class sets `stores_what_it_can`.

    >>> thaw(freeze(nn.Sequential(nn.Linear(2, 3), nn.Tanh())))[0]
    Linear(in_features=2, out_features=3, bias=True)
    """
    kind, attributes, children = type(module), {}, {}
    if module._forward_hooks or module._forward_pre_hooks or nn.utils.parametrize.is_parametrized(module):
        raise InputError(
            f"{kind.__name__} has forward hooks or parametrizations, which a file cannot hold. "
            "Move what they do into its forward method."
        )
    if_need_be_left_out = suppress(InputError) if getattr(kind, "stores_what_it_can", False) else nullcontext()
    for key in sorted(vars(module).keys() - _MACHINERY):
        with if_need_be_left_out:
            attributes[key] = _plain(vars(module)[key], f"{kind.__name__}.{key}")
    for key, child in module._modules.items():
        with if_need_be_left_out:
            children[key] = None if child is None else freeze(child)
    return {
        "class": name_of(kind),
        "attributes": attributes,
        "parameters": {key: None if p is None else p.detach() for key, p in module._parameters.items()},
        "fixed": [key for key, p in module._parameters.items() if p is not None and not p.requires_grad],
        "buffers": dict(module._buffers),
        "transient": sorted(module._non_persistent_buffers_set),
        "children": children,
    }


def thaw(frozen: dict[str, Any], classes: Iterable[type[nn.Module]] = ()) -> nn.Module:
    """Rebuild a network from torch's layers, this library's, and the given classes."""
    frozen, classes = upgraded(frozen, freeze), tuple(classes)
    kind = class_named(frozen["class"], classes)
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update({key: _restored(value) for key, value in frozen["attributes"].items() if key not in _MACHINERY})
    for key, value in frozen["parameters"].items():
        module._parameters[key] = None if value is None else nn.Parameter(value, key not in frozen["fixed"])
    module._buffers.update(frozen["buffers"])
    module._non_persistent_buffers_set.update(frozen["transient"])
    module._modules.update({key: child and thaw(child, classes) for key, child in frozen["children"].items()})
    return module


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
        items = {key: _plain(item, where) for key, item in value.items()}
        return {"$options": items} if isinstance(value, Options) else items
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
            return value["$array"].numpy(force=True)
        if "$function" in value:
            return _FUNCTIONS[value["$function"]]
        if "$options" in value:
            return Options(value["$options"])
        return {key: _restored(item) for key, item in value.items()}
    return type(value)(map(_restored, value)) if type(value) in (list, tuple) else value
