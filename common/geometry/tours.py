"""A smooth path among a capture's cameras, however they stand. Poses are camera-to-world, [..., 3, 4].

Moves are measured as angles: how far the view of a scene at `depth` shifts, plus how far the camera turns.
"""

import numpy as np

CROWDED = 0.02  # radians; of cameras closer than this, a film needs only one
JUMP = 4  # a step this many times the usual one leaves what the photos show
FASTEST = 0.015  # radians a frame
FRAMES_A_CAMERA = 4  # at least, so that inputs have time to fade


def angles(poses: np.ndarray, others: np.ndarray, depth: float) -> np.ndarray:
    moves = np.linalg.norm(poses[..., 3] - others[..., 3], axis=-1) / depth
    turns = np.linalg.norm(poses[..., :3] - others[..., :3], axis=(-2, -1)) / np.sqrt(2)
    return np.hypot(moves, turns).round(7)  # so that rounding errors do not decide ties


def thin_out(poses: np.ndarray, depth: float, least: int) -> list[int]:
    """The cameras that crowd no earlier one, or `least` of them all if those are fewer."""
    kept = [0]
    for index in range(1, len(poses)):
        if angles(poses[kept], poses[index], depth).min() > CROWDED:
            kept.append(index)
    if len(kept) < least:
        kept = np.unique(np.linspace(0, len(poses) - 1, least).round()).astype(int).tolist()
    return kept


def _chain(poses: np.ndarray, depth: float) -> np.ndarray:
    """The poses, going each time to the nearest unvisited one, as far as that goes without a jump."""
    order = [0]
    for _ in poses[1:]:
        gaps = angles(poses, poses[order[-1]], depth)
        gaps[(order[-1] + 1) % len(poses)] /= 2  # the next photo is probably where the photographer went
        gaps[order] = np.inf
        order.append(int(gaps.argmin()))
    steps = angles(poses[order[1:]], poses[order[:-1]], depth)
    usual = max(np.median(steps[steps >= min(CROWDED, steps.max())]), CROWDED)
    runs = np.split(poses[order], np.flatnonzero(steps > JUMP * usual) + 1)
    return max(runs, key=len)


def _smoothed(chain: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Gaussian means of the chain's poses, one camera wide, around places between 0 and its length - 1."""
    weights = np.exp(-((places[:, None] - np.arange(len(chain))) ** 2) / 2)
    means = np.einsum("pc,cij->pij", weights / weights.sum(1, keepdims=True), chain)
    u, _, vh = np.linalg.svd(means[:, :, :3])  # the rotation nearest to the mean
    u[:, :, 2] *= np.linalg.det(u @ vh)[:, None]
    return np.concatenate([u @ vh, means[:, :, 3:]], -1)


def tour(poses: np.ndarray, depth: float, frames: int) -> np.ndarray:
    """Poses at an even speed along the cameras' chain, or along its middle if the whole would be too fast."""
    chain = _chain(poses, depth)
    first = max(len(chain) - max(frames // FRAMES_A_CAMERA, 2), 0) // 2
    chain = chain[first : len(chain) - first]
    places = np.linspace(0, len(chain) - 1, 16 * len(chain))
    dense = _smoothed(chain, places)
    travelled = np.r_[0, angles(dense[1:], dense[:-1], depth).cumsum()]
    length = min(travelled[-1], FASTEST * frames)
    wanted = (travelled[-1] - length) / 2 + np.linspace(0, length, frames)
    return _smoothed(chain, np.interp(wanted, travelled, places))
