"""The derivatives of a form by what it depends on, from UFL."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_dlrom.problems.firedrake.equations import Equations, joined_blocks
from lightning_dlrom.problems.firedrake.spaces import values_of
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array


class Partials:
    """∂R/∂c for Functions and Constants c, and for the mesh's coordinates. Each form is compiled on first use."""

    def __init__(self, equations: Equations) -> None:
        self._equations, self._assemblers = equations, dict[int, Callable[[], Any]]()

    def matrix(self, terminal: Any) -> Any:
        """∂R/∂c at what the form's coefficients now hold, or None if R does not depend on c."""
        if id(terminal) not in self._assemblers:
            self._assemblers[id(terminal)] = self._assembler(terminal)
        return self._assemblers[id(terminal)]()

    def _assembler(self, terminal: Any) -> Callable[[], Any]:
        from firedrake.assemble import get_assembler
        from ufl.algorithms import expand_derivatives

        form, is_number = self._equations.form, isinstance(terminal, fd.Constant)
        derivative = fd.derivative(form, terminal, *[fd.Constant(1.0)] * is_number)
        if expand_derivatives(derivative).empty():
            return lambda: None
        if is_number:
            assemble_vector = get_assembler(derivative).assemble
            return lambda: values_of(assemble_vector())[:, None]
        options = {"mat_type": "nest", "sub_mat_type": "aij"} if len(self._equations.reals) else {"mat_type": "aij"}
        assemble = get_assembler(derivative, **options).assemble
        tensor = assemble()
        return lambda: joined_blocks(assemble(tensor=tensor).petscmat)

    def total(self, changes: list[tuple[Any, Array]]) -> Array:
        """δR = Σ (∂R/∂c) δc, given each c with its change in a column for each direction."""
        total = np.zeros((self._equations.space.dim(), changes[0][1].shape[1]))
        for terminal, change in changes:
            if change.any() and (matrix := self.matrix(terminal)) is not None:
                total += matrix @ change
        return total
