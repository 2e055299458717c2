"""Discrete function spaces, as arrays."""

from lightning_dlrom.spaces.space import Array, Field, Indices, Space, sorted_order

# The name of the derived output that holds the moved vertices, if inputs move the mesh.
POINTS = "points"

__all__ = ["POINTS", "Array", "Field", "Indices", "Space", "sorted_order"]
