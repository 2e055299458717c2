"""States between the saved times of a trajectory."""

from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_dlrom
from lightning_dlrom import DLROM, Run
from lightning_dlrom.data.observations import read_observations
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import Uniform
from lightning_dlrom.models.times import between_times
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate import TrustWarning
from lightning_dlrom.surrogate.times import Interpolation
from lightning_dlrom.workflows.invert import invert
from tests.helpers import bump_data, trained
from tests.test_derived_data import data_of

X = np.linspace(0, 1, 17)


def wave(height, speed, t):
    """A string that is struck at rest, by time and point."""
    return height * np.multiply.outer(np.sin(np.pi * speed * np.asarray(t)), np.sin(np.pi * X))


class String(PythonProblem):
    times = np.linspace(0, 2, 21)

    def law(self):
        return {"height": Uniform(1.0, 2.0), "speed": Uniform(0.9, 1.1)}

    def output_space(self):
        return Space.grid(len(X)).over(self.times)

    def solve(self, height, speed):
        return wave(height, speed, self.times)

    def derived(self, u):
        return {"middle": u[:, 8]}


@pytest.fixture(scope="module")
def rom(tmp_path_factory, isolated):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("string"))
        trained(DLROM(), data_of(String(), 100), 1).surrogate().save("rom.pt")
        return lightning_dlrom.load("rom.pt")


def interpolated(times, degree, t):
    space = Space.grid(len(X)).over(times)
    return Interpolation(space.state(), degree)(wave(1, 1, times).reshape(1, -1), t)[0]


@pytest.mark.parametrize("degree", [1, 3, 5, 7])
@pytest.mark.parametrize("stretch", [0.0, 0.5])
def test_the_error_falls_at_the_splines_rate(degree, stretch):
    t, errors = np.linspace(0.3, 1.7, 999), []
    for count in (33, 65):
        even = np.linspace(0, 1, count)
        times = 0.3 + 1.4 * (even + stretch * even * (even - 1))
        errors.append(np.abs(interpolated(times, degree, t) - wave(1, 1, t)).max())
    assert np.log2(errors[0] / errors[1]) == pytest.approx(degree + 1, abs=0.4)


def test_a_surrogate_answers_between_its_times(rom):
    mu, t = np.array([[1.3, 0.95], [1.8, 1.05]]), np.array([[0.0, 0.04, 0.777], [1.25, 1.96, 2.0]])
    truth = np.array([wave(*row, t) for row in mu])
    # Straight lines between the saved states would be off by 0.02.
    assert rom.at(mu, t) == pytest.approx(truth, abs=1e-3)
    assert rom.derived["middle"].at(mu, t) == pytest.approx(truth[..., 8], abs=1e-3)
    assert np.allclose(rom.at(mu, String.times), rom(mu), atol=1e-12)
    assert (rom.at(mu[0], 0.5).shape, rom.derived["middle"](mu).shape) == ((17,), (2, 21))
    assert isinstance(rom.derived["middle"].at(mu[0], 1), float)
    assert np.abs(rom.at(mu, 0)).max() < 1e-12
    assert rom.at(mu.astype(np.float32), np.float32(2.0)).shape == (2, 17)


def test_it_is_differentiable_in_time_and_input(rom):
    mu, t = torch.tensor([1.5, 1.0], requires_grad=True), torch.tensor(0.83, requires_grad=True)
    of_mu, of_t = torch.autograd.grad(rom.at(mu, t)[8], (mu, t))
    phase = np.pi * 0.83
    assert float(of_t) == pytest.approx(1.5 * np.pi * np.cos(phase), rel=5e-3)
    assert of_mu.tolist() == pytest.approx([np.sin(phase), 1.5 * phase * np.cos(phase)], rel=5e-3)
    assert rom.at(np.array([1.5, 1.0]), t).requires_grad
    assert rom.at(mu, [0.1, 0.2]).shape == (2, 17)


@pytest.mark.parametrize("t", [-0.001, 2.001, [1.0, np.nan], torch.tensor([3.0])])
def test_a_time_outside_the_range_is_refused(rom, t):
    with pytest.raises(InputError, match="outside the range of this surrogate, from 0 to 2"):
        rom.at([1.5, 1.0], t)


def test_an_unusual_input_warns(rom):
    with pytest.warns(TrustWarning) as notes:
        rom.at([9.0, 1.0], 0.5)
    assert notes[0].filename == __file__


def test_it_works_under_the_transforms_of_torch_func(rom):
    mu, t = torch.tensor([[1.5, 1.0], [1.2, 0.95]]).double(), torch.tensor([0.83, 0.2]).double()
    speeds = torch.func.vmap(torch.func.jacrev(rom.at, argnums=1))(mu, t)[:, 8]
    assert speeds == pytest.approx(mu.prod(dim=1) * np.pi * torch.cos(np.pi * mu[:, 1] * t), rel=5e-3)
    with pytest.raises(InputError, match="outside the range"):
        torch.func.vmap(rom.at)(mu, 11 * t.flip(0))


def readings(times, noise=0.002):
    """Of a string with height 1.4 and speed 1.03, at x = 0.25."""
    rows = [f"0.25,{t},{wave(1.4, 1.03, t)[4]},{noise}" for t in times]
    Path("seen.csv").write_text("\n".join(["x,t,value,noise", *rows]))
    return Path("seen.csv")


def test_observations_may_be_at_any_time_in_the_range(rom):
    seen = read_observations(readings([0.0, 0.333, 0.5, 1.96, 2.00001]), rom.output_space, degree=7)
    assert seen.matrix @ wave(1.4, 1.03, String.times).ravel() == pytest.approx(seen.values, abs=1e-4)
    assert seen.is_between.tolist() == [False, True, False, True, False]
    with pytest.raises(InputError, match=r"line 3 .*within the trajectory, from 0 to 2"):
        read_observations(readings([1.0, 2.01]), rom.output_space)


@pytest.mark.parametrize("left_out_error", [0.0, 0.1])
def test_readings_between_the_saved_times_give_the_input(rom, left_out_error, capsys):
    rom.with_parts(info={**rom.info, "between_times": {"degree": 7, "left_out_error": left_out_error}}).save("rom.pt")
    data, seen = data_of(String(), 100), readings([0.24, 0.56, 0.94, 1.37, 1.5])
    invert(data, Run("invert", wandb="disabled"), Path("rom.pt"), seen, surrogate_error=False, chains=16, steps=200)
    # At the nearest saved times, the readings would be off by fifty times their noise.
    assert np.load("invert/posterior.npz")["mean"] == pytest.approx([1.4, 1.03], abs=1e-3)
    assert ("4 of the readings lie between saved times" in capsys.readouterr().out) == bool(left_out_error)


def test_one_state_takes_no_time():
    with pytest.raises(InputError, match="not a trajectory"):
        trained(DLROM(latent_dim=2), bump_data(), 1).surrogate().at(np.full(3, 0.5), 0.0)


def chosen(times, trajectory):
    rows = np.outer(np.linspace(1, 2, 5), trajectory)
    return between_times(Side(rows, Space.grid(1).over(times), {"train": np.arange(5)}))


def test_the_degree_suits_the_trajectories():
    even, doubling = np.linspace(0, 2, 21), np.append(0, 2.0 ** np.arange(-6, 7))
    assert chosen(even, np.sin(np.pi * even))["degree"] == 7
    # Between these times a cubic is off by 0.15%, a line by 1.4%, and a quintic by 26%.
    assert chosen(doubling, np.exp(-doubling))["degree"] == 3
    assert chosen(even, np.tanh(60 * (even - 0.93)))["degree"] == 1
    assert chosen(even[:2], even[:2]) is None
    # The line between the neighbours misses t² by h².
    assert chosen(even[:3], even[:3] ** 2) == {"degree": 1, "left_out_error": pytest.approx(1.0)}


def test_fields_laid_end_to_end_and_masked_points_keep_their_places():
    times = np.array([0.0, 1.0])
    parts = {"a": Space.grid(2).over(times), "b": Space.grid(3).over(times)}
    space = {**Space.product(parts).state(), "times": times, "masked": np.array([6, 9])}
    states = Interpolation(space, None)(np.arange(10.0)[None], np.array([0.5]))
    assert np.array_equal(states[0, 0], [1, 2, 5.5, 6.5, np.nan], equal_nan=True)
