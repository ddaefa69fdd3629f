"""Plumbing that knows no 3D: configs, errors, files, items, ranks with signals, the loader and the device."""
