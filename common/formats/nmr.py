"""NMR: ShapeNet renders in the layout of Differentiable Volumetric Rendering (Niemeyer et al. 2020)."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common.core.errors import reading, require
from common.core.history import mark
from common.core.loader import split_of
from common.core.ranks import warn
from common.formats.images import open_image, read_rgb
from common.formats.scenes import Scene, Scenes, items_of, note_missing

SOURCE = "https://s3.eu-central-1.amazonaws.com/avg-projects/differentiable_volumetric_rendering/data/NMR_Dataset.zip"
VIEWS = 24  # of each object


def read_nmr(root: Path, split: str) -> Scenes:
    classes = [path for path in [root, *sorted(root.iterdir())] if next(path.glob("*/cameras.npz"), None)]
    require(classes, f"{root} has no <class>/<object>/cameras.npz; NMR is at {SOURCE}")
    objects = []
    unlisted = 0  # classes
    absent = 0  # objects
    for folder in classes:
        present = {path.name for path in folder.iterdir()}
        if any(name.startswith("softras_") for name in present):
            with reading(folder / f"softras_{split}.lst"):
                names = (folder / f"softras_{split}.lst").read_text("utf-8-sig").split()
        else:
            names = sorted(path.parent.name for path in folder.glob("*/cameras.npz"))
            names = [name for name in names if split_of(name, (7, 1, 2), salt="nmr") == split]
            unlisted += 1
        objects += [folder / name for name in dict.fromkeys(names) if name in present]
        absent += len(set(names) - present)
    if unlisted and split == "train":
        warn(f"{root}: {unlisted} classes have no softras_*.lst; splitting 70/10/20 by name, unlike the papers")
    missing = ""
    if absent:
        missing = note_missing(
            f"{root} has only {len(objects)} of {len(objects) + absent} listed {split} objects", split
        )
    names = [path.name for path in objects]
    items = items_of([path / "image/0000.png" for path in objects], split)
    items = [item._replace(aliases=(mark(name),)) for item, name in zip(items, names, strict=True)]
    return Scenes(partial(_read_scene, objects), (len(objects),), names, items=items, missing=missing)


def with_every_input(scenes: Scenes) -> Scenes:
    """Each object once for each of its views as the input, as papers evaluate."""
    return replace(scenes, read=partial(_read_case, scenes), file_sizes=(VIEWS * len(scenes),))


def _read_case(scenes: Scenes, index: int) -> Scene:
    first, number = divmod(index, len(scenes))
    scene = scenes.read(number)
    require(len(scene.world_to_camera) == VIEWS, f"data.every_input needs {VIEWS} views, unlike {scene.name}")
    return scene._replace(eval_views=[(first + view) % VIEWS for view in range(VIEWS)])


def _read_scene(objects: list[Path], index: int) -> Scene:
    folder = objects[index]
    with reading(folder / "cameras.npz"), np.load(folder / "cameras.npz") as cameras:
        views = range(sum(key.removeprefix("world_mat_").isdecimal() for key in cameras))
        require(views, "it has no world_mat_0")
        poses = np.stack([cameras[f"world_mat_{view}"][:3] for view in views])
        to_unit_square = np.stack([cameras[f"camera_mat_{view}"][:3, :3] for view in views])
    with reading(folder / "image/0000.png"), open_image(folder / "image/0000.png") as first:
        width, height = first.size
    to_pixels = np.array([[width / 2, 0, width / 2], [0, height / 2, height / 2], [0, 0, 1]])

    def image(view: int) -> np.ndarray:
        with reading(folder / f"image/{view:04d}.png"):
            return read_rgb(folder / f"image/{view:04d}.png")

    # Papers take each view as the input in turn; here the turn passes from one object to the next.
    eval_views = [(index + view) % len(views) for view in views]
    return Scene(f"{folder.parent.name}/{folder.name}", image, poses, to_pixels @ to_unit_square, eval_views)
