"""LightningModules, and the architectures that they build from snapshots."""
