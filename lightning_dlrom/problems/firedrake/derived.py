"""Numbers and fields that UFL derives from a solution and its inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems.firedrake.spaces import Layout, interpolation, values_of
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array, Space

_PROJECTION = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-13}


class Derived:
    """One derived output, at whatever the solution and the inputs hold.

    Args:
        name: Its name.
        given: An integral, an expression, or an expression and the function space for it. An expression alone goes
            into the discontinuous space of one degree less than the solution's, which holds its gradients exactly.
        u: The solution.

    Attributes:
        space: That of its values.
        signature: Changes when its formula does.
    """

    def __init__(self, name: str, given: Any, u: Any) -> None:
        import ufl
        from firedrake.assemble import get_assembler

        self.evaluate: Callable[[], Array]
        if isinstance(given, ufl.Form) and not given.arguments():
            assemble = get_assembler(given).assemble
            self.space, self.signature = Space.parameters([name]), given.signature()
            self.evaluate = lambda: np.array([float(assemble())])
            return
        expression, space = given if isinstance(given, tuple) else (given, None)
        if not isinstance(expression, ufl.core.expr.Expr):
            raise InputError(
                f"The derived output {name!r} must be UFL: an integral such as p * fd.ds(4), an expression, or a pair "
                f"of an expression and its function space. It is {type(expression).__name__}; do not assemble it."
            )
        space = _default_space(expression, u) if space is None else space
        field = fd.Function(fd.FunctionSpace(space.mesh(), space.ufl_element(), name=name))
        layout, values = Layout(field.function_space()), _evaluation(expression, field)
        self.space = layout.space
        self.signature = (fd.inner(expression, fd.TestFunction(space)) * fd.dx).signature()
        self.evaluate = lambda: layout.from_firedrake @ values()


def _default_space(expression: Any, u: Any) -> Any:
    mesh, shape = u.function_space()[0].mesh(), expression.ufl_shape
    degree = max(int(np.max(piece.ufl_element().degree())) for piece in u.function_space())
    degree = max(degree - 1, 0)
    return fd.TensorFunctionSpace(mesh, "DG", degree, shape) if shape else fd.FunctionSpace(mesh, "DG", degree)


def _evaluation(expression: Any, field: Any) -> Callable[[], Array]:
    """Interpolation, unless cells share dofs: gradients jump there, and only a projection is then well defined."""
    if field.function_space().finat_element.is_dg():
        return interpolation(expression, field)
    projector = fd.Projector(expression, field, constant_jacobian=False, solver_parameters=_PROJECTION)
    return lambda: values_of(projector.project())
