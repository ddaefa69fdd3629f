"""Mesh files, by trimesh, as triangles that know their colour, roughness and metallic.

Colours are taken and written as they are stored, with no change of gamma.
"""

import io
import json
import logging
import re
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image, UnidentifiedImageError

from common.core.errors import require
from common.core.files import write_atomically
from common.formats.images import MAX_PIXELS, as_rgb
from common.geometry.surfaces import Mesh, areas
from common.geometry.surfaces import paint as paint  # released under this module's name
from common.geometry.surfaces import sample_surface as sample_surface

# ---- The files that a mesh names: materials, textures and buffers ----------------------------------------------------

MAX_BYTES = 2**31


def _is_broken_image(path: Path) -> bool:
    """Such as the pointer that Git LFS leaves. trimesh would drop it in silence."""
    if path.suffix.lower() not in Image.registered_extensions():
        return False
    with suppress(UnidentifiedImageError, Image.DecompressionBombError), Image.open(path):
        return False
    return True


class Assets(dict[str, bytes]):
    """Finds the files that a mesh names, for trimesh, and notes what it was asked for."""

    def __init__(self, path: Path) -> None:
        self.folders = [path.parent]
        self.tried = [path]
        self.absent: list[str] = []

    def get(self, name: str) -> bytes:  # type: ignore[override]
        written = name.strip().replace("\\", "/")
        names = [written, unquote(written), Path(written).name, *written.split()[-1:]]  # the last: after MTL options
        for path in dict.fromkeys(folder / name for name in names for folder in self.folders):
            self.tried.append(path)
            if path.is_file() and not _is_broken_image(path):
                require(path.stat().st_size <= MAX_BYTES, f"{name} is past the limit of {MAX_BYTES:,} bytes")
                self.folders.append(path.parent)
                return self.setdefault(name, path.read_bytes().removeprefix(BOM_UTF8))
        self.absent.append(name)
        raise FileNotFoundError(None, f"{name} is missing")

    __getitem__ = get


# ---- Counting faces without parsing, as a mesh past the limit would take minutes to load -----------------------------


def ply_counts(content: bytes) -> dict[bytes, int]:
    header = content[: 2**16].partition(b"end_header")[0]
    return {name: int(count) for name, count in re.findall(rb"^element +(\w+) +(\d+)", header, re.MULTILINE)}


def _gltf_faces(text: bytes) -> int:
    tree = json.loads(text)
    parts = [part for mesh in tree.get("meshes", ()) for part in mesh["primitives"] if part.get("mode", 4) == 4]
    return sum(tree["accessors"][part.get("indices", part["attributes"]["POSITION"])]["count"] // 3 for part in parts)


def declared_faces(content: bytes, suffix: str) -> int:
    """A polygon counts as one, and an instanced part once, so a complete file has at least this many triangles."""
    if suffix == ".obj":
        return content.count(b"\nf ")
    if suffix == ".ply":
        return ply_counts(content).get(b"face", 0)
    if suffix == ".off":
        counts = re.search(rb"OFF\s*\d+\s+(\d+)", re.sub(rb"#.*", b"", content[: 2**16]))
        return int(counts[1]) if counts else 0
    if suffix == ".stl":
        count = int.from_bytes(content[80:84], "little")
        return count if len(content) == 84 + 50 * count else content.count(b"outer loop")
    return _gltf_faces(content[20 : 20 + int.from_bytes(content[12:16], "little")] if suffix == ".glb" else content)


# ---- Reading and writing ---------------------------------------------------------------------------------------------

SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl", ".off")
MAX_FACES = 10_000_000
PLAIN = (0.6, 0.6, 0.6, 1.0, 0.0)  # red, green, blue, roughness and metallic where a file gives none


def _unit(colours: Any) -> np.ndarray:
    colours = np.asarray(colours)[..., :3]
    return colours / np.iinfo(colours.dtype).max if colours.dtype.kind in "iu" else colours


def _material(geometry: Any, absent: list[str]) -> tuple[np.ndarray, list[tuple[slice, Any]]]:
    """The factors [F, 3, 5] of one geometry, and its images."""
    visual = geometry.visual
    factors = np.tile(np.array(PLAIN, np.float32), (len(geometry.faces), 3, 1))
    if visual.kind == "vertex":
        factors[..., :3] = _unit(visual.vertex_colors)[geometry.faces]
    elif visual.kind == "face":
        factors[..., :3] = _unit(visual.face_colors)[:, None]
    if visual.kind != "texture":
        return factors, []
    material = visual.material
    has_uv = visual.uv is not None
    if hasattr(material, "baseColorFactor"):  # glTF: factors, vertex colours and textures all multiply
        colour = (1, 1, 1) if material.baseColorFactor is None else _unit(material.baseColorFactor)
        factors[:] = *colour, *(1 if x is None else x for x in (material.roughnessFactor, material.metallicFactor))
        if "color" in visual.vertex_attributes:
            factors[..., :3] *= _unit(visual.vertex_attributes["color"])[geometry.faces]
        images = [(slice(0, 3), material.baseColorTexture), (slice(3, 5), material.metallicRoughnessTexture)]
        return factors, [(channels, image) for channels, image in images if has_uv and image is not None]
    has_image = getattr(material.image, "format", None)  # trimesh's stand-in for a missing image has no format
    if has_image and not has_uv:
        absent.append("a textured material's UVs")
    elif has_image:
        factors[..., :3] = 1  # as in Blender, an MTL's texture replaces its Kd
        return factors, [(slice(0, 3), material.image)]
    if "color" in geometry.vertex_attributes:
        factors[..., :3] = _unit(geometry.vertex_attributes["color"])[geometry.faces]
    elif "kd" in material.kwargs:
        factors[..., :3] = material.kwargs["kd"]
    return factors, []


def _check_count(faces: int) -> None:
    require(faces <= MAX_FACES, f"{faces:,} faces are past the limit of {MAX_FACES:,} for a mesh")


def read_mesh(path: Path, assets: Assets | None = None) -> Mesh:
    import trimesh

    logging.getLogger("trimesh").setLevel(logging.ERROR)  # it prints a traceback for a missing texture
    require(path.stat().st_size <= MAX_BYTES, f"it is past the limit of {MAX_BYTES:,} bytes for a mesh")
    content = path.read_bytes().removeprefix(BOM_UTF8)
    suffix = path.suffix.lower()
    declared = declared_faces(content, suffix)
    _check_count(declared)
    assets = Assets(path) if assets is None else assets
    scene: Any = trimesh.load_scene(io.BytesIO(content), suffix[1:], resolver=assets, process=False)
    placed = [(scene.graph[node][0], scene.geometry[scene.graph[node][1]]) for node in scene.graph.nodes_geometry]
    placed = [(transform, geometry) for transform, geometry in placed if len(getattr(geometry, "faces", ()))]
    count = sum(len(geometry.faces) for _, geometry in placed)
    require(count, "it has no faces")
    require(count >= declared or suffix not in (".ply", ".off"), f"it is cut short: {count:,} of {declared:,} faces")
    _check_count(count)
    mesh = Mesh(np.empty((count, 3, 3)), np.empty((count, 3, 5), np.float32), np.zeros((count, 3, 2), np.float32), [])
    faces = range(0)
    decoded = {}
    for transform, geometry in placed:
        faces = range(faces.stop, faces.stop + len(geometry.faces))
        order = slice(None, None, -1 if np.linalg.det(transform) < 0 else 1)  # a mirror turns faces inside out
        factors, images = _material(geometry, assets.absent)
        mesh.triangles[faces] = trimesh.transform_points(geometry.vertices, transform)[geometry.faces[:, order]]
        mesh.factors[faces] = factors[:, order]
        for channels, image in images:
            if id(image) not in decoded:
                pixels = image.width * image.height
                require(pixels <= MAX_PIXELS, f"a texture is past the limit of {MAX_PIXELS:,} pixels")
                decoded[id(image)] = np.asarray(as_rgb(image))[..., :3]
            mesh.uv[faces] = geometry.visual.uv[geometry.faces[:, order]]
            mesh.textures.append((faces, channels, decoded[id(image)][..., channels.start - channels.stop :]))
    require(np.isfinite(mesh.triangles).all(), "some of its vertices are not finite")
    require(areas(mesh.triangles).sum() > 0, "its faces have no area, or are compressed with Draco")
    return mesh._replace(factors=np.nan_to_num(mesh.factors).clip(0, 1), uv=np.nan_to_num(mesh.uv, posinf=0, neginf=0))


def write_glb(path: Path, vertices: np.ndarray, faces: np.ndarray, colours: np.ndarray) -> None:
    """Vertex colours [V, 3] in [0, 1], and no material, which would make many readers ignore them."""
    import trimesh

    centre = (vertices.min(0) + vertices.max(0)) / 2
    shift = centre * (np.abs(centre).max() > 1000 * np.ptp(vertices, axis=0).max())  # too far for single precision
    colours = (colours * 255).round().astype(np.uint8)
    mesh = trimesh.Trimesh(vertices - shift, faces, vertex_colors=colours, process=False)
    scene = trimesh.Scene()
    scene.add_geometry(mesh, transform=trimesh.transformations.translation_matrix(shift))
    write_atomically(path, trimesh.exchange.gltf.export_glb(scene))
