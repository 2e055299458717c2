from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.stats import norm

from lightning_dlrom import DLROM, ArrayDataModule, load
from lightning_dlrom.data.observations import read_observations
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import GaussianField, LogNormal, draw
from lightning_dlrom.fields.vecchia import conditional_sampler
from lightning_dlrom.nn.bases import Analysis
from lightning_dlrom.nn.samplers import SeriesSampler, UniformSampler
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.uq import Likelihood, ReducedMap, exceedance, infer, mean, propagate, sobol_indices
from lightning_dlrom.uq.posterior import infer_reduced
from recipes.darcy import Darcy
from tests.helpers import SMALL_DARCY, cli, darcy_cli, read_json, trained

NORMAL = SeriesSampler(np.zeros(2), np.eye(2))


def lognormal(mu):
    return np.exp(0.5 * mu)


@pytest.mark.parametrize("cheap", [lambda x: 1.02 * np.exp(0.45 * x), lambda x: 3 - x**2], ids=["good", "bad"])
def test_intervals_cover_however_poor_the_surrogate(cheap):
    rng, hits, threshold = np.random.default_rng(0), [], np.exp(0.5 * norm.isf(0.01))
    for _ in range(600):
        few, many = rng.normal(size=200), cheap(rng.normal(size=(16, 256)))
        found = (
            mean(lognormal(few), cheap(few), many.mean(axis=1)),
            exceedance(lognormal(few), cheap(few), many.ravel(), threshold),
        )
        hits.append([[e.low <= x <= e.high, e.value - x] for e, x in zip(found, (np.exp(0.125), 0.01), strict=True)])
    covered, errors = np.moveaxis(hits, 2, 0)
    assert 0.92 <= covered[:, 0].mean() <= 0.98
    assert covered[:, 1].mean() >= 0.95
    assert (np.abs(errors.mean(axis=0)) < 3.5 * errors.std(axis=0) / 600**0.5).all()


def test_statistics_of_a_lognormal_with_a_biased_surrogate():
    cheap, calls = ReducedMap.of(lambda mu: 1.1 * np.exp(0.48 * mu), NORMAL), []

    def solve(mu):
        calls.append(len(mu))
        return lognormal(mu)

    found = propagate(
        solve, cheap, Space.vectors(2), 1000, quantities={"first": lambda u: u[0]}, thresholds={"first": [2.0]}
    )
    first = found.quantities["first"]
    assert sum(calls) == found.n_solves == 1000
    assert (np.abs(found.mean.value - np.exp(0.125)) < 4 * found.mean.stderr).all()
    assert found.relative_stderr < 5e-4
    assert found.variance == pytest.approx(np.exp(0.5) - np.exp(0.25), rel=0.025)
    assert first.quantiles[0.75] == pytest.approx(np.exp(0.5 * norm.ppf(0.75)), rel=0.02)
    assert first.exceedance[2.0].low < norm.sf(2 * np.log(2)) < first.exceedance[2.0].high

    needed, spent = 1000 * (found.relative_stderr / 5e-4) ** 2, []
    for seed in range(5):
        calls.clear()
        found = propagate(solve, cheap, Space.vectors(2), tolerance=5e-4, n_samples=2**15, seed=seed)
        assert found.relative_stderr < 5e-4
        assert sum(calls) == found.n_solves
        spent.append(found.n_solves)
    # The pilot asks for three times its estimate. One outlier among its 24 solves can triple that, hence the median.
    assert np.median(spent) < 4 * needed


def test_sobol_indices_of_the_ishigami_function():
    def ishigami(x):
        return np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2

    reduced = ReducedMap.of(ishigami, UniformSampler([-np.pi] * 3, [np.pi] * 3))
    for found in sobol_indices(reduced, Space.vectors(1), {"q": lambda u: 5 * u[0]}, n_samples=2**14).values():
        assert found["first"] == pytest.approx([0.314, 0.442, 0.0], abs=0.025)
        assert found["total"] == pytest.approx([0.558, 0.442, 0.244], abs=0.025)


@pytest.mark.parametrize("series", [True, False])
def test_reduced_coordinates_are_exact(fitted, series):
    rom, law = load(fitted[0] / "surrogate.pt"), GaussianField(mean=0.2)
    conditional = conditional_sampler(law.kernel, rom.input_space.coordinates, np.full(81, 0.2))
    reduced = ReducedMap.of(rom, law.sampler(rom.input_space) if series else conditional)
    xi = np.random.default_rng(0).normal(size=(5, reduced.sampler.dimension))
    assert reduced.expand(reduced.reduced(xi)) == pytest.approx(rom(reduced.inputs(xi), check=False), abs=2e-5)


@pytest.mark.parametrize("kind", ["torch", "numpy", "biased", "exact"])
def test_inversion_matches_the_linear_gaussian_posterior(kind):
    rng = np.random.default_rng(0)
    matrix, values, noise = rng.normal(size=(3, 6)), rng.normal(size=3), np.array([0.1, 0.2, 0.3])
    covariance = np.linalg.inv(np.eye(6) + matrix.T @ (matrix / noise[:, None] ** 2))
    centre, spread = covariance @ matrix.T @ (values / noise**2), np.sqrt(covariance.diagonal())

    def true(xi):
        return xi @ torch.from_numpy(matrix.T)

    options = {
        "torch": {"surrogate": true},
        "numpy": {"surrogate": lambda xi: true(xi).detach().numpy()},
        "biased": {"surrogate": lambda xi: true(xi) + 0.5, "true": true},
        "exact": {"surrogate": lambda xi: true(xi) + 0.3 * xi[:, :3].sin(), "true": true, "exact": True},
    }[kind]
    posterior = infer(likelihood=Likelihood(values, noise), dimension=6, chains=64, steps=400, **options)
    draws = posterior.draws.reshape(-1, 6)
    assert posterior.mixed
    assert (np.abs(draws.mean(axis=0) - centre) < 4 * spread / posterior.ess**0.5).all()
    assert np.cov(matrix @ draws.T).diagonal() == pytest.approx((matrix @ covariance @ matrix.T).diagonal(), rel=0.08)
    if kind != "exact":
        root = posterior.laplace.colour(torch.eye(6).double()) - posterior.laplace.mean
        assert posterior.laplace.mean.numpy() == pytest.approx(centre, abs=1e-6)
        assert (root.T @ root).numpy() == pytest.approx(covariance, abs=1e-6)


SQUARE = Space.p1(*unit_square(4))


@pytest.mark.parametrize(
    "text",
    [
        "0.25,0.5,1.5,0.1\n0.6,0.1,2.5,0.2\n",
        "Wells, May\n\nname;Value (m);x;Y;sigma\nA;1,5;0,25;0,5;0,1\nB;2,5;0,6;0,1;0,2\n;;;;\n",
        "id\tx\ty\thead\tnoise\n1\t0.25\t0.5\t1.5\t0.1\n2\t0.6\t0.1\t2.5\t\n",
        "x,y,u,noise\n0.25,0.5,1.5,0.1\n0.6,0.1,2.5\n",
    ],
)
def test_observations_as_people_save_them(text):
    Path("seen.csv").write_text(text)
    seen = read_observations(Path("seen.csv"), SQUARE, noise=0.2)
    assert seen.matrix @ SQUARE.coordinates == pytest.approx(np.array([[0.25, 0.5], [0.6, 0.1]]))
    assert (seen.values.tolist(), seen.noise.tolist()) == ([1.5, 2.5], [0.1, 0.2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,value\n0.5,0.5,1\n1.01,0.5,1\n", r"line 3 \(row 2\): the sensor is outside"),
        ("x,y,value,noise\n0.5,0.5,1,0\n", "line 2.*positive"),
        ("x,y,value,depth\n0.5,0.5,1,3\n", "Name its columns"),
        ("0.5,1\n0.6,2\n", "Name its columns"),
    ],
)
def test_bad_observations_are_refused_by_row(text, message):
    Path("seen.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_observations(Path("seen.csv"), SQUARE)


def centre_value(u):
    return u[40]


def test_the_uq_command_agrees_with_plain_monte_carlo(fitted):
    darcy_cli(
        "uq", f"--run_dir run --surrogate {fitted[0]}/surrogate.pt --n_solves 60 --quantity tests.test_uq:centre_value"
    )
    solver, found, summary = Darcy(8).solver("embedded"), np.load("run/uq.npz"), read_json("run/uq.json")
    u = np.array([solver(mu) for mu in draw(GaussianField().sampler(solver.input_space), 9, range(8000))])
    assert (np.abs(found["mean"] - u.mean(axis=0)) <= 4 * u.std(axis=0) / 8000**0.5 + 1e-12).all()
    assert found["variance"][40] == pytest.approx(u[:, 40].var(), rel=0.2)
    assert 0 < found["mean_stderr"][40] < 0.05 * u[:, 40].std() / 60**0.5
    assert summary["n_solves"] == 60
    assert summary["quantities"]["centre_value"]["mean"]["value"] == pytest.approx(found["mean"][40], rel=0.01)
    assert summary["sobol"]["peak"]["total"][0] > 0.9


def test_the_invert_command_recovers_a_field_or_reports_failure(fitted, capsys):
    solver = Darcy(8).solver("embedded")
    mu, sensors = draw(GaussianField().sampler(solver.input_space), 7, [0])[0], [10, 13, 16, 37, 40, 43, 64, 67, 70]
    values = solver(mu)[sensors]
    np.savetxt("seen.csv", np.c_[solver.input_space.coordinates[sensors], values, 0.02 * values], delimiter=",")
    options = f"--surrogate {fitted[0]}/surrogate.pt --observations seen.csv"
    darcy_cli("invert", f"--run_dir run {options} --chains 32 --steps 1500")
    found = np.load("run/posterior.npz")
    assert (np.abs(found["mean"] - mu) < 3 * found["std"]).all()
    assert found["std"].mean() < 0.2
    assert found["predicted_mean"] == pytest.approx(values, rel=0.02)
    with pytest.raises(SystemExit) as exit:
        darcy_cli("invert", f"--run_dir short {options} --chains 2 --steps 10 --exact true")
    assert exit.value.code == 1
    assert "have not mixed" in capsys.readouterr().err
    assert not Path("short/posterior.npz").exists()


class Louder(Darcy):
    def solver(self, backend, mesh_file=None):
        solver = Darcy(self.cells).solver(backend)
        solver.solve = lambda mu, solve=solver.solve: 1.001 * solve(mu)
        return solver

    def backend(self, requested, mesh_file):
        return "embedded"


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (Darcy, "--problem.cells 9", "another mesh"),
        (Darcy, "--preset rough", "another law"),
        (Louder, "", "another PDE"),
    ],
)
def test_a_surrogate_of_another_problem_is_refused(fitted, problem, options, message, capsys):
    Path("seen.csv").write_text("0.5,0.5,1,0.1\n")
    for subcommand in ("uq", "invert --observations seen.csv"):
        with pytest.raises(SystemExit):
            cli(f"{subcommand} {SMALL_DARCY} --surrogate {fitted[0]}/surrogate.pt {options}", problem, "darcy")
        assert message in capsys.readouterr().err


def linear_map(dimension=300):
    """ξ ↦ Aξ with three rows, as a reduced map that can be narrowed."""
    matrix = np.random.default_rng(0).normal(size=(3, dimension)) * np.r_[np.ones(4), np.full(dimension - 4, 0.1)]
    layer = Analysis(matrix.T, np.zeros(dimension), np.ones(dimension), torch.float64)
    sampler = SeriesSampler(np.zeros(dimension), np.eye(dimension))
    return matrix, ReducedMap(torch.nn.Sequential(layer), sampler, np.eye(3), np.zeros(3), dimension)


def test_a_narrowed_map_has_the_same_law_and_sobol_indices():
    matrix, reduced = linear_map()
    narrow = reduced.narrowed()
    assert narrow.sampler.dimension == 19
    rows = narrow.reduced(np.eye(19))
    assert rows.T @ rows == pytest.approx(matrix @ matrix.T)
    shares = (matrix**2).sum(axis=0) / (matrix**2).sum()
    assert sobol_indices(reduced, Space.vectors(3))["solution"]["total"] == pytest.approx(shares[:10], abs=0.02)


def test_chains_in_few_directions_give_the_whole_gaussian_posterior():
    (matrix, reduced), values = linear_map(), np.array([1.0, -2.0, 0.5])
    likelihood = Likelihood(values, np.full(3, 0.3))
    found = infer_reduced(reduced, sp.eye_array(3), likelihood, lambda xi: xi.numpy() @ matrix.T, chains=32, steps=400)
    covariance = np.linalg.inv(np.eye(300) + matrix.T @ matrix / 0.09)
    centre, draws = covariance @ matrix.T @ values / 0.09, found.draws.reshape(-1, 300)
    assert found.laplace.mean.numpy() == pytest.approx(centre, abs=1e-6)
    assert draws.mean(axis=0) == pytest.approx(centre, abs=0.05)
    assert np.cov(draws.T) == pytest.approx(covariance, abs=0.07)
    assert np.cov(matrix @ draws.T) == pytest.approx(matrix @ covariance @ matrix.T, abs=0.006)


def test_lognormal_fields_skip_the_mesh_too(darcy):
    sides = darcy.load().inputs, darcy.load().outputs
    data = ArrayDataModule(np.exp(sides[0].rows), sides[1].rows, spaces=[side.space for side in sides])
    rom, sampler = trained(DLROM(4), data, 2).surrogate(), LogNormal(GaussianField()).sampler(sides[0].space)
    reduced, xi = ReducedMap.of(rom, sampler), np.random.default_rng(0).normal(size=(5, sampler.dimension))
    assert isinstance(reduced.coefficients[0], Analysis)
    assert reduced.expand(reduced.reduced(xi)) == pytest.approx(rom(reduced.inputs(xi), check=False), abs=1e-5)
