# Franco et al., Tables 2, 4 and 6. The paper does not name its optimiser.
data:
  symmetries: false
  batch_size: 32
model:
  architecture:
    class_path: lightning_dlrom.models.paper.PaperNetworks
  loss: {rom: 0.2, autoencoder: 0.2, latent: 0.0625, relative_rom: false, relative_autoencoder: false, scaled: false}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 1.0e-3, fused: true}
  schedule: cosine
trainer:
  max_epochs: 300
