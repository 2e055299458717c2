"""Discrete function spaces, as arrays."""

from lightning_dlrom.spaces.space import Array, Field, Indices, Space, sorted_order

__all__ = ["Array", "Field", "Indices", "Space", "sorted_order"]
