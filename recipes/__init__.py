"""Ready problems. Each is a short file to copy: a PDE, its law, and one call to the command line."""

from pathlib import Path

PRESETS = Path(__file__).parent / "presets"
