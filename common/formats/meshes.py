"""Mesh files as triangles that know their colour, roughness and metallic. trimesh reads all but glTF.

glTF's factors and vertex colours are linear. Every other colour is taken for sRGB.
"""

import io
import logging
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.core.errors import require
from common.core.files import write_atomically
from common.formats import gltf
from common.formats.assets import ALL_MATERIALS, MAX_BYTES, Assets
from common.formats.images import open_image
from common.geometry.surfaces import COLOUR, MATERIAL, PLAIN, Mesh, areas, joined, srgb_to_linear

SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl", ".off")
MAX_FACES = 10_000_000

# ---- Concave polygons. trimesh cuts every polygon into a fan, which would cover their bays ---------------------------


def concave_triangles(vertices: np.ndarray, polygons: Sequence[Any]) -> dict[int, np.ndarray]:
    """For each concave polygon's number, which of its corners [n - 2, 3] make its triangles, facing as it does."""
    from mapbox_earcut import triangulate_float64

    found = {}
    sizes = np.array([len(polygon) for polygon in polygons])
    for size in np.unique(sizes[sizes > 3]):
        numbers = np.flatnonzero(sizes == size)
        points = vertices[np.array([polygons[number] for number in numbers.tolist()], int)]  # [polygons, size, 3]
        points = points - points[:, :1]
        normals = np.cross(points, np.roll(points, -1, 1)).sum(1)  # Newell's
        edges = np.roll(points, -1, 1) - points
        turns = (np.cross(edges, np.roll(edges, -1, 1)) * normals[:, None]).sum(2)
        for i in np.flatnonzero((turns < 0).any(1)):
            outline = np.delete(points[i], np.abs(normals[i]).argmax(), 1)
            corners = triangulate_float64(outline, np.array([size], np.uint32)).reshape(-1, 3).astype(int)
            first, second, third = points[i][corners.T]
            if np.cross(second - first, third - first).sum(0) @ normals[i] < 0:
                corners = corners[:, ::-1]
            missing = size - 2 - len(corners)  # corners on a straight line give none, so add some without area
            found[int(numbers[i])] = np.pad(corners, ((0, missing), (0, 0)))
    return found


def obj_without_concave_faces(obj: bytes) -> bytes:
    """Its indices must be absolute."""
    obj = re.sub(rb"\\\r?\n", b" ", obj)
    if not re.search(rb"(?m)^[ \t]*f([ \t]+[^\s#]+){4}", obj):
        return obj
    lines = obj.splitlines()
    vertices = []
    faces = {}  # each line's corners
    for number, line in enumerate(lines):
        kind, *words = line.partition(b"#")[0].split() or [b""]
        if kind == b"v":
            vertices.append(words[:3])
        elif kind == b"f" and len(words) > 3:
            faces[number] = words
    numbers = list(faces)
    polygons = [[int(corner.partition(b"/")[0]) - 1 for corner in corners] for corners in faces.values()]
    for i, triangles in concave_triangles(np.array(vertices, float), polygons).items():
        corners = np.array(faces[numbers[i]])[triangles]
        lines[numbers[i]] = b"\n".join(b"f " + b" ".join(triangle) for triangle in corners)
    return b"\n".join([*lines, b""])


def off_has_polygons(off: bytes) -> bool:
    return bool(re.search(rb"(?m)^[ \t]*([4-9]|\d\d+)([ \t]+\d+){4}", off))


def off_as_obj(off: bytes) -> bytes:
    """trimesh fails on an OFF file whose polygons have mixed sizes."""
    lines = re.sub(rb"#.*", b"", off).partition(b"OFF")[2].splitlines()
    counts, *rows = filter(None, map(bytes.split, lines))
    vertex_count, face_count = map(int, counts[:2])
    vertices = [b" ".join([b"v", *row[:3]]) for row in rows[:vertex_count]]
    faces = [row[1 : 1 + int(row[0])] for row in rows[vertex_count:][:face_count]]
    require(len(faces) == face_count, f"it is cut short: {len(faces):,} of {face_count:,} faces")
    return b"\n".join([*vertices, *(b"f" + b"".join(b" %d" % (int(i) + 1) for i in face) for face in faces), b""])


def _ply_polygons(geometry: Any) -> Sequence[Any]:
    data = geometry.metadata["_ply_raw"]["face"]["data"]
    is_binary = isinstance(data, np.ndarray)
    names = data.dtype.names if is_binary else data
    polygons = data[next(name for name in names if name.startswith("vertex_ind"))]
    return polygons["f1"] if is_binary else polygons


def recut_ply(geometry: Any) -> None:
    """Mend what trimesh has made of a PLY. Each polygon keeps its places among the faces."""
    from trimesh.geometry import triangulate_quads

    polygons = _ply_polygons(geometry)
    starts = np.cumsum([0, *map(len, polygons)])
    fans = triangulate_quads(np.split(np.arange(starts[-1]), starts[1:-1]))  # [F, 3]: corners, numbered through all
    if len(fans) != len(geometry.faces):
        return
    vertex_of_corner = np.zeros(starts[-1], int)  # not the file's own, where trimesh has split vertices by their UVs
    vertex_of_corner[fans] = geometry.faces
    owners = np.searchsorted(starts, fans[:, 0], side="right") - 1
    by_owner = np.argsort(owners, kind="stable")
    firsts = np.searchsorted(owners[by_owner], np.arange(len(polygons)))
    for number, corners in concave_triangles(geometry.vertices, np.split(vertex_of_corner, starts[1:-1])).items():
        fans[by_owner[firsts[number] :][: len(corners)]] = starts[number] + corners
    geometry.faces = vertex_of_corner[fans]


# ---- Reading ---------------------------------------------------------------------------------------------------------


def _ply_header(content: bytes) -> bytes:
    return content[: 2**16].partition(b"end_header")[0]


def ply_counts(content: bytes) -> dict[bytes, int]:
    return {name: int(count) for name, count in re.findall(rb"(?m)^element +(\w+) +(\d+)", _ply_header(content))}


def declared_faces(content: bytes, suffix: str) -> int:
    """Without parsing, as a mesh past the limit would take minutes to load.

    A polygon counts as one, and an instanced part once, so a complete file has at least this many triangles.
    """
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
    tree, _ = gltf.split(content, suffix)
    return sum(gltf.count_faces(tree, mesh) for mesh in tree.get("meshes", ()))


def _check_count(faces: int) -> None:
    require(faces <= MAX_FACES, f"{faces:,} faces are past the limit of {MAX_FACES:,} for a mesh")


def _with_absolute_indices(obj: bytes) -> bytes:
    """A negative index counts back from its own line, and trimesh would count from the file's end."""
    counts = {b"v": 0, b"vt": 0, b"vn": 0}  # so far, in the order of a corner's indices

    def absolute(index: bytes, count: int) -> bytes:
        if not index.startswith(b"-"):
            return index
        require(-int(index) <= count, f"a face's index {int(index)} points before the file's start")
        return b"%d" % (count + 1 + int(index))

    lines = re.sub(rb"\\\r?\n", b" ", obj).splitlines()
    for number, line in enumerate(lines):
        kind, *words = line.partition(b"#")[0].split() or [b""]
        if kind == b"f":
            words = [b"/".join(map(absolute, corner.split(b"/"), counts.values())) for corner in words]
        elif kind in counts:
            counts[kind] += 1
        else:
            continue
        lines[number] = b" ".join([kind, *words])
    return b"\n".join([*lines, b""])


def _with_one_library(obj: bytes, assets: Assets) -> bytes:
    """trimesh reads only the first file of materials that an OBJ names."""
    from trimesh.util import decode_text

    lines = re.findall(rb"(?m)^[ \t]*mtllib[ \t]+([^#\n]*[^#\s])", obj)
    names = [name for line in lines for name in re.split(rb"(?i)(?<=\.mtl)[ \t]+", line)]
    if len(names) < 2:
        return obj
    libraries = []
    for name in dict.fromkeys(names):
        with suppress(FileNotFoundError):  # which `assets` notes
            library = assets.get(decode_text(name))
            folder = name.replace(b"\\", b"/").rpartition(b"/")[0] or b"."  # from which it names its textures
            libraries.append(re.sub(rb"(?im)^[ \t]*map_Kd[ \t]+", b"map_Kd " + folder + b"/", library))
    assets[ALL_MATERIALS] = b"\n".join(libraries)
    return f"mtllib {ALL_MATERIALS}\n".encode() + obj


def _unit(colours: Any) -> np.ndarray:
    colours = np.asarray(colours)[..., :3]
    return colours / np.iinfo(colours.dtype).max if colours.dtype.kind in "iu" else colours


def _own_colours(geometry: Any) -> Any:
    """Of the corners [F, 3, 3], or something that broadcasts to that, where no texture replaces them."""
    visual = geometry.visual
    if visual.kind == "vertex":
        return _unit(visual.vertex_colors)[geometry.faces]
    if visual.kind == "face":
        return _unit(visual.face_colors)[:, None]
    if "color" in geometry.vertex_attributes:
        return _unit(geometry.vertex_attributes["color"])[geometry.faces]
    return visual.material.kwargs.get("kd", PLAIN[COLOUR]) if visual.kind == "texture" else PLAIN[COLOUR]


def _part(geometry: Any, image: Any, assets: Assets, chosen: Any = slice(None)) -> Mesh:
    """The `chosen` faces of one of trimesh's geometries."""
    faces = geometry.faces[chosen]
    factors = np.tile(np.array(PLAIN, np.float32), (len(faces), 3, 1))
    uv = getattr(geometry.visual, "uv", None)
    if image is not None and uv is not None:
        factors[..., COLOUR] = 1  # as in Blender, a texture replaces an MTL's Kd
        return Mesh(geometry.vertices[faces], factors, uv[faces], [(range(len(faces)), COLOUR, assets.pixels(image))])
    if image is not None:
        assets.absent.append("a textured material's UVs")
    factors[..., COLOUR] = np.broadcast_to(_own_colours(geometry), (len(geometry.faces), 3, 3))[chosen]
    return Mesh(geometry.vertices[faces], factors, np.zeros((len(faces), 3, 2)), [])


def _parts_by_texture(geometry: Any, names: list[bytes], assets: Assets) -> Iterator[Mesh]:
    """Of a PLY with several textures, which each face chooses among by its `texnumber`, as in MeshLab."""
    from trimesh.geometry import triangulate_quads

    element = geometry.metadata["_ply_raw"]["face"]
    numbers = np.zeros(len(geometry.faces))
    if "texnumber" in element["properties"]:
        numbers = np.ravel(element["data"]["texnumber"])
        corners = len(geometry.faces) // len(numbers) + 2
        require(len(geometry.faces) % len(numbers) == 0, "it has several textures on mixed polygons; triangulate it")
        numbers = triangulate_quads(numbers[:, None].repeat(corners, 1))[:, 0]
    for number in np.unique(numbers).astype(int):
        require(number < len(names), f"a face has texnumber {number}, but there are {len(names)} TextureFile comments")
        image = None
        with suppress(FileNotFoundError):  # which `assets` notes
            image = open_image(assets.get(names[number].decode())) if number >= 0 else None
        yield _part(geometry, image, assets, numbers == number)


def _read_with_trimesh(content: bytes, suffix: str, assets: Assets) -> list[Mesh]:
    import trimesh

    logging.getLogger("trimesh").setLevel(logging.ERROR)  # it prints a traceback for a missing texture
    if suffix == ".off" and off_has_polygons(content):
        content = off_as_obj(content)
        suffix = ".obj"
    if suffix == ".obj" and re.search(rb"(?m)^[ \t]*f[ \t][^#\n]*-", content):
        content = _with_absolute_indices(content)
    if suffix == ".obj":
        content = _with_one_library(obj_without_concave_faces(content), assets)
    try:
        scene: Any = trimesh.load_scene(io.BytesIO(content), suffix[1:], resolver=assets, process=False)
    except ValueError as error:
        problem = "it is cut short, or it is binary and has polygons of mixed sizes; then save it as text or triangles"
        require("unexpected length" not in str(error), problem)
        raise
    geometries = [scene.geometry[scene.graph[node][1]] for node in scene.graph.nodes_geometry]
    geometries = [geometry for geometry in geometries if len(getattr(geometry, "faces", ()))]
    _check_count(sum(len(geometry.faces) for geometry in geometries))
    if suffix == ".ply" and geometries and len(geometries[0].faces) > declared_faces(content, suffix):
        recut_ply(geometries[0])
    names = re.findall(rb"(?im)^comment +TextureFile +(.*\S)", _ply_header(content)) if suffix == ".ply" else []
    if len(names) > 1 and geometries:
        return list(_parts_by_texture(geometries[0], names, assets))
    parts = []
    for geometry in geometries:
        image = geometry.visual.material.image if geometry.visual.kind == "texture" else None
        is_from_file = getattr(image, "format", None)  # trimesh's stand-in for a missing image has no format
        parts.append(_part(geometry, image if is_from_file else None, assets))
    return parts


def read_mesh(path: Path, assets: Assets | None = None) -> Mesh:
    require(path.stat().st_size <= MAX_BYTES, f"it is past the limit of {MAX_BYTES:,} bytes for a mesh")
    content = path.read_bytes().removeprefix(BOM_UTF8)
    suffix = path.suffix.lower()
    declared = declared_faces(content, suffix)
    _check_count(declared)
    assets = Assets(path) if assets is None else assets
    if suffix in (".glb", ".gltf"):
        document = gltf.Document(content, suffix, assets)
        _check_count(document.count_faces())
        parts = list(document.parts())
    else:
        parts = _read_with_trimesh(content, suffix, assets)
    require(parts, "it has no faces")
    mesh = joined(parts)
    count = len(mesh.triangles)
    require(count >= declared or suffix not in (".ply", ".off"), f"it is cut short: {count:,} of {declared:,} faces")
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


def _write_scene(path: Path, vertices: np.ndarray, faces: np.ndarray, normals: np.ndarray | None, **looks: Any) -> None:
    import trimesh

    centre = (vertices.min(0) + vertices.max(0)) / 2
    shift = centre * (np.abs(centre).max() > 1000 * np.ptp(vertices, axis=0).max())  # too far for single precision
    mesh = trimesh.Trimesh(vertices - shift, faces, vertex_normals=normals, process=False, **looks)
    scene = trimesh.Scene()
    scene.add_geometry(mesh, transform=trimesh.transformations.translation_matrix(shift))
    content = trimesh.exchange.gltf.export_glb(scene, normals is not None, tree_postprocessor=_name_colours)
    write_atomically(path, content)


def write_glb(
    path: Path, vertices: np.ndarray, faces: np.ndarray, colours: np.ndarray, normals: np.ndarray | None = None
) -> None:
    """sRGB vertex colours [V, 3] in [0, 1], on a matte material."""
    linear = srgb_to_linear(colours[:, :3]).astype(np.float32).clip(0, 1)
    _write_scene(path, vertices, faces, normals, vertex_attributes={"_colours": linear})


def write_textured_glb(
    path: Path, vertices: np.ndarray, faces: np.ndarray, normals: np.ndarray, uv: np.ndarray, texture: np.ndarray
) -> None:
    """`texture` [H, W, 5] holds sRGB colour, roughness and metallic in [0, 1]."""
    from trimesh.visual import TextureVisuals
    from trimesh.visual.material import PBRMaterial

    levels = (texture * 255).round().astype(np.uint8)
    packed = np.pad(levels[..., MATERIAL], ((0, 0), (0, 0), (1, 0)), constant_values=255)  # into green and blue
    material = PBRMaterial(
        baseColorTexture=Image.fromarray(levels[..., COLOUR]), metallicRoughnessTexture=Image.fromarray(packed)
    )
    _write_scene(path, vertices, faces, normals, visual=TextureVisuals(uv, material))
