"""COLMAP's sparse models, binary or text, through pycolmap."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from common.errors import reading, require
from common.formats.capture import Capture, find_photos, largest, make_photo
from common.ranks import warn

USUAL_PLACES = ("sparse/0", "sparse", "colmap/sparse/0")
PINHOLES = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")


def _is_model(folder: Path) -> bool:
    return any(
        (folder / f"cameras{kind}").is_file() and (folder / f"images{kind}").is_file() for kind in (".bin", ".txt")
    )


def find_models(root: Path) -> list[Path]:
    """The model in the first of the usual places or, failing that, all within three levels."""
    usual = [root / place for place in USUAL_PLACES if _is_model(root / place)]
    found = {path.parent for depth in range(4) for path in root.glob("*/" * depth + "cameras.*")}
    return usual[:1] or sorted(filter(_is_model, found))


def read_colmap(root: Path, model_path: str | None = None) -> Capture:
    import pycolmap

    models = [root / Path(model_path).expanduser()] if model_path else find_models(root)
    require(len(models) < 2, f"several COLMAP models; set data.colmap_path to one of {', '.join(map(str, models))}")
    folder = models[0] if models else root
    require(_is_model(folder), f"{folder} has no COLMAP model: cameras and images, as .bin or .txt")
    if not model_path and folder.name == "0" and _is_model(folder.with_name("1")):
        warn(f"COLMAP left several models in {folder.parent}; reading 0, and data.colmap_path chooses another")
    with reading(folder):
        model = pycolmap.Reconstruction(folder)
        images = {image.name: image for image in model.images.values() if image.has_pose}
        # `colmap image_undistorter` leaves its own images/ beside its model, and only those fit it.
        above = [place for place in folder.parents if place.is_relative_to(root) and largest(place, "images")]
        found, photos = find_photos(above[0] if above else root, list(images)), []
        for name, path in found.items():
            camera = images[name].camera
            terms = defaultdict(float, zip(camera.params_info.split(", "), camera.params, strict=True))
            usable = camera.model.name in PINHOLES and not (terms["k4"] or terms["k5"] or terms["k6"])
            require(usable, f"{camera.model.name} cameras are not supported; run `colmap image_undistorter` first")
            pinhole = [terms["fx"] or terms["f"], terms["fy"] or terms["f"], terms["cx"], terms["cy"]]
            distortion = [terms["k1"] or terms["k"], terms["k2"], terms["k3"], 0, terms["p1"], terms["p2"]]
            pose = images[name].cam_from_world().inverse().matrix()
            photos.append(make_photo(name, path, pose, (camera.width, camera.height), pinhole, distortion))
        points = np.array([point.xyz for point in model.points3D.values()]).reshape(-1, 3)
    return Capture(photos, sorted(images.keys() - found.keys()), points=points)
