"""Concave polygons of OBJ, OFF and PLY files. trimesh cuts every polygon into a fan, which would cover their bays."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.core.errors import require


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
