"""Picks the subcommand, and turns errors and signals into messages and exit codes."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_dlrom.cli.help import FULL_HELP, HELP
from lightning_dlrom.console import any_encoding
from lightning_dlrom.errors import DLROMError, InputError, Interrupted

# name: (module in lightning_dlrom.workflows, help)
COMMANDS = {
    "generate": ("prepare", "solve the PDE for many inputs, and print where the solutions are kept"),
    "advise": ("prepare", "say how large the latent space must be, with no training"),
    "fit": ("fit", "make a surrogate: solve, train, test and report"),
    "validate": ("evaluate", "measure a checkpoint on the validation split"),
    "test": ("evaluate", "measure a checkpoint on the test split"),
    "predict": ("evaluate", "run a surrogate or a checkpoint on inputs"),
    "study": ("study", "show how the error falls as the latent space grows"),
    "compare": ("compare", "fit DL-ROM, POD-NN and POD-GPR surrogates, and keep the best"),
    "export": ("export", "write a surrogate as ONNX or torch.export"),
    "uq": ("uq", "estimate statistics from a surrogate and a few true solves"),
    "invert": ("invert", "infer the input from point observations"),
}


def main(problem: type[Any] | None = None, presets: Path | None = None, args: Sequence[str] | None = None) -> None:
    """Run the command line for a problem, or else for snapshots in files.

    Args:
        problem: A `Problem` subclass.
        presets: A folder of YAML files for `--preset`. Its `default.yaml`, if any, always applies.
        args: The arguments, in place of the process's own; for notebooks.
    """
    args = list(sys.argv[1:] if args is None else args)
    try:
        with any_encoding():
            _run(problem, presets, args)
    finally:
        _take_back_from_petsc(args)


def _take_back_from_petsc(args: list[str]) -> None:
    """Importing Firedrake hands the whole command line to PETSc, which at exit would warn of options it never used."""
    petsc = sys.modules.get("petsc4py.PETSc")
    if petsc is not None and petsc.Sys.isInitialized():
        for arg in args:
            if arg.startswith("-"):
                petsc.Options().delValue(arg)


def _run(problem: type[Any] | None, presets: Path | None, args: list[str]) -> None:
    place = next((i for i, arg in enumerate(args) if arg in COMMANDS), None)
    if place is None:
        asked = bool({*HELP, *FULL_HELP} & set(args))
        listed = "\n".join(f"  {name:<9} {text}" for name, (_, text) in COMMANDS.items())
        print(
            f"usage: {_program()} SUBCOMMAND [options]\n\n{listed}\n\n"
            "Start with `fit`. SUBCOMMAND --help lists its main options, and --help_all every one.",
            file=sys.stdout if asked else sys.stderr,
        )
        sys.exit(0 if asked else 2)

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, _interrupt) if in_main_thread else None
    cli = None
    try:
        from lightning_dlrom.cli.parser import CommandLine

        with warnings.catch_warnings():
            _set_up_messages()
            cli = CommandLine(args[place], problem, presets, _program(), args[:place], args[place + 1 :])
            cli.execute()
    except DLROMError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (Interrupted, KeyboardInterrupt) as stop:
        if cli is not None and cli.run.is_main:
            print(f"\nInterrupted. To resume, run the same command with --run_dir {cli.run.folder}", file=sys.stderr)
        sys.exit(128 + getattr(stop, "signal", signal.SIGINT))
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)


def _interrupt(number: int, frame: Any) -> None:
    raise Interrupted(number)


def _program() -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return f"python -m {spec.name.removesuffix('.__main__')}" if spec else Path(sys.argv[0]).name


def _set_up_messages() -> None:
    """Show our own progress, and none of Lightning's tips about DataLoaders and services."""
    from pytorch_lightning.utilities.warnings import PossibleUserWarning

    ours = logging.getLogger("lightning_dlrom")
    ours.handlers, ours.propagate = [logging.StreamHandler(sys.stderr)], False
    ours.setLevel(logging.INFO if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0" else logging.ERROR)
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="pytorch_lightning")
