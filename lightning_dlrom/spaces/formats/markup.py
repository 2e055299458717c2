"""The XML of users' files."""

import gzip
from pathlib import Path
from typing import Any

from lxml import etree

from lightning_dlrom.errors import InputError


def parse(path: Path) -> Any:
    """The root element. Nothing outside the file is fetched for it."""
    parser = etree.XMLParser(resolve_entities="internal", no_network=True, huge_tree=True, remove_comments=True)
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    try:
        return etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path} is damaged: its XML breaks at line {error.lineno}. Write it again.") from error


def named_file(index: Path, name: str) -> Path:
    """A file that another one names, relative to itself."""
    path = index.parent / name
    if not path.is_file():
        raise InputError(f"{index} names {name}, which does not exist. Copy them together.")
    return path
