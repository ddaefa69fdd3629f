"""Find out what kind of capture a folder holds, read it, and split it."""

from pathlib import Path

from common.core.errors import require
from common.core.ranks import say, warn
from common.formats.capture import Capture, Photo, find_file, largest, list_photos
from common.formats.colmap import find_models, read_colmap
from common.formats.llff import read_llff
from common.formats.transforms_json import read_transforms

SOURCE = "your own photos or video after `python -m common.poses PHOTOS_OR_VIDEO OUT`, or matthewtancik.com/nerf"


def is_capture(folder: Path) -> bool:
    """Whether a folder is meant as one capture, sound or not. Nothing is opened."""
    signs = ("transforms.json", "transforms_train.json", "poses_bounds.npy", "sparse", "colmap")
    if any((folder / name).exists() for name in signs) or largest(folder, "images"):
        return True
    return len(list_photos(folder)) > 2 and bool(find_models(folder))  # photos beside their model's folder


def read_capture(root: Path, format: str = "auto", colmap_path: str | None = None, quiet: bool = False) -> Capture:
    if format == "auto":
        if colmap_path is None and any((root / name).exists() for name in ("transforms.json", "transforms_train.json")):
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
        if not any(photo.mask for photo in capture.photos):
            warn(f"no file in {masks} is named after a photo, so nothing is masked")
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


def with_silhouettes(photos: list[Photo]) -> list[Photo]:
    bare = [photo.name for photo in photos if not photo.mask]
    require(not bare, f"data.masks is silhouette, but {len(bare)} photos have no mask, such as {''.join(bare[:1])}")
    return [photo._replace(mask_is_silhouette=True) for photo in photos]


def split_photos(capture: Capture) -> dict[str, list[Photo]]:
    """Obey the splits that the files define; without any, hold out every eighth photo."""
    names = [photo.name for photo in capture.photos]
    splits = {split: members.intersection(names) for split, members in capture.splits.items()}
    val, test = splits.get("val", set()), splits.get("test", set())
    if not val and not test:
        val = set(names) - splits.get("train", set(names))
        if not val:
            val = set(names[::8])
            splits = {}
        say(f"{'photos outside the training list' if splits else 'every 8th photo'} held out, as val and test alike")
    elif not val or not test:
        say(f"the {'val' if val else 'test'} photos serve as val and test alike")
    chosen = {"train": splits.get("train", set(names) - val - test), "val": val or test, "test": test or val}
    shared = len(chosen["train"] & (val | test))
    if shared:
        warn(f"{shared} held-out photos are listed for training too, so their scores flatter")
    count = len(chosen["train"])
    missing = len(capture.skipped)
    require(count >= 2, f"too few photos: {count} to train on, of {len(names)} found and {missing} missing")
    return {split: [photo for photo in capture.photos if photo.name in members] for split, members in chosen.items()}
