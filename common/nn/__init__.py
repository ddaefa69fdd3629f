"""Faster equivalents of torch's layers, and optimizers."""
