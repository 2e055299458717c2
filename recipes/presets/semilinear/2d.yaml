# The same equation on the unit square. It needs Firedrake.
problem:
  dimension: 2
  cells: 32
model:
  latent_dim: 32
