"""A surrogate for use outside this library."""

from pathlib import Path
from typing import Literal

from lightning_dlrom.surrogate import export as exporting
from lightning_dlrom.workflows.options import opened
from lightning_dlrom.workflows.run import Run


def export(
    run: Run,
    surrogate: Path,
    format: Literal["onnx", "torch"] = "onnx",
    out: Path | None = None,
    classes: list[str] | None = None,
) -> Path:
    """Write a surrogate as ONNX or torch.export.

    Args:
        run: Where the model goes, if `out` is not given.
        surrogate: A saved surrogate.
        format: Which of the two, if `out` is not given.
        out: A file that ends in .onnx or .pt2.
        classes: Your own network classes that the surrogate holds, each as module:Class.
    """
    rom = opened(surrogate, classes)
    if out is None:
        with run.open("export"):
            exporting.export(rom, out := run.folder / ("surrogate.onnx" if format == "onnx" else "surrogate.pt2"))
    else:
        exporting.export(rom, out)
    print(f"Takes and gives {str(exporting.export_dtype(rom)).removeprefix('torch.')} batches.", out, sep="\n")
    return out
