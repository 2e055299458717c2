"""The POD regressions of scikit-learn, EZyRB and pyMOR. None can use more time, so they ignore `seconds`.

Each keeps as many output modes as its `tolerance` on the relative error needs.
"""

from typing import Any

import numpy as np

from benchmarks.peers.transforms import Predictor, Targets, features, training_rows
from lightning_dlrom.snapshots import Snapshots

# About the least error that a POD by the method of snapshots resolves.
FINEST_TOLERANCE = 1e-7
# pyMOR takes no centre whose squared power function is under 1e-8. Scaling the kernel puts that below every ridge.
PYMOR_KERNEL_SCALE = 1e6
# Far below the distance between any two inputs.
SPIKE_LENGTH = 1e-9


def kernel_ridge(
    snapshots: Snapshots,
    seconds: float,
    rank: int,
    power: float,
    gamma: float,
    alpha: float,
    amplitude: bool,
    tolerance: float,
) -> Predictor:
    """scikit-learn's PCA and kernel ridge regression."""
    from sklearn.decomposition import PCA
    from sklearn.kernel_ridge import KernelRidge

    encode, targets = features(snapshots.inputs, rank, power), Targets(snapshots.outputs, amplitude)
    basis, model = PCA(targets.rank(tolerance), random_state=0), KernelRidge(alpha=alpha, kernel="rbf", gamma=gamma)
    model.fit(encode(training_rows(snapshots.inputs)), basis.fit_transform(targets.rows))
    return lambda rows: targets.restore(basis.inverse_transform(model.predict(encode(rows)).reshape(len(rows), -1)))


def _ezyrb(
    snapshots: Snapshots, rank: int, power: float, amplitude: bool, tolerance: float, approximation: Any
) -> Predictor:
    from ezyrb import POD, Database, ReducedOrderModel

    encode, targets = features(snapshots.inputs, rank, power), Targets(snapshots.outputs, amplitude)
    method = "correlation_matrix" if len(targets.rows) < targets.rows.shape[1] else "svd"
    database = Database(encode(training_rows(snapshots.inputs)), targets.rows)
    rom = ReducedOrderModel(database, POD(method, rank=targets.rank(tolerance)), approximation).fit()
    return lambda rows: targets.restore(np.asarray(rom.predict(encode(rows))).reshape(len(rows), -1))


def ezyrb_rbf(
    snapshots: Snapshots,
    seconds: float,
    rank: int = 32,
    power: float = 0.0,
    amplitude: bool = False,
    tolerance: float = FINEST_TOLERANCE,
    **options: Any,
) -> Predictor:
    """EZyRB's POD with radial basis functions."""
    from ezyrb import RBF

    return _ezyrb(snapshots, rank, power, amplitude, tolerance, RBF(**options))


def ezyrb_gpr(
    snapshots: Snapshots,
    seconds: float,
    rank: int,
    power: float,
    length: float,
    nu: float,
    noise: float,
    amplitude: bool,
    tolerance: float,
) -> Predictor:
    """EZyRB's POD with Gaussian process regression. The search sets the length: its own optimiser takes minutes."""
    from ezyrb import GPR
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    kernel = Matern(length, "fixed", nu) + WhiteKernel(noise, "fixed")
    return _ezyrb(snapshots, rank, power, amplitude, tolerance, GPR(kernel, optimization_restart=0))


def pymor(
    snapshots: Snapshots,
    seconds: float,
    rank: int,
    power: float,
    length: float,
    ridge: float,
    amplitude: bool,
    tolerance: float,
) -> Predictor:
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
    encode, targets = features(snapshots.inputs, rank, power), Targets(snapshots.outputs, amplitude)
    # With pyMOR's own ridge the search for centres ends early, so a spike at distance 0 stands in for it.
    kernel = PYMOR_KERNEL_SCALE * (RBF(length) + ridge * RBF(SPIKE_LENGTH))
    regressor = VKOGARegressor(kernel, "p", max_centers=len(targets.rows), tol=0.0, reg=0.0)
    reductor = DataDrivenPODReductor(
        [Mu(p=row) for row in encode(training_rows(snapshots.inputs))],
        NumpyVectorSpace.from_numpy(targets.rows.T),
        regressor,
        pod_params={"modes": targets.rank(tolerance), "rtol": 0.0, "orth_tol": np.inf},
    )
    rom = reductor.reduce()
    return lambda rows: targets.restore(
        np.array([reductor.reconstruct(rom.solve(Mu(p=p))).to_numpy()[:, 0] for p in encode(rows)])
    )
