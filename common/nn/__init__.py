"""Layers, optimizers and solvers that belong to no one model."""
