"""Find out what kind of capture a folder holds, and read it."""

from pathlib import Path

from common.core.errors import require
from common.core.ranks import say, warn
from common.formats.capture import Capture, Photo, find_file, largest, list_photos
from common.formats.colmap import find_models, read_colmap
from common.formats.llff import read_llff
from common.formats.transforms_json import read_transforms

SOURCE = "your own photos or video after `python -m common.poses PHOTOS_OR_VIDEO OUT`, or matthewtancik.com/nerf"


def own_folder(folder: Path) -> Path:
    """DL3DV's benchmark has each scene twice, and its transforms.json in nerfstudio/."""
    inner = folder / "nerfstudio"
    return inner if _has_transforms(inner) and not _has_transforms(folder) else folder


def is_capture(folder: Path) -> bool:
    """Whether a folder is meant as one capture, sound or not. Nothing is opened."""
    folder = own_folder(folder)
    signs = ("transforms.json", "transforms_train.json", "poses_bounds.npy", "sparse", "colmap")
    if any((folder / name).exists() for name in signs) or largest(folder, "images"):
        return True
    return len(list_photos(folder)) > 2 and bool(find_models(folder))  # photos beside their model's folder


def first_of_several_models(root: Path, format: str) -> str | None:
    """COLMAP's model 0, for fields that were trained on it when it was not the largest."""
    models = find_models(root) if format == "colmap" or (format == "auto" and not _has_transforms(root)) else []
    return str(models[0].absolute()) if len(models) == 1 and models[0].name == "0" else None


def _has_transforms(root: Path) -> bool:
    return any((root / name).exists() for name in ("transforms.json", "transforms_train.json"))


def read_capture(root: Path, format: str = "auto", colmap_path: str | None = None, quiet: bool = False) -> Capture:
    root = root if colmap_path or format == "colmap" else own_folder(root)
    if format == "auto":
        if colmap_path is None and _has_transforms(root):
            format = "transforms"
        elif colmap_path or find_models(root):
            format = "colmap"
        else:
            expected = "transforms.json, transforms_train.json, COLMAP model or poses_bounds.npy"
            require((root / "poses_bounds.npy").exists(), f"{root} has no {expected}; use {SOURCE}")
            format = "llff"
    readers = {"transforms": read_transforms, "colmap": lambda root: read_colmap(root, colmap_path), "llff": read_llff}
    capture = readers[format](root)
    capture.photos.sort(key=lambda photo: photo.name)
    capture.photos = [photo if photo.mask else _with_mask_beside(photo) for photo in capture.photos]
    masks = largest(root, "masks")
    if masks:
        capture.photos = [photo._replace(mask=photo.mask or _find_mask(root, masks, photo)) for photo in capture.photos]
        problem = f"no file in {masks} is named after a photo"
        require(any(photo.mask for photo in capture.photos), f"{problem}; rename the masks, or else that folder")
    masked = sum(photo.mask is not None for photo in capture.photos)
    skipped = len(capture.skipped)
    if not quiet:
        say(f"data: {root}, format {format}: {len(capture.photos)} photos, {masked} with masks, {skipped} skipped")
    if skipped:
        listed = skipped + len(capture.photos)
        where = f"{root}: " if quiet else ""
        warn(f"{where}{skipped} of {listed} listed photos do not exist, such as {capture.skipped[0]}")
    return capture


def _with_mask_beside(photo: Photo) -> Photo:
    """instant-ngp keeps a.jpg's mask in dynamic_mask_a.png, and COLMAP in a.jpg.png."""
    path = Path(str(photo.source))
    for name, is_inverted in ((f"dynamic_mask_{path.stem}.png", True), (f"{path.name}.png", False)):
        if path.with_name(name).is_file():
            return photo._replace(mask=path.with_name(name), mask_is_inverted=is_inverted)
    return photo


def _find_mask(root: Path, masks: Path, photo: Photo) -> Path | None:
    path = Path(str(photo.source))
    below = path.relative_to(root).parts if path.is_relative_to(root) else (path.name,)
    places = [masks.joinpath(*below), masks.joinpath(*below[1:]), masks / Path(photo.name).name]
    return find_file([place for place in places if place != masks])
