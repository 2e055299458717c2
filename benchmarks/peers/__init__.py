"""Other people's surrogates. Each is a function that fits the training split and returns a map of flat rows."""

from benchmarks.peers.fourier import FNO_SETTINGS, fno
from benchmarks.peers.libraries import ezyrb_rbf
from benchmarks.peers.search import KERNEL_PEERS
from benchmarks.peers.transforms import Predictor, Setting, with_validation

__all__ = ["FNO_SETTINGS", "KERNEL_PEERS", "Predictor", "Setting", "ezyrb_rbf", "fno", "with_validation"]
