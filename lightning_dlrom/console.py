"""Printing Greek letters and formulas to a stream that cannot encode them, such as a redirected one on Windows."""

import codecs
import io
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SIGNS = {"−": "-", "≤": "<=", "≥": ">=", "≈": "~", "‖": "||", "√": "sqrt", "∞": "inf", "→": "->", "′": "'", "×": "x"}


def in_ascii(character: str) -> str:
    r"""A character as one would type it without it, or else as an escape.

    >>> [in_ascii(character) for character in "μΨ≤ᵢ²熱"]
    ['mu', 'Psi', '<=', 'i', '2', '\\u71b1']
    """
    words = unicodedata.name(character, "").split()
    if words[:1] == ["GREEK"] and words[2:3] == ["LETTER"]:
        name = words[-1].lower().replace("lamda", "lambda")
        return name.title() if character.isupper() else name
    parts = (_SIGNS.get(part, part) for part in unicodedata.normalize("NFKC", character))
    return "".join(parts).encode("ascii", "backslashreplace").decode()


def _spell_out(error: Any) -> tuple[str, int]:
    return "".join(map(in_ascii, error.object[error.start : error.end])), error.end


codecs.register_error(__name__, _spell_out)


@contextmanager
def any_encoding() -> Iterator[None]:
    """Within this context, the standard streams spell out what they cannot encode."""
    with ExitStack() as undo:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.encoding.lower().startswith("utf"):
                undo.callback(stream.reconfigure, errors=stream.errors)
                stream.reconfigure(errors=__name__)
        yield
