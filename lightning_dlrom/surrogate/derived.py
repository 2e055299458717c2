"""The surrogates of derived outputs, within the surrogate of the solution."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_dlrom.storage.frozen import freeze
from lightning_dlrom.surrogate.bottleneck import frozen_bottleneck


class DerivedByName(dict[str, Any]):
    """A dict that says what to do about a name that it lacks."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"There is no derived output {name!r}; this surrogate has {', '.join(self) or 'none'}. To get it, add it "
            "to the problem's `derived` and fit again, which costs no solves."
        )


def after(solution: nn.Module, network: nn.Module) -> nn.Module | None:
    """What a derived output's network does to the predicted solution; None if it works from the input instead."""
    first, *rest = network.children()
    return rest[0] if first is solution else None


def frozen_derived(derived: Mapping[str, Any], solution: nn.Module) -> dict[str, Any]:
    """Derived surrogates as plain data, without what they share with the solution's: network, guard, inputs and law."""
    frozen = {}
    for name, one in derived.items():
        head = after(solution, one.network)
        frozen[name] = {
            "network": freeze(one.network if head is None else head),
            "reads_solution": head is not None,
            "error_scale": None if one.error_scale is None else freeze(one.error_scale),
            "bottleneck": frozen_bottleneck(one.bottleneck),
            "space": one.info["spaces"][1],
            "info": {key: value for key, value in one.info.items() if key != "spaces"},
        }
    return frozen
