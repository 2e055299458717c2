"""Files that are written whole or not at all, that carry a format version, and that replace none of the user's."""

from lightning_dlrom.storage.files import Format, atomic, map_leaves, reading, write_json, write_text
from lightning_dlrom.storage.protection import Protection, keep_receipts

__all__ = ["Format", "Protection", "atomic", "keep_receipts", "map_leaves", "reading", "write_json", "write_text"]
