"""The POD regressions of scikit-learn, EZyRB and pyMOR. None can use more time, so they ignore `seconds`.

Each keeps as many output modes as its `tolerance` on the relative error needs.
"""

from typing import Any

import numpy as np

from benchmarks.peers.kernel import on_features
from benchmarks.peers.transforms import Predictor, Targets
from lightning_dlrom.spaces import Array

# About the least error that a POD by the method of snapshots resolves.
FINEST_TOLERANCE = 1e-7
# pyMOR takes no centre whose squared power function is under 1e-8. Scaling the kernel puts that below every ridge.
PYMOR_KERNEL_SCALE = 1e6
# Far below the distance between any two inputs.
SPIKE_LENGTH = 1e-9


@on_features
def kernel_ridge(x: Array, targets: Targets, gamma: float, alpha: float, tolerance: float) -> Predictor:
    """scikit-learn's PCA and kernel ridge regression."""
    from sklearn.decomposition import PCA
    from sklearn.kernel_ridge import KernelRidge

    basis, model = PCA(targets.rank(tolerance), random_state=0), KernelRidge(alpha=alpha, kernel="rbf", gamma=gamma)
    model.fit(x, basis.fit_transform(targets.rows))
    return lambda rows: basis.inverse_transform(model.predict(rows).reshape(len(rows), -1))


def _ezyrb(x: Array, targets: Targets, tolerance: float, approximation: Any) -> Predictor:
    from ezyrb import POD, Database, ReducedOrderModel

    method = "correlation_matrix" if len(targets.rows) < targets.rows.shape[1] else "svd"
    database = Database(x, targets.rows)
    rom = ReducedOrderModel(database, POD(method, rank=targets.rank(tolerance)), approximation).fit()
    return lambda rows: np.asarray(rom.predict(rows))


@on_features
def ezyrb_rbf(x: Array, targets: Targets, tolerance: float = FINEST_TOLERANCE, **options: Any) -> Predictor:
    """EZyRB's POD with radial basis functions."""
    from ezyrb import RBF

    return _ezyrb(x, targets, tolerance, RBF(**options))


@on_features
def ezyrb_gpr(x: Array, targets: Targets, length: float, nu: float, noise: float, tolerance: float) -> Predictor:
    """EZyRB's POD with Gaussian process regression. The search sets the length: its own optimiser takes minutes."""
    from ezyrb import GPR
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    kernel = Matern(length, "fixed", nu) + WhiteKernel(noise, "fixed")
    return _ezyrb(x, targets, tolerance, GPR(kernel, optimization_restart=0))


@on_features
def pymor(x: Array, targets: Targets, length: float, ridge: float, tolerance: float) -> Predictor:
    """pyMOR's data-driven reductor on a POD basis, with its greedy kernel regressor taking every snapshot as a centre.

    The order of the centres then changes nothing, so they are chosen by the power function, which is quickest.
    """
    from pymor.algorithms.ml.vkoga import VKOGARegressor
    from pymor.core.logger import set_log_levels
    from pymor.parameters.base import Mu
    from pymor.reductors.data_driven import DataDrivenPODReductor
    from pymor.vectorarrays.numpy import NumpyVectorSpace
    from sklearn.gaussian_process.kernels import RBF

    set_log_levels({"pymor": "ERROR"})
    # With pyMOR's own ridge the search for centres ends early, so a spike at distance 0 stands in for it.
    kernel = PYMOR_KERNEL_SCALE * (RBF(length) + ridge * RBF(SPIKE_LENGTH))
    regressor = VKOGARegressor(kernel, "p", max_centers=len(targets.rows), tol=0.0, reg=0.0)
    reductor = DataDrivenPODReductor(
        [Mu(p=row) for row in x],
        NumpyVectorSpace.from_numpy(targets.rows.T),
        regressor,
        pod_params={"modes": targets.rank(tolerance), "rtol": 0.0, "orth_tol": np.inf},
    )
    rom = reductor.reduce()
    return lambda rows: np.array([reductor.reconstruct(rom.solve(Mu(p=p))).to_numpy()[:, 0] for p in rows])
