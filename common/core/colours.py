"""sRGB, in which pictures and primitives hold colours, and linear light, in which glTF holds factors and vertices'."""

import numpy as np


def srgb_to_linear(colours: np.ndarray) -> np.ndarray:
    return np.where(colours <= 0.04045, colours / 12.92, ((colours.clip(0) + 0.055) / 1.055) ** 2.4)


def linear_to_srgb(colours: np.ndarray) -> np.ndarray:
    return np.where(colours <= 0.0031308, colours * 12.92, 1.055 * colours.clip(0) ** (1 / 2.4) - 0.055)
