"""The default fit on spaces with fields that do not fill the domain: boundaries, processes in time, single numbers."""

import numpy as np
import pytest

from lightning_dlrom import DLROM, load
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.domain import domain_of
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.operator import Operator
from lightning_dlrom.models.pointwise import Pointwise
from lightning_dlrom.models.stepper import Stepper
from lightning_dlrom.spaces import Space
from tests.fields_on_domains import on, triangles, waves_at
from tests.helpers import trained

COUNT = 70
MESH, NUMBER = triangles(40), Space.parameters(["number"])
X, Y = MESH.field().nodes.T
FIELD = waves_at(MESH.field().nodes / 4, COUNT)


def curve(points):
    return Space.p1(points, np.column_stack([np.arange(len(points) - 1), np.arange(1, len(points))]))


def beside_a_field(space):
    """An input with a field in the domain and another elsewhere, whose mean acts on the solution."""
    values = waves_at(space.field().nodes / 4, COUNT, seed=1)
    u = np.tanh(FIELD / 2) + values.mean(axis=1, keepdims=True) * X
    return Space.product({"source": MESH, "other": space}), MESH, np.hstack([FIELD, values]), u


def alone(space):
    values = waves_at(space.field().nodes / 4, COUNT)
    return space, MESH, values, np.tanh(values[:, :1] * X / 2 + values[:, 10:11] * Y / 2)


def with_a_number(number):
    u = np.hstack([np.tanh(FIELD / 2), number[:, None]])
    return MESH, Space.product({"u": MESH, "multiplier": NUMBER}), FIELD, u


ANGLES = np.linspace(0, 6, 24)
EDGE = curve(np.column_stack([np.linspace(0, 1, 20), np.zeros(20)]))
RIM = curve(0.5 + 0.5 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]))
INTERVAL = curve(np.linspace(0, 2, 20)[:, None])
MU = np.random.default_rng(0).uniform(size=(COUNT, 2))
SETS = {
    "edge beside a field": beside_a_field(EDGE),
    "rim beside a field": beside_a_field(RIM),
    "process beside a field": beside_a_field(INTERVAL),
    "edge": alone(EDGE),
    "rim": alone(RIM),
    "process": alone(INTERVAL),
    "multiplier": with_a_number(FIELD.mean(axis=1)),
    "zero multiplier": with_a_number(np.zeros(COUNT)),
    "number from a field": (MESH, NUMBER, FIELD, np.tanh(FIELD / 2).mean(axis=1, keepdims=True)),
    "number from parameters": (Space.parameters(["a", "b"]), Space.vectors(1), MU, np.exp(MU[:, :1] * MU[:, 1:])),
}


def error(model, name):
    """On the test split, as a share of the solutions' spread."""
    _, _, mu, u = SETS[name]
    test = on(*SETS[name]).load().inputs.splits["test"]
    model.surrogate().save("rom.pt")
    return np.linalg.norm(load("rom.pt")(mu[test], check=False) - u[test]) / np.linalg.norm(u[test] - u.mean(axis=0))


@pytest.mark.parametrize("name", SETS)
def test_the_default_fit_learns_them(name, one_fold):
    assert error(trained(DLROM(), on(*SETS[name]), 20), name) < 0.2


@pytest.mark.parametrize("name", ["rim beside a field", "process", "zero multiplier"])
def test_the_trials_get_through_them(name, one_fold, monkeypatch):
    monkeypatch.setattr("lightning_dlrom.models.trials.WARM_UP", 1)
    monkeypatch.setattr("lightning_dlrom.models.search.NETWORKS_FLOOR", 0.0)
    model = trained(DLROM(), on(*SETS[name]), 50)
    assert "operator" in " ".join(model.choices["trials"].value)
    assert error(model, name) < 0.2


@pytest.mark.parametrize("name", ["edge beside a field", "rim beside a field", "process beside a field"])
def test_a_field_that_does_not_fill_the_domain_is_not_read_patch_by_patch(name):
    domain = domain_of(on(*SETS[name]).load())
    assert ([len(each.points) for each in domain.inputs], domain.has_others) == ([MESH.size], True)


@pytest.mark.parametrize("family", [Operator(), Pointwise(), Stepper(), LocalMap()])
def test_a_shared_network_says_that_it_does_not_apply_to_a_single_number(family):
    with pytest.raises(InputError, match="needs"):
        DLROM(architecture=Compressed(family=family, kernel=False)).build(on(*SETS["number from a field"]))


@pytest.mark.parametrize("family", [Operator(), Pointwise()])
def test_a_shared_network_gives_a_constant_number_exactly(family):
    data = on(*with_a_number(np.full(COUNT, 3.0)))
    rom = trained(DLROM(architecture=Compressed(family=family, kernel=False)), data, 5).surrogate()
    assert rom(FIELD, check=False)[:, -1] == pytest.approx(3.0, rel=1e-6)
