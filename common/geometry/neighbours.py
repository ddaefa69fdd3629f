"""Which of a capture's cameras are nearest to another one, whatever the poses' unit and frame.

Poses are camera-to-world matrices [..., 3, 4] with OpenCV's axes.
"""

import numpy as np

from common.core.loader import evenly_spaced

SAME_WAY = np.cos(np.radians(45))  # cameras whose axes are closer than this face the same way
TURN = 1 / 3  # a turn by this share of the field of view counts as much as a move by one spacing


def spacing(poses: np.ndarray) -> float:
    """The usual distance from a camera to its fourth neighbour, among those that stand elsewhere and face its way."""
    positions = poses[:, :, 3]
    rounding = 1e-9 * np.abs(positions).max()
    reaches = []
    for index in evenly_spaced(len(poses), 64):
        lengths = np.linalg.norm(positions - positions[index], axis=1)
        elsewhere = lengths > rounding
        same_way = elsewhere & (poses[:, :, 2] @ poses[index, :, 2] > SAME_WAY + 1e-6)
        others = lengths[same_way] if same_way.any() else lengths[elsewhere]
        reaches += np.sort(others)[:4][-1:].tolist()
    return float(np.median(reaches)) if reaches else max(1e9 * rounding, 1.0)  # else all stand on one spot


def separation(poses: np.ndarray, target: np.ndarray, spacing: float, field_of_view: float) -> np.ndarray:
    """How far each pose is from the target, in position and direction together."""
    moves = np.linalg.norm(poses[:, :, 3] - target[:, 3], axis=1) / spacing
    turns = np.linalg.norm(poses[:, :, 2] - target[:, 2], axis=1) / (TURN * field_of_view)
    return np.hypot(moves, turns).round(5)  # so that rounding errors do not decide ties
