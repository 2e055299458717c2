"""Callbacks, and the connection to Weights & Biases."""
