"""COLMAP's sparse models, binary or text, through pycolmap."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from common.core.errors import reading, require
from common.core.ranks import warn
from common.formats.capture import Capture, find_photos, largest, make_photo

USUAL_PLACES = ("sparse/0", "sparse", "colmap/sparse/0")
PINHOLES = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
PARAMETER_COUNTS = (3, 4, 4, 5, 8, 8, 12, 5, 4, 5, 12)  # by the number of a camera model


def _is_model(folder: Path) -> bool:
    kinds = (".bin", ".txt")
    return any((folder / f"cameras{kind}").is_file() and (folder / f"images{kind}").is_file() for kind in kinds)


def find_models(root: Path) -> list[Path]:
    """The model in the first of the usual places or, failing that, all within three levels."""
    usual = [root / place for place in USUAL_PLACES if _is_model(root / place)]
    found = {path.parent for depth in range(4) for path in root.glob("*/" * depth + "cameras.*")}
    return usual[:1] or sorted(filter(_is_model, found))


def _check_complete(path: Path) -> None:
    """Hop from record to record: pycolmap trusts a binary file's counts, and past its end invents values or hangs."""
    content = path.read_bytes()
    end = 0

    def skip(size: int, count_size: int = 0) -> int:
        """Pass `size` bytes, then read a count."""
        nonlocal end
        end += size + count_size
        require(end <= len(content), f"{path.name} is cut short or damaged")
        return int.from_bytes(content[end - count_size : end], "little")

    for _ in range(skip(0, 8)):
        if path.stem == "cameras":
            model = skip(4, 4)
            if model >= len(PARAMETER_COUNTS):
                return
            skip(16 + 8 * PARAMETER_COUNTS[model])
        elif path.stem == "images":
            name_end = content.find(0, end + 64) + 1 or len(content)
            skip(24 * skip(name_end - end, 8))
        elif path.stem == "points3D":
            skip(8 * skip(43, 8))
        elif path.stem == "frames":
            skip(16 * skip(64, 4))
        else:
            for sensor in range(skip(4, 4)):  # of a rig; all but the first may have a pose
                skip(56 * skip(8, 1) if sensor else 8)


def read_colmap(root: Path, model_path: str | None = None) -> Capture:
    import pycolmap

    models = [root / Path(model_path).expanduser()] if model_path else find_models(root)
    require(len(models) < 2, f"several COLMAP models; set data.colmap_path to one of {', '.join(map(str, models))}")
    folder = models[0] if models else root
    require(_is_model(folder), f"{folder} has no COLMAP model: cameras and images, as .bin or .txt")
    if not model_path and folder.name == "0" and _is_model(folder.with_name("1")):
        warn(f"COLMAP left several models in {folder.parent}; reading 0, and data.colmap_path chooses another")
    with reading(folder):
        for name in ("cameras", "images", "points3D", "rigs", "frames"):
            if (folder / f"{name}.bin").is_file():
                _check_complete(folder / f"{name}.bin")
        model = pycolmap.Reconstruction(folder)
        images = {image.name: image for image in model.images.values() if image.has_pose}
        # `colmap image_undistorter` leaves its own images/ beside its model, and only those fit it.
        above = [place for place in folder.parents if place.is_relative_to(root) and largest(place, "images")]
        found = find_photos(above[0] if above else root, list(images))
        photos = []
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
