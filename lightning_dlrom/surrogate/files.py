"""Reading surrogates."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.nn.scales import SizeScale
from lightning_dlrom.numbering import note_opened
from lightning_dlrom.storage import Format, map_leaves, reading
from lightning_dlrom.storage.frozen import freeze, thaw
from lightning_dlrom.surrogate.bottleneck import thawed_bottleneck
from lightning_dlrom.surrogate.bounds import Calibration
from lightning_dlrom.surrogate.forward import EARLIER, FORMAT, Surrogate
from lightning_dlrom.surrogate.invertible import InvertibleSurrogate
from lightning_dlrom.surrogate.saving import agree, answers


def load(path: str | Path, classes: Iterable[type[nn.Module]] | type[nn.Module] = ()) -> Surrogate:
    """Read a surrogate. No code in the file is run.

    Args:
        path: A `surrogate.pt`.
        classes: Your own network classes, if the surrogate holds any.

    Returns:
        The surrogate, on the CPU. That of an invertible operator is an `InvertibleSurrogate`.
    """
    content = load_tensors(Path(path), FORMAT, "Give the surrogate.pt of a finished fit.")
    classes = list(classes) if isinstance(classes, Iterable) else [classes]
    kind = {kind.kind: kind for kind in (Surrogate, InvertibleSurrogate)}[content["kind"]]
    info = content["info"] = map_leaves(content["info"], Tensor, Tensor.numpy)
    if content["version"] == 1:
        scale, info["calibration"] = _bounds_of_version_1(info["calibration"])
        content["error_scale"] = freeze(scale)
    for space in info["spaces"]:
        note_opened(space)
    for derived in content.get("derived", {}).values():
        derived.update({key: map_leaves(derived[key], Tensor, Tensor.numpy) for key in ("info", "space")})
    bottleneck = thawed_bottleneck(content.get("bottleneck", EARLIER), classes)
    surrogate = kind.around(thaw(content["network"], classes), content, bottleneck, classes)
    if classes and "check" in content:
        inputs, expected = (content["check"][key].numpy() for key in ("inputs", "answers"))
        if not agree(answers(surrogate.network, inputs), expected):
            raise InputError(
                f"With the classes given, {path} does not answer as it did when it was saved. Pass the very classes "
                "that it was trained with, unedited."
            )
    return surrogate


def _bounds_of_version_1(stored: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """The error scale and calibration that give the same bounds: there was one, and each row counted as a case."""
    scores = stored["scores"]
    return SizeScale(float(stored["floor"])), Calibration.of(scores[:, None], range(len(scores)))._asdict()


def load_tensors(path: Path, kind: Format, remedy: str) -> dict[str, Any]:
    """Read a torch file of tensors and plain values, checking its checksums and format."""
    with reading(path, remedy):
        with zipfile.ZipFile(path) as archive:  # Torch does not verify the checksums that it writes.
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    kind.check(content, path)
    return content
