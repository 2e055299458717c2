"""A model's arguments as plain values, which a checkpoint can hold without code."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from lightning_dlrom.errors import InputError
from lightning_dlrom.training.soap import SOAP

_LIBRARY = "lightning_dlrom."


class _NeedsCode(Exception):
    """A value that only code could make again."""


def constructor_arguments(model: object) -> tuple[dict[str, Any], set[str]]:
    """The arguments of each `__init__` of a model that is running now, from its own class to its bases.

    Returns:
        Their values by name, and the names that the model's own class can be called with again.
    """
    calls, frame = [], inspect.currentframe()
    while frame is not None:
        call = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and call.args and call.locals.get(call.args[0]) is model:
            named = {name: call.locals[name] for name in call.args[1:] if name in call.locals}
            unnamed = len(call.locals.get(call.varargs, ())) if call.varargs else 0
            calls.append(({**named, **(call.locals.get(call.keywords, {}) if call.keywords else {})}, unnamed))
        frame = frame.f_back
    outermost, forwarded = calls[-1]
    # Values that came as *args get their names from the first base that spells them out.
    spelled_out = next(values for values, unnamed in reversed(calls) if not unnamed)
    arguments = {name: value for values, _ in calls for name, value in values.items()}
    return arguments, {*outermost, *list(spelled_out)[:forwarded]}


def is_describable(value: Any) -> bool:
    """Whether a value can be written as plain ones."""
    return bool(described({"value": value}))


def described(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that can be written as plain values. The others, such as networks, are left out."""
    found = {}
    for name, value in arguments.items():
        try:
            found[name] = _optimizer(value) if name == "optimizer" and callable(value) else _plain(value)
        except _NeedsCode:
            continue
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor) or type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, np.ndarray):
        return {"$array": torch.tensor(value)}
    if isinstance(value, Path):
        return {"$path": str(value)}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and "<locals>" not in type(value).__qualname__:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return {"$class": _name(type(value)), "arguments": _plain(fields)}
    raise _NeedsCode


def _name(kind: type) -> str:
    # The library's classes go by their own name alone, so that their files can move.
    ours = kind.__module__.startswith(_LIBRARY)
    return _LIBRARY + kind.__name__ if ours else f"{kind.__module__}:{kind.__qualname__}"


def _optimizer(make: Callable[..., Optimizer]) -> dict[str, Any]:
    """Whatever makes one of torch's optimisers or SOAP, by the optimiser that it makes."""
    try:
        made = make([torch.nn.Parameter(torch.zeros(2, 2))])
    except Exception as error:  # It may pick the real parameters apart.
        raise _NeedsCode from error
    kind = type(made)
    if kind is not SOAP and getattr(torch.optim, kind.__name__, None) is not kind:
        raise _NeedsCode
    options = {key: value for key, value in made.defaults.items() if key in inspect.signature(kind).parameters}
    return {"$optimizer": kind.__name__, "arguments": _plain(options)}


def revived(value: Any) -> Any:
    """An argument from its description. Only dataclasses that are imported already are made, so no file runs code."""
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if type(value) is not dict:
        return value
    if "$array" in value:
        return value["$array"].numpy(force=True)
    if "$path" in value:
        return Path(value["$path"])
    if "$optimizer" in value:
        kind = SOAP if value["$optimizer"] == "SOAP" else getattr(torch.optim, value["$optimizer"])
        return partial(kind, **value["arguments"])
    if "$class" in value:
        return _dataclass(value["$class"])(**revived(value["arguments"]))
    return {key: revived(item) for key, item in value.items()}


def _dataclass(name: str) -> type:
    home, _, path = name.rpartition(":")
    if not home:
        from lightning_dlrom.models import compressed, invertible, local, loss, paper, search

        modules = compressed, invertible, local, loss, paper, search  # The last imports every family.
        found = next((vars(m)[short] for m in modules if (short := name.removeprefix(_LIBRARY)) in vars(m)), None)
    else:
        found = sys.modules.get(home)
        for part in path.split("."):
            found = getattr(found, part, None)
    if not (isinstance(found, type) and dataclasses.is_dataclass(found)):
        raise InputError(f"The checkpoint's options hold a {name}, and loading imports nothing. Import it first.")
    return found
