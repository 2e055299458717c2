data:
  n_snapshots: 200
model:
  latent_dim: auto
