"""Which output belongs to which input."""

from lightning_dlrom.data.pairing.decision import OPTION, POSITION, Pairing, pair

__all__ = ["OPTION", "POSITION", "Pairing", "pair"]
