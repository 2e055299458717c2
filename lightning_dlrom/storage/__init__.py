"""Files that are written whole or not at all, and that carry a format version."""

from lightning_dlrom.storage.files import Format, atomic, map_leaves, reading, write_json, write_text

__all__ = ["Format", "atomic", "map_leaves", "reading", "write_json", "write_text"]
