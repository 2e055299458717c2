"""What `uq` and `invert` print and save for values with a large offset, and for several modes."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom.fields import Uniform
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.spaces import Space
from lightning_dlrom.uq.digits import round_quantile, written
from tests.helpers import cli, read_json

OFFSETS, SCALES = st.sampled_from([0, 1, -300, 101_325]), st.sampled_from([1e-6, 0.2, 1e4])


@given(OFFSETS, SCALES, st.sampled_from([0.9, 0.99]))
def test_a_default_threshold_has_its_probability_at_any_offset(offset, scale, probability):
    samples = offset + scale * np.random.default_rng(0).lognormal(size=20_000)
    assert (samples > round_quantile(samples, probability)).mean() == pytest.approx(1 - probability, rel=0.03)


@given(OFFSETS, SCALES, st.floats(-1, 1))
def test_written_numbers_keep_their_spread(offset, spread, deviation):
    value = offset + deviation * spread
    assert abs(float(written(value, spread)) - value) <= 0.06 * spread


class Rod(PythonProblem):
    """Warmed by a setting's distance from 1000.4, so that two settings give the same temperatures."""

    def law(self):
        return {"setting": Uniform(1000, 1001)}

    def output_space(self):
        return Space.grid(11)

    def solve(self, setting):
        distance = np.where(setting < 1000.4, 1000.4 - setting, (setting - 1000.4) / 1.5)
        return 300 + distance**2 * np.linspace(1, 2, 11)

    def quantities(self):
        return {"peak": lambda u: u.max()}


def test_the_commands_show_small_spreads_and_weigh_both_settings(capsys):
    common = "--data.n_snapshots 200 --data.workers 1"
    cli(f"fit {common} --run_dir fit --trainer.max_steps 30", Rod)
    cli(f"uq {common} --run_dir uq --surrogate fit/surrogate.pt --n_solves 40 --n_samples 8192 --level 0.999", Rod)
    printed = capsys.readouterr().out
    # The distance is uniform up to 0.4, and the peak is 300 + 2 · distance².
    expected = 300 + 2 * (0.4 * np.array([0.9, 0.99])) ** 2
    thresholds = [float(t) for t in read_json("uq/uq.json")["quantities"]["peak"]["exceedance"]]
    assert thresholds == pytest.approx(expected, abs=0.015)
    assert [float(t) for t in re.findall(r"P\(peak > (\S+)\)", printed)] == thresholds
    value, low, high = map(float, re.search(r"mean of peak(.*)", printed)[1].split())
    assert low < value < high
    assert "99.9% from" in printed

    Path("seen.csv").write_text("x,value,noise\n0,300.04,0.001\n1,300.08,0.001\n")
    cli(f"invert {common} --run_dir invert --surrogate fit/surrogate.pt --observations seen.csv --steps 300", Rod)
    printed, found = capsys.readouterr().out, np.load("invert/posterior.npz")
    # The map is 1.5 times flatter on the right, so that mode is 1.5 times wider and heavier.
    assert found["mode_weights"] == pytest.approx([0.6, 0.4], abs=0.03)
    assert found["mode_means"].ravel() == pytest.approx([1000.7, 1000.2], abs=1e-3)
    assert found["mode_maps"].ravel() == pytest.approx([1000.7, 1000.2], abs=1e-3)
    assert found["mode_stds"].ravel() == pytest.approx(np.array([1.5, 1]) * 0.001 / (0.4 * 5**0.5), rel=0.1)
    assert found["laplace_std"] == pytest.approx(found["std"], rel=0.01)
    assert found["predicted_mean"] == pytest.approx([300.04, 300.08], abs=3e-4)
    assert [mode["weight"] for mode in read_json("invert/invert.json")["modes"]] == found["mode_weights"].tolist()
    assert "2 separate modes" in printed
    assert [float(x) for x in re.findall(r"(\S+) ±", printed)] == pytest.approx([1000.7, 1000.2], abs=1e-3)
    assert "300.04" in Path("invert/report.html").read_text()

    # The temperatures move by under 1 K, and 1% of them is 3 K.
    Path("bare.csv").write_text("x,value\n0,300.04\n1,300.08\n")
    with pytest.raises(SystemExit):
        cli(f"invert {common} --run_dir bare --surrogate fit/surrogate.pt --observations bare.csv", Rod)
    assert "--noise" in capsys.readouterr().err
    assert not Path("bare/posterior.npz").exists()
