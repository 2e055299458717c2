"""Users' arrays, from the files that they come in."""

from lightning_dlrom.data.readers.files import read
from lightning_dlrom.data.readers.source import Source

__all__ = ["Source", "read"]
