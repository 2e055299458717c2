"""Plain torch layers. Each needs a name in `storage.layer_names`, by which files know it."""
