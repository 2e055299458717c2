data:
  n_snapshots: 2000
model:
  latent_dim: 16
  architecture:
    class_path: lightning_dlrom.models.compressed.Compressed
    init_args:
      # The flow carries a value up to 50 cells, or 5 patches; the dilations reach 8.
      local: {window: 20, stride: 10, width: 48, dilations: [1, 2, 4, 1]}
  # A quarter of the solutions vanish. This floor makes the loss follow the normalized error.
  loss: {floor: 1.0}
