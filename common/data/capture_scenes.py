"""A set of captures as `Scenes`, for the models that take a few images of one size."""

from functools import partial

import numpy as np

from common.core.history import History
from common.data.capture_sets import Captures
from common.formats.scenes import Scene, Scenes
from common.geometry.cameras import from_poses

VISITS = 8  # of each capture in an epoch. They come close together, so that few captures are open at once.


class CaptureScenes(Scenes):
    """A scene is a capture, whose `eval_views` are its held-out photos. Of a lone capture, each of those is a scene."""

    def __init__(self, captures: Captures) -> None:
        self.captures = captures
        sizes = (VISITS,) * len(captures) if captures.is_training else (len(captures.items),)
        super().__init__(partial(_read_scene, captures), sizes, captures.files, items=captures.items)

    def count(self) -> int:
        return len(self.items)

    def contents(self, count: int = 8) -> dict[str, list[str]]:
        return self.captures.contents()

    def to_score(self, history: History, limit: int | None) -> Scenes:
        return CaptureScenes(self.captures.to_score(history, limit))


def _read_scene(captures: Captures, index: int) -> Scene:
    number = 0 if captures.is_one_capture else index // VISITS if captures.is_training else index
    capture = captures.open(number)
    captures.check_poses(number)
    targets = capture.held_out
    if captures.is_training:
        targets = capture.pool[len(capture.pool) // 2 :][:1]  # to draw
    elif captures.is_one_capture:
        targets = targets[[index]]

    intrinsics = np.tile(np.eye(3), (len(capture), 1, 1))
    intrinsics[:, [0, 1, 0, 1], [0, 1, 2, 2]] = [camera.pinhole for camera in capture.cameras]
    return Scene(
        name=captures.name(number),
        image=lambda view: capture.view(view).image[..., :3],
        world_to_camera=from_poses(capture.poses).numpy(),
        intrinsics=intrinsics,
        eval_views=targets.tolist(),
        extras=lambda view: {"usable": capture.view(view).image[..., 3] > 0},
        capture=capture,
        number=number,
    )
