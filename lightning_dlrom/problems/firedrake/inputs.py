"""A problem's inputs as the UFL objects that its methods get: numbers, fields, boundary fields and processes."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems.firedrake.clock import Clock
from lightning_dlrom.problems.firedrake.spaces import Layout, set_values
from lightning_dlrom.problems.firedrake.statement import Equation
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spaces.domains import PRINTED
from lightning_dlrom.spaces.evaluation import evaluation

TIME_MESH = "time"


class Coefficient(NamedTuple):
    """A Function or Constant in the forms, and the matrix from an input's values to its own."""

    terminal: Any
    matrix: sp.csr_array


class Input(ABC):
    """One named input.

    Attributes:
        symbol: What the problem's methods get.
        space: That of its values.
    """

    symbol: Any
    space: Space

    @abstractmethod
    def coefficients(self) -> list[Coefficient]:
        """What the symbol is made of, in the present time step."""

    def write(self, values: Array) -> None:
        """Give the symbol these values."""
        for terminal, matrix in self.coefficients():
            set_values(terminal, matrix @ values)


class Number(Input):
    """A Constant."""

    def __init__(self, name: str) -> None:
        self.symbol, self.space = fd.Constant(1.0), Space.parameters([name])
        self._coefficients = [Coefficient(self.symbol, sp.eye_array(1, format="csr"))]

    def coefficients(self) -> list[Coefficient]:
        return self._coefficients


class OnMesh(Input):
    """A Function in the given space."""

    def __init__(self, layout: Layout) -> None:
        self.symbol, self.space, self._matrix = fd.Function(layout.function_space), layout.space, layout.to_firedrake

    def coefficients(self) -> list[Coefficient]:
        return [Coefficient(self.symbol, self._matrix)]


class OnBoundary(OnMesh):
    """Values on a part of the boundary, as a Function on the whole mesh that is zero at its other nodes."""

    def __init__(self, name: str, layout: Layout, mesh: Any) -> None:
        space = layout.function_space
        if space.ufl_element().family() not in ("Lagrange", "Q"):
            raise InputError(f'The input {name!r} lies on a boundary, so its element must be continuous: "CG".')
        degree, shape = space.ufl_element().degree(), space.value_shape
        whole = Layout(
            fd.TensorFunctionSpace(mesh, "CG", degree, shape) if shape else fd.FunctionSpace(mesh, "CG", degree)
        )
        super().__init__(whole)
        ours, theirs = layout.space.field(), whole.space.field()
        same_node = KDTree(theirs.nodes).query(ours.nodes)[1]
        places = theirs.dofs[..., same_node].ravel(), ours.dofs.ravel()
        injection = sp.csr_array((np.ones(layout.space.size), places), shape=(whole.space.size, layout.space.size))
        self.space, self._matrix = layout.space, sp.csr_array(whole.to_firedrake @ injection)


class InTime(Input):
    """A process q(t): within a step, the polynomial in t that has its values at the times that the scheme uses."""

    def __init__(self, name: str, layout: Layout, clock: Clock) -> None:
        self.space, self._clock, field = layout.space, clock, layout.space.field()
        first, last = field.corners.min(), field.corners.max()  # type: ignore[union-attr]
        if layout.function_space.value_shape or max(first, clock.end_time - last) > PRINTED * clock.end_time:
            raise InputError(
                f"The input {name!r} is a process in time, so it must be a scalar on an interval that covers 0 to "
                f"{clock.end_time}; its mesh spans {first:g} to {last:g}. Return self.time_space() from input_space."
            )
        times = clock.dt * (np.arange(clock.steps)[:, None] + clock.fractions)
        # Just inside the step, since a process may jump where steps meet.
        times += 1e-9 * (times.mean(axis=1, keepdims=True) - times)
        at_times = evaluation(field, times.reshape(-1, 1))[0]
        constants = [fd.Constant(1.0) for _ in clock.fractions]
        self._coefficients = [
            [Coefficient(constant, at_times[[step * len(constants) + j]]) for j, constant in enumerate(constants)]
            for step in range(clock.steps)
        ]
        self.symbol = sum(constant * shape for constant, shape in zip(constants, clock.shape_functions(), strict=True))
        self.function = OnMesh(layout)

    def coefficients(self) -> list[Coefficient]:
        return self._coefficients[self._clock.step]


class Inputs:
    """All inputs of a problem on a mesh.

    Attributes:
        space: That of a flat input.
        symbols: What the problem's methods get, by name.
    """

    def __init__(self, problem: Equation, mesh: Any, clock: Clock | None, whole_processes: bool = False) -> None:
        """With `whole_processes`, a process is a Function on its interval, for code that takes its own steps."""
        self._inputs = {name: _input(problem, name, mesh, clock) for name in problem.laws()}
        if whole_processes:
            self._inputs = {name: getattr(each, "function", each) for name, each in self._inputs.items()}
        self.space = problem.assemble_input_space(lambda name: self._inputs[name].space)
        self.symbols = {name: each.symbol for name, each in self._inputs.items()}
        ends = np.cumsum([0] + [each.space.size for each in self._inputs.values()])
        self._parts = [(each, slice(*ends[i : i + 2])) for i, each in enumerate(self._inputs.values())]

    def write(self, mu: Array, only_processes: bool = False) -> None:
        """Give the symbols a flat input, at the clock's present step."""
        for each, part in self._parts:
            if not only_processes or isinstance(each, InTime):
                each.write(mu[part])

    def changes(self, directions: Array) -> list[tuple[Any, Array]]:
        """Each Function and Constant, with its change for each column of changes of the flat input."""
        return [
            (terminal, matrix @ directions[part])
            for each, part in self._parts
            for terminal, matrix in each.coefficients()
        ]


def _input(problem: Equation, name: str, mesh: Any, clock: Clock | None) -> Input:
    """The kind of an input follows from the mesh of its space."""
    if problem.laws()[name].n_parameters == 1:
        return Number(name)
    layout = Layout(problem.input_space(mesh, name), problem.input_norm)
    own = layout.function_space.mesh()
    is_lower = own.topological_dimension < mesh.topological_dimension
    if is_lower and own.submesh_parent is not None:
        return OnBoundary(name, layout, mesh)
    if clock is not None and own.geometric_dimension == 1 and (is_lower or own.name == TIME_MESH):
        return InTime(name, layout, clock)
    return OnMesh(layout)
