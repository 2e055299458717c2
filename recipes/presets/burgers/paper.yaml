# Franco et al., Tables 3, 5 and 6. The paper does not name its optimiser, nor a floor under its
# relative term: here that is 5% of the mean norm.
data:
  batch_size: 32
model:
  architecture:
    class_path: lightning_dlrom.models.paper.PaperNetworks
    init_args: {encoder: [], decoder: [200], grids: [250, 125], supports: [0.25, 0.5], first_tanh: false, clamp: 0.5}
  loss: {rom: 1.0, autoencoder: 1.0, latent: 0.0625, relative_rom: true, relative_autoencoder: false, floor: 0.05, scaled: false}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 1.0e-3, fused: true}
  schedule: cosine
trainer:
  max_epochs: 300
