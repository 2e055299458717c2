"""Other libraries' surrogates. Each peer is a list of settings to search, and a function that fits one."""

import time
import warnings
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch

from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array

Predictor = Callable[[Array], Array]
Setting = dict[str, Any]


def training_arrays(snapshots: Snapshots) -> tuple[Array, Array]:
    """The training split alone, without symmetric images."""
    train = snapshots.inputs.splits["train"]
    return snapshots.inputs.take(train), snapshots.outputs.take(train)


def _targets(u: Array, amplitude: bool) -> tuple[Array, Predictor]:
    """What a peer regresses, and the way back to u. With `amplitude` that is (u / ‖u‖, log ‖u‖), as in our models."""
    sizes = np.linalg.norm(u, axis=1, keepdims=True)
    if not amplitude or sizes.min() == 0:
        unit = u.std()
        return u / unit, lambda rows: unit * rows
    return np.hstack([u / sizes, np.log(sizes)]), lambda rows: rows[:, :-1] * np.exp(rows[:, -1:])


def _features(snapshots: Snapshots, mu: Array, rank: int, power: float) -> Predictor:
    """What a careful user would feed a kernel: logarithms of lognormal fields, equal units, principal components."""
    from sklearn.decomposition import PCA

    side = snapshots.inputs.unskewed
    if side.space.element == "parameters":
        return lambda rows: (side.warp(rows) - side.frame.offset) / side.frame.unit / side.space.size**0.5
    weights = side.frame.weights * np.sqrt(side.space.gram.diagonal())
    pca = PCA(min(rank, *mu.shape), svd_solver="randomized", random_state=0).fit(side.warp(mu) * weights)
    scales = pca.explained_variance_ ** (power / 2)
    scales *= np.sqrt((pca.explained_variance_ / scales**2).sum())
    return lambda rows: pca.transform(side.warp(rows) * weights) / scales


def kernel_ridge(
    snapshots: Snapshots, seconds: float, rank: int, power: float, gamma: float, alpha: float, amplitude: bool
) -> Predictor:
    """scikit-learn's PCA and kernel ridge regression."""
    from sklearn.decomposition import PCA
    from sklearn.kernel_ridge import KernelRidge

    mu, u = training_arrays(snapshots)
    features, basis = (
        _features(snapshots, mu, rank, power),
        PCA(min(256, *u.shape), svd_solver="randomized", random_state=0),
    )
    u, restore = _targets(u, amplitude)
    with warnings.catch_warnings(action="ignore"):
        model = KernelRidge(alpha=alpha, kernel="rbf", gamma=gamma).fit(features(mu), basis.fit_transform(u))
    return lambda rows: restore(basis.inverse_transform(model.predict(features(rows))))


def _ezyrb(snapshots: Snapshots, rank: int, power: float, amplitude: bool, approximation: Any) -> Predictor:
    from ezyrb import POD, Database, ReducedOrderModel

    mu, u = training_arrays(snapshots)
    features, (u, restore) = _features(snapshots, mu, rank, power), _targets(u, amplitude)
    reduction = POD("randomized_svd", rank=min(256, *u.shape)) if min(u.shape) > 500 else POD("svd", rank=-1)
    with warnings.catch_warnings(action="ignore"):
        rom = ReducedOrderModel(Database(features(mu), u), reduction, approximation).fit()
    return lambda rows: restore(np.asarray(rom.predict(features(rows))).reshape(len(rows), -1))


def ezyrb_rbf(
    snapshots: Snapshots, seconds: float, rank: int = 32, power: float = 0.0, amplitude: bool = False, **options: Any
) -> Predictor:
    """EZyRB's POD with radial basis functions."""
    from ezyrb import RBF

    return _ezyrb(snapshots, rank, power, amplitude, RBF(**options))


def ezyrb_gpr(
    snapshots: Snapshots,
    seconds: float,
    rank: int,
    power: float,
    length: float,
    nu: float,
    noise: float,
    amplitude: bool,
) -> Predictor:
    """EZyRB's POD with Gaussian process regression. The search sets the length: its own optimiser takes minutes."""
    from ezyrb import GPR
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    kernel = Matern(length, "fixed", nu) + WhiteKernel(noise, "fixed")
    return _ezyrb(snapshots, rank, power, amplitude, GPR(kernel, optimization_restart=0))


def pymor(snapshots: Snapshots, seconds: float, rank: int, length: float, centres: int, amplitude: bool) -> Predictor:
    """pyMOR's data-driven reductor on a POD basis, with its default greedy kernel regressor."""
    from pymor.algorithms.ml.vkoga import GaussianKernel, VKOGARegressor
    from pymor.core.logger import set_log_levels
    from pymor.parameters.base import Mu
    from pymor.reductors.data_driven import DataDrivenPODReductor
    from pymor.vectorarrays.numpy import NumpyVectorSpace

    set_log_levels({"pymor": "ERROR"})
    mu, u = training_arrays(snapshots)
    features, (u, restore) = _features(snapshots, mu, rank, 0.0), _targets(u, amplitude)
    regressor = VKOGARegressor(GaussianKernel(length), max_centers=centres, tol=1e-10, reg=1e-10)
    reductor = DataDrivenPODReductor(
        [Mu(p=row) for row in features(mu)],
        NumpyVectorSpace.from_numpy(u.T),
        regressor,
        pod_params={"modes": 128},
    )
    rom = reductor.reduce()
    return lambda rows: restore(
        np.array([reductor.reconstruct(rom.solve(Mu(p=p))).to_numpy()[:, 0] for p in features(rows)])
    )


def fno(snapshots: Snapshots, seconds: float, width: int, modes: int, batch: int, lr: float) -> Predictor:
    """neuraloperator's FNO, with AdamW and a learning rate that decays over the time allowed."""
    from neuralop.models import FNO

    start, side, space = time.perf_counter(), snapshots.inputs.unskewed, snapshots.outputs.space
    grid, (mu, u) = space.field().grid or (), training_arrays(snapshots)
    centre, spread, unit = side.warp(mu).mean(), side.warp(mu).std(), u.std()

    def scaled(rows: Array) -> torch.Tensor:
        return torch.tensor((side.warp(rows) - centre) / spread, dtype=torch.float32).reshape(-1, 1, *grid)

    x, y = scaled(mu), torch.tensor(u / unit, dtype=torch.float32)
    norms = y.norm(dim=1)
    norms = norms.clamp_min(norms.mean() if norms.min() == 0 else 0)
    channels = space.size // int(np.prod(grid))
    model = FNO((modes,) * len(grid), 1, channels, width, domain_padding=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=1e-4)
    while (done := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = lr * min(20 * done, 1 - done)
        rows = torch.randint(len(x), (batch,))
        optimizer.zero_grad()
        ((model(x[rows]).flatten(1) - y[rows]).norm(dim=1) / norms[rows]).mean().backward()
        optimizer.step()

    @torch.no_grad()
    def predict(rows: Array) -> Array:
        return unit * torch.cat([model(part) for part in scaled(rows).split(16)]).flatten(1).numpy()

    return predict


def _grid(**choices: list[Any]) -> list[Setting]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


# Kernel peers are searched by steps along these lists, from the middle of each; FNO over a list of settings.
FEATURES = {"amplitude": [True, False], "rank": [16, 32, 64, 128, 256], "power": [-0.15, 0.0, 0.15, 0.3, 0.5]}
CHOICES: dict[str, tuple[Callable[..., Predictor], dict[str, list[Any]]]] = {
    "POD + kernel ridge": (
        kernel_ridge,
        {
            "gamma": [0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 1.0],
            "alpha": [1e-12, 1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2],
            **FEATURES,
        },
    ),
    "EZyRB POD-RBF": (
        ezyrb_rbf,
        {
            "kernel": ["thin_plate_spline", "cubic", "multiquadric", "inverse_multiquadric", "gaussian"],
            "epsilon": [0.05, 0.1, 0.2, 0.3, 0.6],
            "smooth": [1e-11, 1e-9, 1e-7, 1e-5, 1e-3],
            **FEATURES,
        },
    ),
    "EZyRB POD-GPR": (
        ezyrb_gpr,
        {"nu": [1.5, 2.5, np.inf], "length": [2, 3, 5, 8, 15, 30, 60], "noise": [1e-12, 1e-8, 1e-6, 1e-4], **FEATURES},
    ),
    "pyMOR": (pymor, {"length": [2.0, 5.0, 12.0], "rank": [32, 128], "centres": [300], "amplitude": [True, False]}),
}
FNO_SETTINGS = _grid(width=[12], modes=[12], batch=[4], lr=[1e-2, 3e-3]) + _grid(
    width=[24], modes=[24], batch=[8], lr=[1e-2]
)
