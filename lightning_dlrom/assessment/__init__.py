"""What snapshots say about a latent dimension before training, and about a model after it."""
