data:
  n_snapshots: 2000
model:
  latent_dim: 16
  architecture:
    class_path: lightning_dlrom.models.compressed.Compressed
    init_args:
      # The flow carries a value up to 50 cells, so a patch of 10 needs about 50 more on either side.
      local: {window: 110, stride: 10, width: 96, depth: 3}
  # A quarter of the solutions vanish. This floor makes the loss follow the normalized error.
  loss: {floor: 1.0}
