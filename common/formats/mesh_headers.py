"""How many faces a mesh file says it has, without parsing it: a mesh past the limit would take minutes to load."""

import json
import re


def ply_counts(content: bytes) -> dict[bytes, int]:
    header = content[: 2**16].partition(b"end_header")[0]
    return {name: int(count) for name, count in re.findall(rb"^element +(\w+) +(\d+)", header, re.MULTILINE)}


def _gltf_faces(text: bytes) -> int:
    tree = json.loads(text)
    parts = [part for mesh in tree.get("meshes", ()) for part in mesh["primitives"] if part.get("mode", 4) == 4]
    return sum(tree["accessors"][part.get("indices", part["attributes"]["POSITION"])]["count"] // 3 for part in parts)


def declared_faces(content: bytes, suffix: str) -> int:
    """A polygon counts as one, and an instanced part once, so a whole file has at least this many triangles."""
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
