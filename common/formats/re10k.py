"""RealEstate10K in pixelSplat's chunks (Charatan et al. 2024): a scene is a video clip."""

import json
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.core.errors import reading, require
from common.core.loader import OPEN_FILES
from common.formats.images import decode_image, open_image
from common.formats.scenes import Scene, Scenes, items_of, note_missing

SOURCE = "https://github.com/dcharatan/pixelsplat#acquiring-datasets"


def read_re10k(
    root: Path, split: str, size: tuple[int, int], eval_index: Path | None = None, inputs: int | None = None
) -> Scenes:
    """Frames are resized and centre-cropped to `size`. There is no validation set: test/ serves as both.

    Each entry of `eval_index` must have as many context frames as there are `inputs`.
    """
    folder = root / ("train" if split == "train" else "test")
    require((folder / "index.json").exists(), f"{folder} has no index.json; RealEstate10K's chunks are at {SOURCE}")
    views = _read_eval_index(eval_index, inputs) if eval_index and split != "train" else None
    chunks = defaultdict(list)
    with reading(folder / "index.json"):
        for key, name in sorted(json.loads((folder / "index.json").read_bytes()).items()):
            if views is None or key in views:
                chunks[folder / name].append(key)
    present = sorted(path for path in chunks if path.exists())
    missing = ""
    if len(present) < len(chunks):
        missing = note_missing(f"{folder} has only {len(present)} of {len(chunks)} chunks", split)
    clips = [(path, key, views[key] if views else None) for path in present for key in chunks[path]]
    sizes = tuple(len(chunks[path]) for path in present)
    files = [f"{path.name} {chunks[path][0]}" for path in present]
    if views:  # another index makes other held-out data
        files = [f"{key} {frames}" for _, key, frames in clips]
    return Scenes(partial(_read_scene, clips, size), sizes, files, items=items_of(present, split), missing=missing)


def _read_eval_index(path: Path, inputs: int | None) -> dict[str, list[int]]:
    """Each clip's context frames, then its other targets."""
    views = {}
    with reading(path):
        for key, entry in json.loads(path.read_bytes()).items():
            context = [int(frame) for frame in entry["context"]] if entry else []
            targets = [int(frame) for frame in entry["target"] if int(frame) not in context] if entry else []
            if targets:
                problem = f"clip {key} has {len(context)} context frames, but data.num_input_views is {inputs}"
                require(inputs in (None, len(context)), problem)
                views[key] = context + targets
    return views


@lru_cache(maxsize=2 * OPEN_FILES)
def _open_chunk(path: Path) -> dict[str, Any]:
    return {clip["key"]: clip for clip in torch.load(path, weights_only=True, mmap=True)}


def _read_scene(clips: list[tuple[Path, str, list[int] | None]], size: tuple[int, int], index: int) -> Scene:
    path, key, eval_views = clips[index]
    with reading(path):
        clip = _open_chunk(path)[key]
        cameras = clip["cameras"].double().numpy()
        frames = clip["images"]
        require(cameras.shape == (len(frames), 18), f"clip {key} needs 18 camera values for each of its frames")
        require(all(0 <= view < len(frames) for view in eval_views or ()), f"clip {key} lacks a frame of the index")
        problem = f"the intrinsics of clip {key} seem to be in pixels; normalise them by the width and the height"
        require(not (np.abs(cameras[:, 2:4]) > 2).any(), problem)  # a principal point should be near 0.5
        stored_wh = np.array(open_image(frames[0].numpy().tobytes()).size)
        wanted_wh = np.array(size[::-1])
        zoom = max(wanted_wh / stored_wh)
        corner = np.maximum(stored_wh - wanted_wh / zoom, 0) / 2
        intrinsics = np.tile(np.eye(3), (len(frames), 1, 1))
        intrinsics[:, [0, 1], [0, 1]] = cameras[:, :2] * stored_wh * zoom
        intrinsics[:, :2, 2] = (cameras[:, 2:4] * stored_wh - corner) * zoom

    def image(view: int) -> np.ndarray:
        with reading(f"{path}: frame {view}"):
            frame = decode_image(frames[view].numpy().tobytes()).convert("RGB")
            require(frame.size == tuple(stored_wh), "its size differs from the first frame's")
            box = (*corner, *(stored_wh - corner))
            return np.asarray(frame.resize(size[::-1], Image.Resampling.LANCZOS, box))

    return Scene(key, image, cameras[:, 6:].reshape(-1, 3, 4), intrinsics, eval_views)


def pick_frames(
    frames: int, inputs: int, targets: int, gaps: tuple[int, int], rng: np.random.Generator | None
) -> list[int]:
    """Inputs that span one of `gaps` frames, or all of a shorter clip, then targets between them.

    Without `rng` the choice is fixed: the widest gap from the first frame on, and evenly spaced targets.
    """
    gap = min(frames - 1, gaps[1] if rng is None else int(rng.integers(gaps[0], gaps[1] + 1)))
    first = 0 if rng is None else int(rng.integers(frames - gap))
    chosen = np.linspace(first, first + gap, inputs).round().astype(int).tolist()
    between = [frame for frame in range(first, first + gap + 1) if frame not in chosen] or chosen
    if rng is None:
        return chosen + [between[(i + 1) * len(between) // (targets + 1)] for i in range(targets)]
    return chosen + rng.choice(between, targets, replace=len(between) < targets).tolist()


def with_unit_baseline(scene: Scene, first: int, last: int) -> Scene:
    """Rescale a clip, whose own scale is arbitrary, so that two of its cameras are 1 apart."""
    poses = scene.world_to_camera.copy()
    positions = -np.einsum("vji,vj->vi", poses[:, :3, :3], poses[:, :3, 3])
    distances = np.linalg.norm(positions - positions[first], axis=1)
    # With one input, or a camera that stands still between the two, the whole clip gives the scale.
    baseline = distances[last] if distances[last] > 1e-3 * distances.max() else distances.max()
    poses[:, :3, 3] /= baseline if baseline > 1e-6 * np.abs(positions).max() else 1
    return scene._replace(world_to_camera=poses)
