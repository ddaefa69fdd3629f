"""Mesh files as triangles that know their colour, roughness and metallic.

glTF's factors and vertex colours are linear. Every other colour is taken for sRGB.
"""

import io
import re
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.core.errors import require
from common.core.files import write_atomically
from common.formats import gltf, obj, ply
from common.formats.assets import MAX_BYTES, Assets
from common.formats.polygons import Polygons
from common.geometry.surfaces import COLOUR, MATERIAL, Mesh, areas, joined, srgb_to_linear

SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl", ".off")
MAX_FACES = 10_000_000
IN_PLACE = np.eye(4)

# ---- Reading ---------------------------------------------------------------------------------------------------------


def declared_faces(content: bytes, suffix: str) -> int:
    """Without parsing, as a mesh past the limit would take minutes to load.

    A polygon counts as one, and an instanced part once, so a complete file has at least this many triangles.
    """
    if suffix == ".obj":
        return content.count(b"\nf ") + content.count(b"\nf\t")
    if suffix == ".ply":
        return ply.counts(content).get(b"face", 0)
    if suffix == ".off":
        counts = re.search(rb"OFF\s*\d+\s+(\d+)", re.sub(rb"#.*", b"", content[: 2**16]))
        return int(counts[1]) if counts else 0
    if suffix == ".stl":
        count = int.from_bytes(content[80:84], "little")
        return count if len(content) == 84 + 50 * count else content.count(b"outer loop")
    tree, _ = gltf.split(content, suffix)
    return sum(gltf.count_faces(tree, mesh) for mesh in tree.get("meshes", ()))


def _check_count(faces: int) -> None:
    require(faces <= MAX_FACES, f"{faces:,} faces are past the limit of {MAX_FACES:,} for a mesh")


def _read_stl(content: bytes, assets: Assets) -> Polygons:
    import trimesh

    triangles = trimesh.load_mesh(io.BytesIO(content), "stl", process=False).triangles
    return Polygons(triangles.reshape(-1, 3), np.full(len(triangles), 3), np.arange(3 * len(triangles)))


READERS = {".obj": obj.read_obj, ".off": obj.read_off, ".ply": ply.read_polygons, ".stl": _read_stl}


def read_mesh(path: Path, assets: Assets | None = None) -> Mesh:
    require(path.stat().st_size <= MAX_BYTES, f"it is past the limit of {MAX_BYTES:,} bytes for a mesh")
    content = path.read_bytes().removeprefix(BOM_UTF8)
    suffix = path.suffix.lower()
    _check_count(declared_faces(content, suffix))
    assets = Assets(path) if assets is None else assets
    if suffix in (".glb", ".gltf"):
        document = gltf.Document(content, suffix, assets)
        _check_count(document.count_faces())
        parts = list(document.parts())
    else:
        polygons = READERS[suffix](content, assets)
        _check_count(int(np.maximum(polygons.sizes - 2, 0).sum()))
        parts = polygons.parts(assets)
    require(parts, "it has no faces")
    mesh = joined(parts)
    require(np.isfinite(mesh.triangles).all(), "some of its vertices are not finite")
    require(areas(mesh.triangles).sum() > 0, "its faces have no area")
    return mesh._replace(factors=np.nan_to_num(mesh.factors).clip(0, 1), uv=np.nan_to_num(mesh.uv, posinf=0, neginf=0))


# ---- Writing ---------------------------------------------------------------------------------------------------------


def _name_colours(tree: dict[str, Any]) -> None:
    """trimesh's own vertex colours have 8 bits, too few for dark linear ones, so ours pass as another attribute."""
    (primitive,) = tree["meshes"][0]["primitives"]
    attributes = primitive["attributes"]
    if "_colours" in attributes:
        attributes["COLOR_0"] = attributes.pop("_colours")
        primitive["material"] = 0
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": 1}}]  # else it is metal


def _write_scene(
    path: Path, vertices: np.ndarray, faces: np.ndarray, normals: np.ndarray | None, node: np.ndarray, **looks: Any
) -> None:
    import trimesh

    centre = (vertices.min(0) + vertices.max(0)) / 2
    shift = centre * (np.abs(centre).max() > 1000 * np.ptp(vertices, axis=0).max())  # too far for single precision
    mesh = trimesh.Trimesh(vertices - shift, faces, vertex_normals=normals, process=False, **looks)
    scene = trimesh.Scene()
    scene.add_geometry(mesh, transform=node @ trimesh.transformations.translation_matrix(shift))
    content = trimesh.exchange.gltf.export_glb(scene, normals is not None, tree_postprocessor=_name_colours)
    write_atomically(path, content)


def write_glb(
    path: Path,
    vertices: np.ndarray,
    faces: np.ndarray,
    colours: np.ndarray,
    normals: np.ndarray | None = None,
    node: np.ndarray = IN_PLACE,
) -> None:
    """sRGB vertex colours [V, 3] in [0, 1], on a matte material. `node` [4, 4] places the mesh in the scene."""
    linear = srgb_to_linear(colours[:, :3]).astype(np.float32).clip(0, 1)
    _write_scene(path, vertices, faces, normals, node, vertex_attributes={"_colours": linear})


def write_textured_glb(
    path: Path,
    vertices: np.ndarray,
    faces: np.ndarray,
    normals: np.ndarray,
    uv: np.ndarray,
    texture: np.ndarray,
    node: np.ndarray = IN_PLACE,
) -> None:
    """`texture` [H, W, 5] holds sRGB colour, roughness and metallic in [0, 1]."""
    from trimesh.visual import TextureVisuals
    from trimesh.visual.material import PBRMaterial

    levels = (texture * 255).round().astype(np.uint8)
    packed = np.pad(levels[..., MATERIAL], ((0, 0), (0, 0), (1, 0)), constant_values=255)  # into green and blue
    material = PBRMaterial(
        baseColorTexture=Image.fromarray(levels[..., COLOUR]), metallicRoughnessTexture=Image.fromarray(packed)
    )
    _write_scene(path, vertices, faces, normals, node, visual=TextureVisuals(uv, material))
