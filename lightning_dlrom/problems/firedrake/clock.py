"""Time steps by Irksome's implicit Runge-Kutta schemes.

A step from u solves for the rates k₁..kₛ at its stages, and ends at u + Δt Σᵢ bᵢkᵢ.
"""

import math
import sys
from importlib import import_module
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems.firedrake.equations import Equations
from lightning_dlrom.problems.firedrake.statement import Evolution
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array

# Irksome's family and the number of stages.
SCHEMES = {
    "radau": ("RadauIIA", 2),
    "gauss": ("GaussLegendre", 2),
    "midpoint": ("GaussLegendre", 1),
    "euler": ("RadauIIA", 1),
}


def irksome() -> Any:
    """Irksome, however late it is imported."""
    if "irksome" not in sys.modules:
        fd.Constant  # noqa: B018 (Firedrake must be imported first)
        from ufl.corealg.multifunction import MultiFunction

        # It adds a type to UFL, and refuses to if UFL has tables of handlers. They are made again on demand.
        MultiFunction._handlers_cache.clear()
    return import_module("irksome")


class Clock:
    """The steps of a problem, and the present one.

    Attributes:
        t: The Constant that the problem's methods get.
        step: The present step, from 0.
        saved: The numbers of steps after which a state is kept.
        fractions: The times within a step, as shares of it, at which anything is evaluated.
        weights: Δt bᵢ.
    """

    def __init__(self, timing: Evolution) -> None:
        if min(timing.steps, timing.saved) < 1 or timing.steps % timing.saved or not timing.end_time > 0:
            raise InputError(
                f"saved = {timing.saved} must divide steps = {timing.steps}, and they and end_time must be positive."
            )
        self.end_time, self.steps, self.dt = timing.end_time, timing.steps, timing.end_time / timing.steps
        stride = timing.steps // timing.saved
        self.saved = range(0 if timing.include_start else stride, timing.steps + 1, stride)
        self._tableau = _tableau(timing.scheme)
        self.fractions = np.unique(np.round([0, *self._tableau.c, 1], 14))
        self.weights: Array = self.dt * np.asarray(self._tableau.b, float)
        self.t, self._begun, self.step = fd.Constant(0.0), fd.Constant(0.0), 0

    @property
    def times(self) -> Array:
        """Those of the saved states."""
        return self.end_time * np.array(self.saved) / self.steps

    def set(self, steps_taken: int) -> None:
        """Stand at the time after so many steps."""
        self.step = min(steps_taken, self.steps - 1)
        self.t.dat.data_wo[...], self._begun.dat.data_wo[...] = steps_taken * self.dt, self.step * self.dt

    def shape_functions(self) -> list[Any]:
        """For each of `fractions`, the polynomial in t that is 1 there and 0 at the others."""
        share = (self.t - self._begun) / self.dt
        return [
            math.prod((share - other) / (own - other) for other in self.fractions.tolist() if other != own)
            for own in self.fractions.tolist()
        ]

    def stage_equations(self, form: Any, u: Any, conditions: list[Any]) -> Equations:
        """The equations for the rates, from a form that holds Irksome's Dt(u)."""
        rates = fd.Function(fd.MixedFunctionSpace(list(u.function_space()) * len(self.weights)))
        form, conditions = irksome().getForm(form, self._tableau, self.t, fd.Constant(self.dt), u, rates, conditions)
        return Equations(form, rates, conditions)


def _tableau(scheme: Any) -> Any:
    if not isinstance(scheme, tuple) and scheme not in SCHEMES:
        raise InputError(
            f"scheme must be one of {', '.join(map(repr, SCHEMES))}, or the name of an implicit Butcher tableau of "
            f"Irksome with its arguments, such as ('RadauIIA', 3); not {scheme!r}."
        )
    family, *arguments = SCHEMES.get(scheme, scheme)
    return getattr(irksome(), family)(*arguments)
