"""What a generator can be told to make: a class, voxels, an embedding, a text or an image. Each becomes a vector."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from common.core import ranks
from common.core.errors import UserError, reading, require, some_of
from common.core.loader import split_named
from common.core.ranks import warn
from common.data import demo_shapes
from common.data.cache import digest_of, fill_cache, load_array
from common.data.shapes import MESH_POINTS, SYNSETS, Shape, rescaled
from common.formats import capture, clouds, meshes
from common.formats.images import as_rgb, on_white, open_image


class ByClass(NamedTuple):
    names: Sequence[str]

    @property
    def size(self) -> int:
        return len(self.names)

    def of(self, shape: Shape) -> np.ndarray:
        return self.read(shape.category)

    def read(self, text: str) -> np.ndarray:
        name = text if text in self.names else SYNSETS.get(text, text)
        require(name in self.names, f"the model has no class {text}; its classes are {', '.join(self.names)}")
        return np.array([name == known for known in self.names], np.float32)


class ByVoxels(NamedTuple):
    """Cells [x, y, z] are 1 where the surface passes through them."""

    side: int
    box: Sequence[float]  # the grid's centre and half its width, in the data's coordinates
    rescale: bool = False  # whether a file must first be brought into those, as the training shapes were

    @property
    def size(self) -> int:
        return self.side**3

    def of(self, shape: Shape) -> np.ndarray:
        return self._cells((shape.points() - self.box[:3]) / self.box[3])

    def _cells(self, points: np.ndarray) -> np.ndarray:
        grid = np.zeros([self.side] * 3, np.float32)
        grid[tuple(((points.T + 1) * (self.side / 2)).astype(int).clip(0, self.side - 1))] = 1
        return grid.ravel()

    def read(self, text: str) -> np.ndarray:
        path = Path(text).expanduser()
        with reading(path):
            grid = np.lib.format.open_memmap(path, mode="r") if path.suffix.lower() == ".npy" else None
            if grid is not None and grid.ndim == 3:
                wanted = [self.side] * 3
                require(list(grid.shape) == wanted, f"its grid is {list(grid.shape)}, and the model's is {wanted}")
                require(np.isin(grid, (0, 1)).all() and grid.any(), "a grid holds only 0 and 1, and at least one 1")
                return np.array(grid, np.float32).ravel()
            require(path.suffix.lower() in clouds.SUFFIXES, "it is neither a voxel grid, a cloud nor a mesh")
            shape = Shape(text, "", "", partial(clouds.read_cloud, path, MESH_POINTS))
            shape = rescaled(shape) if self.rescale else shape
            points = (shape.points().astype(float) - self.box[:3]) / self.box[3]
        low, high = points.min(0), points.max(0)
        if np.abs(points).max() > 1.25 or (high - low).max() < 0.5:
            warn(f"{path} is not in the training shapes' coordinates, so it is centred and scaled to fill the grid")
            points = (2 * points - low - high) / ((high - low).max() or 1)
        return self._cells(points)


class ByEmbedding(NamedTuple):
    size: int
    scale: float  # the root mean square of the data's

    def of(self, shape: Shape) -> np.ndarray:
        return self.scaled(shape.embedding(), f"the embedding of {shape.name}")

    def read(self, text: str) -> np.ndarray:
        return self.scaled(clouds.read_embedding(Path(text).expanduser()), text)

    def scaled(self, vector: np.ndarray, name: str) -> np.ndarray:
        require(len(vector) == self.size, f"{name} has {len(vector)} numbers, and the model takes {self.size}")
        return (vector / self.scale).astype(np.float32)


EMBEDDED = ("embedding", "text", "image")  # the last two through an encoder
Conditions = ByClass | ByVoxels | ByEmbedding


# ---- What the data says of a condition -------------------------------------------------------------------------------


def _find_classes(shapes: Sequence[Shape]) -> tuple[str, ...]:
    for shape in shapes:
        require(shape.category, f"{shape.name} has no class; put each class's shapes in a folder of its name")
    return tuple(sorted({shape.category for shape in shapes}))


def _find_box(shapes: Sequence[Shape]) -> tuple[float, ...]:
    """The centre and half-width of a cube around the shapes, bar the outermost hundredth on each side."""
    every = (shape.points() for shape in shapes)
    boxes = np.array([(points.min(0), points.max(0)) for points in every])  # [shapes, 2, 3]
    low = np.quantile(boxes[:, 0], 0.01, axis=0)
    high = np.quantile(boxes[:, 1], 0.99, axis=0)
    return *((low + high) / 2).tolist(), float((high - low).max() / 2) or 1.0


def _find_embedding(shapes: Sequence[Shape]) -> tuple[int, float]:
    """The size that all the embeddings have, and their root mean square."""
    unscaled = ByEmbedding(len(shapes[0].embedding()), 1)
    mean_square = np.mean([np.square(unscaled.of(shape), dtype=float).mean() for shape in shapes])
    require(mean_square > 0, "all the embeddings are zero")
    return unscaled.size, float(mean_square**0.5)


def _find(kind: str, shapes: Sequence[Shape]) -> dict[str, Any]:
    if kind in EMBEDDED:
        size, scale = _find_embedding(shapes)
        # An encoder's unit vectors stay so, like a class's. Hundreds of larger numbers soon silence the first layer.
        return {"embedding_size": size, "embedding_scale": scale if kind == "embedding" else 1.0}
    return {"classes": _find_classes(shapes)} if kind == "class" else {"voxel_box": _find_box(shapes)}


def condition_keys(given: dict[str, Any], earlier: dict[str, Any], shapes: Sequence[Shape], is_new: bool) -> dict:
    """The keys of `model.prior` that describe its condition: as `given`, or else a checkpoint's, or else the data's.

    A new run leaves a checkpoint's aside if they cannot describe its data.
    """
    found = _find(given["condition"], shapes) if shapes and given["condition"] != "none" else {}
    same_size = earlier.get("embedding_size") == found.get("embedding_size", 0)
    fits = same_size and set(found.get("classes", ())) <= set(earlier.get("classes", ()))
    if is_new and not fits:
        earlier = {}
    names = "classes", "voxel_box", "embedding_size", "embedding_scale"
    keys = {name: given[name] or earlier.get(name) or found.get(name, given[name]) for name in names}

    classes = keys["classes"]
    unknown = ", ".join(name for name in found.get("classes", ()) if name not in classes)
    advice = "leave it out with data.categories, or start a run with another --outdir"
    require(not unknown, f"the data has the class {unknown}, which is not in model.prior.classes; {advice}")
    for name in classes:
        if name not in found.get("classes", classes):
            warn(f"the data has no shape of the class {name}")
    return keys


# ---- Prompts: the sentences or pictures that describe each shape, and their cached embeddings ------------------------

Prompt = str | Image.Image
MAX_CAPTION = 65_536  # bytes
EMPTY_WORD = re.compile(r"assets?|mesh(es)?|models?|normalized|scene|untitled|glb|gltf|obj|off|ply|stl")  # in a name


class Renders(NamedTuple):
    """Of the shapes that have no picture beside them."""

    draw: Callable[[Shape, int], Image.Image]  # a shape, and the number of a view
    views: int
    settings: str  # changes whenever the pictures do


def clean_caption(text: str) -> str:
    require(text.split(), "the caption is empty")
    return " ".join(text.split())


def read_caption(path: Path) -> str:
    with reading(path):
        require(path.stat().st_size <= MAX_CAPTION, f"it is past the limit of {MAX_CAPTION:,} bytes for a caption")
        text = path.read_text("utf-8-sig", errors="replace")
        require(not {"\N{REPLACEMENT CHARACTER}", "\0"} & set(text), "it is not in UTF-8; save it as that")
        return clean_caption(text)


def read_picture(path: Path) -> Image.Image:
    """Upright, on white, and padded to a square, since an encoder would crop it."""
    path = path.expanduser()
    with reading(path):
        image = on_white(as_rgb(ImageOps.exif_transpose(open_image(path))))
    return ImageOps.pad(image, (min(max(image.size), 1024),) * 2, color="white")


def _is_texture(picture: Path, source: Path) -> bool:
    """model.png beside model.obj is often its skin, and no picture of it."""
    if source.suffix.lower() not in (".obj", ".gltf", ".glb", ".ply"):
        return False
    assets = meshes.Assets(source)
    try:
        with reading(source):
            meshes.read_mesh(source, assets)
    except UserError:  # a PLY of points
        return False
    return picture.resolve() in {path.resolve() for path in assets.tried}


def _beside(shape: Shape, *suffixes: str) -> list[Path]:
    """The files with a shape's name and one of these suffixes, as in a.jpg, a.JPG or a.Jpg."""
    spellings = [case(suffix) for suffix in suffixes for case in (str.lower, str.upper, str.title)]
    return list(filter(Path.is_file, map(shape.source.with_suffix, spellings))) if shape.source else []


def caption_from_name(name: str) -> str:
    """The words of a file's name and its folders': Kitchen/train/Chair_Wood_02.glb is "kitchen chair wood"."""
    parts = [part for part in Path(name).parent.parts if not split_named(part)] + [Path(name).stem]
    categories = {synset: category for category, synset in SYNSETS.items()}
    text = " ".join(categories.get(part, part) for part in parts)
    text = re.sub(r"(?i)(?<![a-z])(?=[a-f-]*\d)[\da-f-]{8,}(?![a-z])", " ", text)  # hashes
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    words = re.findall(r"[^\W\d_]{2,}", unicodedata.normalize("NFC", text).lower())
    return " ".join(word for word in dict.fromkeys(words) if not EMPTY_WORD.fullmatch(word))


def captions_of(shape: Shape) -> list[str]:
    if not shape.source:
        return demo_shapes.captions(shape.name)
    files = _beside(shape, ".txt")
    caption = read_caption(files[0]) if files else caption_from_name(shape.name)
    require(caption, f"{shape.name} has no caption, and no word in its name; write {shape.source.with_suffix('.txt')}")
    return [caption]


def check_prompts(shapes: Iterable[Shape], kind: str) -> None:
    """Name at once all the shapes that lack a prompt of this kind, text or image, and all prompts that are faulty."""
    problems = []
    lacking = []
    for shape in (shape for shape in shapes if shape.source):
        files = _beside(shape, ".txt") if kind == "text" else _beside(shape, *capture.SUFFIXES)
        if not files:
            lacking.append(shape.name)
        try:
            if kind == "text":
                captions_of(shape)
            elif files:
                with reading(files[0]):
                    open_image(files[0])
        except UserError as error:
            problems.append(str(error))
    require(not problems, some_of(problems, 50, "; "))
    if lacking and kind == "text":
        named = some_of([f'"{caption_from_name(name)}" for {name}' for name in lacking], 3)
        ranks.say(f"{len(lacking):,} shapes have no NAME.txt, so their names are their captions: {named}")
    elif lacking:
        ranks.say(f"{len(lacking):,} shapes have no picture beside them, so they are rendered: {some_of(lacking)}")


def pictures_of(shape: Shape, renders: Renders) -> list[Image.Image]:
    for file in _beside(shape, *capture.SUFFIXES):
        if shape.source and not _is_texture(file, shape.source):
            return [read_picture(file)]
    return [renders.draw(shape, view) for view in range(renders.views)]


def _given(shape: Shape, kind: str) -> list[bytes]:
    """A shape's captions, or the bytes of the pictures beside it."""
    if kind == "text":
        return [caption.encode() for caption in captions_of(shape)]
    return [file.read_bytes() for file in _beside(shape, *capture.SUFFIXES)]


def with_embeddings(
    shapes: dict[str, list[Shape]], kind: str, encode: Callable[[Any], np.ndarray], cache: Path, renders: Renders
) -> dict[str, list[Shape]]:
    """The shapes, with the embeddings of their prompts, which are of the `kind` text or image. All ranks call."""
    makers = {}

    def prompts(shape: Shape, renders: Renders) -> Sequence[Prompt]:
        return captions_of(shape) if kind == "text" else pictures_of(shape, renders)

    def described(shape: Shape) -> Shape:
        given = _given(shape, kind)
        drawn = f"{shape.identity} {shape.content} {renders.views} {renders.settings}"
        content = given if kind == "text" else [drawn.encode(), *given]
        file = cache / f"{digest_of(*content)}.npy"
        makers[file] = lambda: encode(prompts(shape, renders))
        if shape.source:  # so that a resume notices an edit
            shape = shape._replace(assets=shape.assets + digest_of(*given))
        return shape._replace(embedding=partial(_choose, file), prompt=lambda: prompts(shape, first_view)[0])

    first_view = renders._replace(views=1)
    shapes = {split: [described(shape) for shape in part] for split, part in shapes.items()}
    fill_cache(makers, "prompts")
    return shapes


def _choose(file: Path, rng: np.random.Generator | None = None) -> np.ndarray:
    embeddings = load_array(file)
    return embeddings[0] if rng is None else rng.choice(embeddings)


def leave_out(shapes: dict[str, list[Shape]], phrases: Iterable[str], must_match: bool) -> dict[str, list[Shape]]:
    """Without the training shapes whose captions hold one of these phrases."""
    left_out: set[str] = set()
    for phrase in phrases:
        words = re.compile(rf"(?<!\w){re.escape(phrase)}(?!\w)", re.IGNORECASE)
        names = {shape.name for shape in shapes["train"] if words.search(captions_of(shape)[0])}
        require(names or not must_match, f"data.leave_out has {phrase}, which is in no training shape's caption")
        ranks.say(f"data.leave_out has {phrase}, which takes {len(names):,} shapes out of training")
        left_out |= names
    return shapes | {"train": [shape for shape in shapes["train"] if shape.name not in left_out]}
