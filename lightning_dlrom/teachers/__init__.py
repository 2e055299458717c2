"""Cheap stand-ins for a solver, made from a few true solves, which label many inputs for a surrogate to learn from."""
