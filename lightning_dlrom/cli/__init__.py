"""The command line. Importing it is cheap: a subcommand loads only what it needs."""

from lightning_dlrom.cli.entry import main

__all__ = ["main"]
