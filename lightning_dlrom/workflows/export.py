"""A surrogate for use outside this library."""

from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from lightning_dlrom.errors import InputError
from lightning_dlrom.storage import keep_receipts
from lightning_dlrom.surrogate import export as exporting
from lightning_dlrom.workflows.options import opened
from lightning_dlrom.workflows.run import Run


def export(
    run: Run,
    surrogate: Path,
    format: Literal["onnx", "torch"] = "onnx",
    out: Path | None = None,
    classes: str | list[str] | None = None,
    derived: str | None = None,
) -> Path:
    """Write a surrogate as ONNX or torch.export.

    Args:
        run: Where the model goes, if `out` is not given.
        surrogate: A saved surrogate.
        format: Which of the two, if `out` is not given.
        out: A file that ends in .onnx or .pt2.
        classes: Your own network classes that the surrogate holds, each as module:Class.
        derived: The name of a derived output, to export in place of the solution.

    Returns:
        The file that was written.
    """
    option, folder = ("--out", nullcontext()) if out else ("--run_dir", run.open("export"))
    out = out or run.folder / ("surrogate.onnx" if format == "onnx" else "surrogate.pt2")
    run.protection.also_reading(surrogate).check([out], option)
    rom = opened(surrogate, classes)
    if derived is not None and derived not in rom.derived:
        raise InputError(
            f"There is no derived output {derived!r}. {surrogate} has: {', '.join(rom.derived) or 'none'}."
        )
    rom = rom if derived is None else rom.derived[derived]
    with folder:
        exporting.export(rom, out)
    keep_receipts([out])
    print(f"Takes and gives {str(exporting.export_dtype(rom)).removeprefix('torch.')} batches.", out, sep="\n")
    return out
