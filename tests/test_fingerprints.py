"""Values of any kind count in a solver's identity by what they hold."""

import itertools
import pickle
from collections import namedtuple
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from lightning_dlrom.problems.forms import OPTIONAL_METHODS
from lightning_dlrom.problems.worker import Recipe
from recipes.heat import Heat
from tests.test_identity import Holder, parts

Scheme, Pair = Enum("Scheme", "upwind central"), namedtuple("Pair", "a b")


@dataclass
class Material:
    k: float


def scaled(k):
    return lambda x: k * x


def with_default(k):
    return lambda x, k=k: k * x


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 2)


MAKERS = {
    "path": lambda k: Path(f"table{k}.txt"),
    "enum": lambda k: Scheme(k),
    "set": lambda k: {"a", "b", k},
    "complex": lambda k: k * 1j,
    "shape": lambda k: np.zeros((k, 2 // k)),
    "tensor": lambda k: torch.full((2,), k, dtype=torch.bfloat16),
    "sparse": lambda k: sp.eye_array(3, k=k, format="csr"),
    "sparse tensor": lambda k: (k * torch.eye(3)).to_sparse(),
    "ufunc": lambda k: (np.sin, np.cos)[k - 1],
    "lambda": lambda k: (lambda x: x, lambda x: 2 * x)[k - 1],
    "closure": scaled,
    "default": with_default,
    "partial": lambda k: partial(np.power, k),
    "cached": lambda k: cache(scaled(k)),
    "method": lambda k: Material(k).__eq__,
    "dataclass": Material,
    "namedtuple": lambda k: Pair(1, k),
    "spline": lambda k: CubicSpline([0, 1, 2], [0, k, 0]),
    "network": network,
    "generator": np.random.default_rng,
    "deep": lambda k: [[[[[[[[{"_k": k}]]]]]]]],
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_any_kind_of_attribute_counts_by_its_value(make):
    first = parts(Holder(make(1)))
    assert first == parts(pickle.loads(Recipe.of(Holder(make(1)), "embedded", None).problem))
    assert [name.strip("()") for name, other in parts(Holder(make(2))).items() if first[name] != other] == [
        "self._value"
    ]


LEAVES = st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([1.0, "1", "None", b"1"])
TREES = st.recursive(LEAVES, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.sampled_from("ab"), x))


@given(st.lists(TREES, max_size=8))
def test_plain_data_has_the_same_hash_only_if_it_reads_the_same(trees):
    for a, b in itertools.combinations([*trees, *trees[:1]], 2):
        assert (parts(Holder(a)) == parts(Holder(b))) == (repr(a) == repr(b))


@pytest.mark.parametrize("name", [*OPTIONAL_METHODS, "scheme", "include_start"])
def test_every_hook_that_a_solve_uses_counts(name):
    def fingerprint_with(k):
        member = (lambda self, space: k) if name in OPTIONAL_METHODS else k
        return parts(type("Edited", (Heat,), {name: member, "__module__": __name__})())

    assert (fingerprint_with(1) == fingerprint_with(2)) == (name == "derived")
