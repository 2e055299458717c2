"""Peers for Darcy that use the equation too: pyMOR's reduced basis, and the solver on a coarser mesh."""

import numpy as np
import scipy.sparse as sp

from benchmarks.peers import Predictor
from lightning_dlrom.fields import draw
from lightning_dlrom.problems.embedded import Diffusion
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array
from lightning_dlrom.spaces.evaluation import transfer
from recipes.darcy import Darcy

# Coefficients cost no solve, so empirical interpolation gets many of them, and far more terms than there are modes.
COEFFICIENTS, TERMS = 1000, 300


def reduced_basis(problem: Darcy, snapshots: Snapshots) -> Predictor:
    """Galerkin projection on the POD of the solves, with e^μ made affine by discrete empirical interpolation."""
    from pymor.algorithms.ei import deim
    from pymor.algorithms.pod import pod
    from pymor.core.logger import set_log_levels
    from pymor.models.basic import StationaryModel
    from pymor.operators.constructions import LincombOperator, VectorOperator
    from pymor.operators.numpy import NumpyMatrixOperator
    from pymor.parameters.functionals import ProjectionParameterFunctional
    from pymor.reductors.basic import StationaryRBReductor
    from pymor.vectorarrays.numpy import NumpyVectorSpace

    set_log_levels({"pymor": "ERROR"})
    diffusion, space = Diffusion(problem.cells), snapshots.outputs.space
    at_points = diffusion.quadrature((np.array([[1, 1, 4], [1, 4, 1]]) / 6, np.full(3, 1 / 6)))[2]

    def cell_means(mu: Array, rows: sp.csr_array = at_points) -> Array:
        return np.exp(mu @ rows.T).reshape(len(mu), -1, 3).mean(axis=2)

    sigmas = cell_means(draw(problem.law().sampler(snapshots.inputs.space), 1, range(COEFFICIENTS), stream=2))
    sigmas /= np.linalg.norm(sigmas, axis=1, keepdims=True)
    cells, terms, _ = deim(NumpyVectorSpace.from_numpy(sigmas.T), modes=TERMS, rtol=1e-7)
    terms, load = terms.to_numpy(), 10 * space.gram.sum(axis=1)
    matrices = [NumpyMatrixOperator(diffusion.equations(term, load).jacobian(load).tocsc()) for term in terms.T]
    weights = [ProjectionParameterFunctional("weights", len(matrices), i) for i in range(len(matrices))]
    vectors = matrices[0].source
    model = StationaryModel(LincombOperator(matrices, weights), VectorOperator(vectors.from_numpy(load[:, None])))
    modes = pod(vectors.from_numpy(snapshots.outputs.take(snapshots.outputs.splits["train"]).T), rtol=1e-10)[0]
    reductor = StationaryRBReductor(model, modes)
    reduced, sampled = reductor.reduce(), at_points[(3 * cells[:, None] + np.arange(3)).ravel()]

    def predict(mu: Array) -> Array:
        each = np.linalg.solve(terms[cells], cell_means(mu, sampled).T).T
        return np.array([reductor.reconstruct(reduced.solve({"weights": w})).to_numpy().ravel() for w in each])

    return predict


def coarse_mesh(problem: Darcy, snapshots: Snapshots) -> Predictor:
    """The solver on half as many cells a side, interpolated."""
    solver = Darcy(problem.cells // 2).solver("embedded")
    down, up = (
        transfer(snapshots.inputs.space, solver.input_space),
        transfer(solver.output_space, snapshots.outputs.space),
    )
    return lambda inputs: np.array([up @ solver(down @ mu) for mu in inputs])
