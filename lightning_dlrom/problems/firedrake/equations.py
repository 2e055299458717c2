"""The algebraic equations R(w) = 0 of a steady problem or of one time step, on arrays of Firedrake's dofs."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.problems.firedrake.spaces import as_scipy, set_values, values_of
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.spaces import Array


class Equations:
    """A form with its boundary conditions, at whatever its coefficients hold at the time.

    Args:
        form: R, as a linear form.
        unknown: The Function w.
        conditions: Dirichlet conditions, and maybe equations on the boundary.

    Attributes:
        jacobian_form: ∂R/∂w.
        fixed: The dofs that Dirichlet conditions prescribe.
        is_homogeneous: Whether they are all zero.
        reals: The dofs of Real spaces, which are single numbers that belong to no node.
    """

    def __init__(self, form: Any, unknown: Any, conditions: list[Any]) -> None:
        from firedrake.assemble import get_assembler
        from ufl.algorithms import expand_derivatives

        self.form, self.unknown, self.conditions = form, unknown, conditions
        self.space = unknown.function_space()
        self.jacobian_form = expand_derivatives(fd.derivative(form, unknown))
        self.dirichlet = [condition for condition in conditions if isinstance(condition, fd.DirichletBC)]
        self.is_homogeneous = all(map(_is_zero, self.dirichlet))

        is_free = fd.Function(self.space)
        set_values(is_free, np.ones(self.space.dim()))
        for condition in self.dirichlet:
            condition.zero(is_free)
        self.fixed = np.flatnonzero(values_of(is_free) == 0)
        is_real = [piece.ufl_element().family() == "Real" for piece in self.space]
        self.reals = np.flatnonzero(np.repeat(is_real, [piece.dim() for piece in self.space]))

        self._scratch, self._residual = is_free, fd.Cofunction(self.space.dual())
        self._assemble_residual = get_assembler(form).assemble

    @property
    def is_affine(self) -> bool:
        """Whether one Newton step is exact."""
        return self.unknown not in self.jacobian_form.coefficients()

    def boundary_values(self) -> Array:
        """What the Dirichlet conditions now prescribe at the `fixed` dofs. Where they meet, the last one holds."""
        if self.is_homogeneous:
            return np.zeros(len(self.fixed))
        for condition in self.dirichlet:
            condition.apply(self._scratch)
        return values_of(self._scratch)[self.fixed]

    def residual(self, w: Array) -> Array:
        """R(w), with zeros at the fixed dofs. It leaves w in the unknown."""
        set_values(self.unknown, w)
        residual = values_of(self._assemble_residual(tensor=self._residual))
        residual[self.fixed] = 0
        return residual


class JacobianMatrix:
    """∂R/∂w as one PETSc matrix, with the identity's rows and columns at the fixed dofs."""

    def __init__(self, equations: Equations) -> None:
        from firedrake.assemble import get_assembler

        self._equations = equations
        if len(equations.reals):  # Firedrake assembles these only block by block.
            self._assemble = get_assembler(equations.jacobian_form, mat_type="nest", sub_mat_type="aij").assemble
        else:
            self._assemble = get_assembler(equations.jacobian_form, bcs=equations.dirichlet, mat_type="aij").assemble
        self._tensor = self._assemble()
        self.petsc = self._tensor.petscmat
        if len(equations.reals):
            self.petsc = fd.PETSc.Mat().createAIJ(equations.space.dim(), csr=self._joined(), comm=fd.COMM_SELF)

    def update(self) -> None:
        """Assemble at what the unknown and the coefficients now hold."""
        self._assemble(tensor=self._tensor)
        if len(self._equations.reals):
            self.petsc.setValuesCSR(*self._joined())
            self.petsc.assemble()

    def _joined(self) -> tuple[Any, Any, Array]:
        """The blocks as one matrix in CSR form. Zeros are kept, so that the pattern is the same each time."""
        whole, size = joined_blocks(self._tensor.petscmat).tocoo(), self._equations.space.dim()
        is_fixed = np.isin(np.arange(size), self._equations.fixed)
        values = np.where(is_fixed[whole.row] | is_fixed[whole.col], 0.0, whole.data)
        rows, columns = (np.append(index, np.arange(size)) for index in (whole.row, whole.col))
        matrix = sp.csr_array((np.append(values, is_fixed), (rows, columns)), shape=(size, size))
        return matrix.indptr.astype(fd.PETSc.IntType), matrix.indices.astype(fd.PETSc.IntType), matrix.data


def joined_blocks(matrix: Any) -> sp.sparray:
    """A copy of a matrix that Firedrake assembled, be it whole, nested, or the single row or column of a Real space."""
    if matrix.getType() == "nest":
        rows, columns = matrix.getNestSize()
        blocks = [[joined_blocks(matrix.getNestSubMatrix(i, j)) for j in range(columns)] for i in range(rows)]
        return sp.block_array(blocks)
    if matrix.getType() != "python":
        return as_scipy(matrix)
    (right, left), shape = matrix.createVecs(), matrix.getSize()
    one, line, multiply = (right, left, matrix.mult) if shape[1] == 1 else (left, right, matrix.multTranspose)
    one.set(1.0)
    multiply(one, line)
    return sp.coo_array((line.array_r.copy(), np.indices(shape).reshape(2, -1)), shape=shape)


def _is_zero(condition: Any) -> bool:
    from ufl.classes import Zero

    return isinstance(condition.function_arg, Zero)
