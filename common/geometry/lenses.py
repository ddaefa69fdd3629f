"""OpenCV's model of lens distortion, and its inverse."""

import numpy as np


def distort(x: np.ndarray, y: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """OpenCV's lens model on normalised coordinates, with `terms` k1, k2, k3, k4, p1, p2 along the first axis."""
    k1, k2, k3, k4, p1, p2 = terms
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4)))
    return x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


def undistort(seen_x: np.ndarray, seen_y: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `distort`, by Newton's method."""
    x, y = seen_x, seen_y
    h = 1e-7  # for the Jacobian [[a, b], [c, d]], by differences
    for _ in range(20):
        u, v = distort(x, y, terms)
        if max(np.abs(u - seen_x).max(), np.abs(v - seen_y).max()) < 1e-9:
            break
        (a, c), (b, d) = (np.array([distort(x + h, y, terms), distort(x, y + h, terms)]) - (u, v)) / h
        u, v = u - seen_x, v - seen_y
        determinant = a * d - b * c
        x, y = x - (d * u - b * v) / determinant, y - (a * v - c * u) / determinant
    return x, y
