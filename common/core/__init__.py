"""Plumbing that knows no 3D: errors, files, ranks, signals, random order, loading, configs and checkpoints."""
