data:
  n_snapshots: 5000
model:
  latent_dim: 16
