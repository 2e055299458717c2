data:
  n_snapshots: 2000
  test_fraction: 0.25
model:
  latent_dim: 3
