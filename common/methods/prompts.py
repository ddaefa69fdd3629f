"""The sentences or pictures that describe each shape, and their embeddings, which are cached."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from common.core import ranks
from common.core.errors import UserError, reading, require
from common.core.loader import random_for
from common.data import demo_shapes
from common.data.cloud_sets import Cloud, draw_points
from common.data.prepared import digest_of, fill_cache, load_array
from common.evaluation import pictures
from common.evaluation.shape_pictures import draw_cloud, render_colour
from common.formats import capture, meshes
from common.formats.images import as_rgb, on_white, open_image
from common.methods.encoders import Encoder

Prompt = str | Image.Image
MAX_CAPTION = 65_536  # bytes
RENDER_SIDE = 112  # pixels
ELEVATIONS = (0.1, 0.7)  # radians, between which renders look down
TILE_SIDE = 192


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


def render(cloud: Cloud, view: int, up: str) -> Image.Image:
    """From a side that depends on the shape and on `view` alone."""
    rng = random_for("render", cloud.identity, view)
    azimuth = rng.uniform(0, 2 * math.pi)
    elevation = rng.uniform(*ELEVATIONS)
    towards = math.cos(azimuth) * math.cos(elevation), math.sin(elevation), math.sin(azimuth) * math.cos(elevation)
    if cloud.primitives:
        return pictures.to_pillow(render_colour(cloud.primitives(), RENDER_SIDE, towards, up))
    return pictures.to_pillow(draw_cloud(draw_points(cloud, 2048, rng)[0], 2 * RENDER_SIDE, up, towards))


def _is_texture(picture: Path, shape: Path) -> bool:
    """model.png beside model.obj is often its skin, and no picture of it."""
    if shape.suffix.lower() not in (".obj", ".gltf", ".glb", ".ply"):
        return False
    assets = meshes.Assets(shape)
    try:
        with reading(shape):
            meshes.read_mesh(shape, assets)
    except UserError:  # a PLY of points
        return False
    return picture.resolve() in {path.resolve() for path in assets.tried}


def _beside(cloud: Cloud, *suffixes: str) -> list[Path]:
    """The files with a shape's name and one of these suffixes, as in a.jpg, a.JPG or a.Jpg."""
    spellings = [case(suffix) for suffix in suffixes for case in (str.lower, str.upper, str.title)]
    return list(filter(Path.is_file, map(cloud.source.with_suffix, spellings))) if cloud.source else []


def captions_of(cloud: Cloud) -> list[str]:
    if cloud.source:
        files = _beside(cloud, ".txt")
        require(files, f"{cloud.name} has no caption; write it into {cloud.source.with_suffix('.txt')}")
        return [read_caption(files[0])]
    return demo_shapes.captions(cloud.name)


def pictures_of(cloud: Cloud, renders: int, up: str) -> list[Image.Image]:
    for file in _beside(cloud, *capture.SUFFIXES):
        if cloud.source and not _is_texture(file, cloud.source):
            return [read_picture(file)]
    return [render(cloud, view, up) for view in range(renders)]


def _given(cloud: Cloud, kind: str) -> list[bytes]:
    """A shape's captions, or the bytes of the pictures beside it."""
    if kind == "text":
        return [caption.encode() for caption in captions_of(cloud)]
    return [file.read_bytes() for file in _beside(cloud, *capture.SUFFIXES)]


def with_embeddings(shapes: dict[str, list[Cloud]], encoder: Encoder, data: Any) -> dict[str, list[Cloud]]:
    """The shapes, each with the embeddings of its prompts. `data` is a config's section. All ranks call."""
    cache = Path(data.cache_dir).expanduser().resolve() / "prompts" / encoder.digest
    makers = {}

    def prompts(cloud: Cloud, renders: int) -> Any:
        return captions_of(cloud) if encoder.kind == "text" else pictures_of(cloud, renders, data.up)

    def described(cloud: Cloud) -> Cloud:
        given = _given(cloud, encoder.kind)
        drawn = f"{cloud.identity} {cloud.content} {data.renders} {data.up} {RENDER_SIDE} {ELEVATIONS}"
        content = given if encoder.kind == "text" else [drawn.encode(), *given]
        file = cache / f"{digest_of(*content)}.npy"
        makers[file] = lambda: encoder(prompts(cloud, data.renders))
        if cloud.source:  # so that a resume notices an edit
            cloud = cloud._replace(assets=cloud.assets + digest_of(*given))
        return cloud._replace(embedding=partial(_choose, file), prompt=partial(_first, prompts, cloud))

    shapes = {split: [described(cloud) for cloud in clouds] for split, clouds in shapes.items()}
    fill_cache(makers, "prompts")
    return shapes


def _choose(file: Path, rng: np.random.Generator | None = None) -> np.ndarray:
    embeddings = load_array(file)
    return embeddings[0] if rng is None else rng.choice(embeddings)


def _first(prompts: Callable, cloud: Cloud) -> Prompt:
    return prompts(cloud, 1)[0]


def leave_out(shapes: dict[str, list[Cloud]], phrases: Iterable[str]) -> dict[str, list[Cloud]]:
    """Without the training shapes whose captions hold one of these phrases."""
    kept = shapes["train"]
    for phrase in phrases:
        words = re.compile(rf"(?<!\w){re.escape(phrase)}(?!\w)", re.IGNORECASE)
        others = [cloud for cloud in kept if not words.search(captions_of(cloud)[0])]
        if len(others) == len(kept):
            ranks.warn(f"data.leave_out has {phrase}, which is in no training shape's caption")
        else:
            ranks.say(f"data.leave_out has {phrase}, which takes {len(kept) - len(others):,} shapes out of training")
        kept = others
    return shapes | {"train": kept}


def tile(prompt: Prompt) -> Tensor:
    """A picture [H, W, 3] of a prompt, for a sheet."""
    if isinstance(prompt, str):
        from matplotlib import get_data_path

        font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 18)  # Pillow's own has no accents
        text = textwrap.fill(prompt, width=17, max_lines=7, placeholder=" ...")
        prompt = Image.new("RGB", (TILE_SIDE, TILE_SIDE), "white")
        middle = TILE_SIDE / 2, TILE_SIDE / 2
        ImageDraw.Draw(prompt).text(middle, text, "black", font, anchor="mm", align="center")
    return torch.from_numpy(np.array(prompt)) / 255
