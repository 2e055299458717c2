"""Derived outputs as surrogates: learning, bounds, files and `uq`."""

import copy

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

import lightning_dlrom
from lightning_dlrom import DLROM, ArrayDataModule, ProblemDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import Normal
from lightning_dlrom.models.derived import learn_derived
from lightning_dlrom.models.gpr import PODGPR
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.training.limits import NO_TRIALS, Limits
from lightning_dlrom.uq import Derived, OnRows, ReducedMap, propagate
from lightning_dlrom.workflows.export import export
from lightning_dlrom.workflows.fit import fit
from lightning_dlrom.workflows.run import Run
from lightning_dlrom.workflows.uq import uq
from recipes.darcy import Darcy
from tests.helpers import QUIET, InProcess, darcy_data, read_json, trained
from tests.test_derived_data import Rod, RodWithFlux, X, data_of, with_derived

MIDDLES = (X[1:] + X[:-1]) / 2


def exact(mu):
    k, f = mu.T
    return {"peak": f / (8 * k), "flux": np.outer(f, MIDDLES - 0.5)}


def new_inputs(count):
    return np.random.default_rng(5).uniform([1, 1], [2, 3], (count, 2))


def run_in(folder):
    return Run(folder, {"accelerator": "cpu"}, "disabled")


@pytest.fixture(scope="module")
def rod(tmp_path_factory, isolated):
    """The folder of a default fit, with its cache."""
    folder = tmp_path_factory.mktemp("rod")
    fit(DLROM(), rod_data(folder), run_in(folder / "run"))
    return folder


def rod_data(folder, problem=None):
    return ProblemDataModule(problem or RodWithFlux(), 200, folder / "cache", workers=InProcess())


def test_a_saved_surrogate_gives_numbers_and_fields_with_bounds(rod):
    rom, mu = lightning_dlrom.load(rod / "run/surrogate.pt"), new_inputs(2000)
    assert (list(rom.derived), rom(mu).shape) == (["peak", "flux"], (2000, 21))
    for name, truth in exact(mu).items():
        value, bound, _ = rom.derived[name].predict(mu, 0.9)
        errors = rom.derived[name].output_space.norm(value - truth)
        assert value.shape == truth.shape
        assert errors.mean() < 1e-3 * np.abs(truth).mean()
        assert np.mean(errors <= bound) > 0.75
        assert np.median(bound) < 1e-2 * np.abs(truth).mean()
    assert isinstance(rom.derived["peak"]({"f": 2.0, "k": 1.25}), float)
    assert rom.derived["peak"].predict(np.array([9.0, 2.0])).flagged
    with pytest.raises(KeyError, match="has peak, flux"):
        rom.derived["drag"]


def test_derived_outputs_are_differentiable_and_move_with_the_surrogate(rod):
    rom = copy.deepcopy(lightning_dlrom.load(rod / "run/surrogate.pt")).double()
    mu = torch.tensor([1.5, 2.0], dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(rom.derived["peak"](mu), mu)
    assert gradient.tolist() == pytest.approx([-2 / (8 * 1.5**2), 1 / (8 * 1.5)], rel=1e-2)
    assert all(x.dtype != torch.float32 for x in rom.derived["flux"].buffers())
    rom.on(outputs=Space.grid(41)).save("finer.pt")
    assert lightning_dlrom.load("finer.pt").derived["peak"].predict(new_inputs(3)).bound.max() < 0.01


def test_metrics_hold_the_test_errors(rod):
    metrics, snapshots = read_json(rod / "run/metrics.json"), rod_data(rod).load()
    mu = snapshots.inputs.take(snapshots.inputs.splits["test"])
    peaks = lightning_dlrom.load(rod / "run/surrogate.pt").derived["peak"](torch.from_numpy(mu))
    errors = np.abs(peaks.numpy() - exact(mu)["peak"])
    assert metrics["derived_errors"]["peak"]["mean"] == pytest.approx(errors.mean(), rel=0.05)
    assert (metrics["n_solves"], list(metrics["derived_bounds"])) == (200, ["peak", "flux"])
    assert metrics["choices"]["derived flux"]["value"] == "kernel"


def test_a_checkpoint_holds_them_and_relearns_an_edited_one(rod):
    model, mu = DLROM.load_from_checkpoint(rod / "run/checkpoints/last.ckpt"), new_inputs(5)
    saved = lightning_dlrom.load(rod / "run/surrogate.pt")
    assert np.array_equal(model.surrogate().derived["flux"](mu), saved.derived["flux"](mu))

    doubled = data_of(with_derived(lambda self, u: {"peak": 2 * u.max()}), 200)
    rom = fit(DLROM(), doubled, run_in("again"), rod / "run/checkpoints/last.ckpt")
    assert list(rom.derived) == ["peak"]
    assert rom.derived["peak"](mu) == pytest.approx(2 * exact(mu)["peak"], rel=1e-2)


def test_a_trainer_with_symmetries_and_a_fixed_n_learns_them():
    data = darcy_data(n_snapshots=100)
    snapshots = data.load()
    corner = snapshots.outputs.rows[:, [20]]  # No symmetry leaves this value as it is.
    snapshots.derived["u.corner"] = Side(corner, Space.parameters(["u.corner"]), snapshots.inputs.splits)
    rom, test = trained(DLROM(latent_dim=4), data, 20).surrogate(), snapshots.inputs.splits["test"]
    assert rom.derived["u.corner"](snapshots.inputs.take(test)) == pytest.approx(corner[test, 0], rel=0.05)


def test_ranks_end_with_derived_outputs():
    model, mu = DLROM(), new_inputs(5)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn", "max_steps": 4}
    Trainer(**QUIET, **options).fit(model, data_of(RodWithFlux(), 60))
    assert model.surrogate().derived["peak"](mu) == pytest.approx(exact(mu)["peak"], rel=1e-2)


class Sines(torch.nn.Module):
    """An exact solver that a kernel cannot follow: its one mode is a wavy function of all inputs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mode", torch.linspace(1, 2, 10, dtype=torch.float64))

    def forward(self, mu):
        return torch.sin(9 * mu.double()).sum(dim=1, keepdim=True) * self.mode


def test_a_number_is_read_off_the_solution_where_that_is_better():
    mu = np.random.default_rng(0).uniform(size=(150, 12))
    u = Sines()(torch.from_numpy(mu)).numpy()
    snapshots = ArrayDataModule(mu, u).load()
    for name, values in {"of u": u[:, 0] ** 2, "of mu": mu[:, 0] ** 2}.items():
        snapshots.derived[name] = Side(values[:, None], Space.parameters([name]), snapshots.inputs.splits)
    solution = Sines()
    learnt, choices = learn_derived(snapshots, solution, solution, torch.float32, NO_TRIALS)
    assert [choice.value for choice in choices.values()] == ["kernel on the predicted solution", "kernel"]

    guard, info = learnt["of u"].guard, {**learnt["of u"].info}
    info["spaces"] = [info["spaces"][0], snapshots.outputs.space.state()]
    Surrogate(solution, guard, info, derived=learnt).save("rom.pt")
    rom, test = lightning_dlrom.load("rom.pt", Sines), snapshots.inputs.splits["test"]
    assert rom.derived["of u"].network[0] is rom.network
    assert np.median(np.abs(rom.derived["of u"](mu[test]) - u[test, 0] ** 2)) < 0.01


def test_a_generated_set_brings_them_to_a_machine_without_the_solver(told):
    folder = data_of(RodWithFlux()).generate().folder
    snapshots = ArrayDataModule(snapshots=folder).load()
    assert np.allclose(snapshots.derived["flux"].rows, exact(snapshots.inputs.rows)["flux"])
    data_of(RodWithFlux(), 50).load()
    assert ArrayDataModule(snapshots=folder).load().derived == {}
    assert "has grown" in told.text


def test_one_can_be_exported(rod):
    path = export(run_in("run"), rod / "run/surrogate.pt", out=rod / "peak.pt2", derived="peak")
    mu, program = new_inputs(4), torch.export.load(path)
    dtype = program.example_inputs[0][0].dtype
    assert program.module()(torch.tensor(mu, dtype=dtype)).numpy() == pytest.approx(exact(mu)["peak"], rel=1e-2)
    with pytest.raises(InputError, match="has: peak, flux"):
        export(run_in("run"), rod / "run/surrogate.pt", out=rod / "drag.pt2", derived="drag")


def statistics(rod, problem, **options):
    return uq(rod_data(rod, problem), run_in("uq"), rod / "run/surrogate.pt", n_solves=24, n_samples=2**14, **options)


def test_uq_gives_their_exact_statistics(rod):
    found = statistics(rod, RodWithFlux(), thresholds={"peak": [0.25]}, level=0.999)
    peak, arrays, summary = found.quantities["peak"], np.load("uq/uq.npz"), read_json("uq/uq.json")
    # E[f] E[1/k] / 8, and P(f > 2k) for f in (1, 3) and k in (1, 2).
    assert peak.mean.low < np.log(2) / 4 < peak.mean.high < peak.mean.low + 1e-3
    assert peak.exceedance[0.25].value == pytest.approx(1 / 8, abs=0.01)
    assert arrays["mean_flux"] == pytest.approx(2 * (MIDDLES - 0.5), abs=1e-3)
    assert arrays["variance_flux"] == pytest.approx((MIDDLES - 0.5) ** 2 / 3, abs=1e-3)
    # Var(1/k) E[f]² and Var(f) E[1/k]², over Var(f/k).
    shares = np.array([4 * (0.5 - np.log(2) ** 2), np.log(2) ** 2 / 3]) / (13 / 6 - 4 * np.log(2) ** 2)
    assert summary["sobol"]["peak"]["first"] == pytest.approx(shares, abs=0.06)
    assert summary["n_solves"] == 24


def test_uq_notices_edited_and_new_outputs(rod, told):
    with pytest.raises(InputError, match=r"'peak' has been edited.*no solves"):
        statistics(rod, with_derived(lambda self, u: {"peak": 2 * u.max()}))
    found = statistics(rod, with_derived(lambda self, u: {"peak": u.max(), "sum": u.sum()}))
    assert list(found.quantities) == ["peak"]
    assert "has not learnt the derived sum" in told.text


def test_uq_refuses_one_name_for_two_things(rod):
    with pytest.raises(InputError, match="both a quantity and a derived output"):
        statistics(rod, with_derived(RodWithFlux.derived, quantities=lambda self: {"peak": np.max}))


def test_a_quantity_that_expects_a_function_is_shown_the_derived_form(fitted, monkeypatch):
    monkeypatch.setattr(Darcy, "quantities", lambda self: {"drag": lambda u: u.function_space()})
    data = darcy_data()
    with pytest.raises(InputError, match=r"(?s)not a Firedrake Function.*def derived.*\{'drag': "):
        uq(data, run_in("uq"), fitted[0] / "surrogate.pt")
    assert data.n_solves <= 4


def test_a_problem_without_them_has_none():
    assert trained(DLROM(), data_of(Rod()), 1).surrogate().derived == {}


def test_moved_points_are_learnt_unless_they_are_the_inputs():
    lengths = np.random.default_rng(0).uniform(1, 5, (60, 1))
    points, cells = (lengths * X)[..., None], np.column_stack([np.arange(20), np.arange(1, 21)])
    u = np.sin(lengths * X)
    data = ArrayDataModule(lengths, u, points=points, cells=cells)
    model = trained(DLROM(latent_dim=2), data, 1)
    assert model.surrogate().derived["points"]([2.0]).ravel() == pytest.approx(2 * X, abs=1e-3)
    only_shapes = ArrayDataModule(outputs=u, points=points, cells=cells)
    assert trained(DLROM(latent_dim=2), only_shapes, 1).surrogate().derived == {}


def test_a_poor_reading_is_corrected_by_the_true_derived_values():
    space = Space.parameters(["a"])
    cheap = ReducedMap.of(lambda a: 1 + a, Normal(0, 0.3).sampler(space))
    derived = Derived(lambda a, u: {"q": a * u}, readings={"q": OnRows(lambda u: u * (u - 1) + 5)})
    mean = propagate(np.exp, cheap, space, 400, n_samples=2**12, level=0.999, derived=derived).quantities["q"].mean
    assert mean.low < 0.09 * np.exp(0.045) < mean.high < mean.low + 0.02  # E[a exp(a)] = σ² exp(σ²/2)


def test_a_dear_surrogate_gets_fewer_samples():
    def samples(width):
        layers = torch.nn.Linear(1, width), torch.nn.Linear(width, width), torch.nn.Linear(width, 1)
        sampler = Normal(0, 1).sampler(Space.parameters(["a"]))
        return ReducedMap(torch.nn.Sequential(*layers).double(), sampler, None, 0.0, width).affordable_samples()

    assert (samples(100), samples(2000)) == (2**17, 2**16)  # 2³⁹ / (2 · 2000²) is 68719.


def test_a_local_field_of_a_rough_input_is_learnt_by_a_network():
    mu = np.random.default_rng(0).standard_normal((200, 64))
    snapshots = ArrayDataModule(mu, mu).load()
    snapshots.derived["square"] = Side(mu**2, snapshots.outputs.space, snapshots.inputs.splits)
    test, errors = snapshots.inputs.splits["test"], []
    for limits in (NO_TRIALS, Limits(steps=300, seconds=6.0)):
        learnt, _ = learn_derived(snapshots, torch.nn.Identity(), torch.nn.Identity(), torch.float32, limits)
        errors.append(np.abs(learnt["square"](mu[test], check=False) - mu[test] ** 2).mean())
    assert errors[1] < 0.3 * errors[0]


def test_pod_gpr_has_the_derived_outputs_too(rod):
    PODGPR().fit(rod_data(rod).load())[0].save("gpr.pt")
    rom, mu = lightning_dlrom.load("gpr.pt"), new_inputs(20)
    for name, wanted in exact(mu).items():
        assert rom.derived[name](mu, check=False).reshape(wanted.shape) == pytest.approx(wanted, abs=1e-3)
