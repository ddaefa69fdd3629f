import numpy as np
import pytest
import trimesh
from PIL import Image

from common.core.errors import UserError
from common.formats import meshes
from common.formats.assets import Assets
from common.formats.meshes import read_mesh
from common.geometry.surfaces import PLAIN, MeshDistance, sample_surface
from tests.mesh_files import BLUE, GREEN, RED, WHITE, quadrants, square, write_obj

QUADRANTS = np.array([[0.25, 0.75, 0], [0.75, 0.75, 0], [0.25, 0.25, 0], [0.75, 0.25, 0]])
COLOURS = np.array([RED, GREEN, BLUE, WHITE]) / 255


def values_at(path, points, thickness=0.0):
    distance = MeshDistance(read_mesh(path))
    distance.thicken(thickness)
    return distance(np.array(points, float))


def saved(mesh, path):
    mesh.export(path)
    return path


@pytest.mark.parametrize("suffix", [".glb", ".gltf", ".obj", ".ply", ".stl", ".off", ".STL"])
def test_every_format_gives_the_same_box(tmp_path, suffix):
    path = saved(trimesh.creation.box([2, 4, 6]), tmp_path / f"model{suffix}")
    values = values_at(path, [[0.5, 0, 0], [0, 2.5, 0], [4, 6, 0]])
    np.testing.assert_allclose(values[:, 0], [0.5, -0.5, -5], atol=1e-6)
    np.testing.assert_allclose(values[:, 1:], [PLAIN] * 3, atol=1e-6)


@pytest.mark.parametrize(
    "texture, named",
    [
        ("skin.png", None),
        ("my skin.png", None),
        ("maps/skin.png", "maps\\skin.png"),
        ("../maps/skin.png", None),
        ("skin.png", "C:\\Users\\me\\skin.png"),
        ("skin.png", "-bm 1.0 skin.png"),
    ],
)
def test_an_obj_finds_its_texture_and_shows_it_upright(tmp_path, texture, named):
    (tmp_path / "mesh").mkdir()
    path = write_obj(tmp_path / "mesh", texture, named)
    np.testing.assert_allclose(values_at(path, QUADRANTS)[:, 1:4], COLOURS, atol=1e-6)


def test_a_bom_and_crlf_change_nothing(tmp_path):
    path = write_obj(tmp_path)
    for file in (path, path.with_suffix(".mtl")):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_allclose(values_at(path, QUADRANTS)[:, 1:4], COLOURS, atol=1e-6)
    path.write_bytes(b"\xef\xbb\xbfv 0 0 0\r\nv 1 0 0\r\nv 0 1 0\r\nv 5 5 5\r\nf 1 2 3\r\n")
    assert read_mesh(path).triangles.tolist() == [[[0, 0, 0], [1, 0, 0], [0, 1, 0]]]


@pytest.mark.parametrize("lost, colour", [("skin.png", (0.2, 0.4, 0.9)), ("model.mtl", PLAIN[:3])])
def test_a_missing_file_is_noted_and_a_plain_colour_stands_in(tmp_path, lost, colour):
    path = write_obj(tmp_path, material="Kd 0.2 0.4 0.9")
    (tmp_path / lost).unlink()
    read_mesh(path, assets := Assets(path))
    assert assets.absent == [lost]
    np.testing.assert_allclose(values_at(path, QUADRANTS)[:, 1:4], [colour] * 4, atol=1e-6)


def test_gltf_factors_multiply_tiled_textures(tmp_path):
    packed = Image.new("RGB", (2, 2), (255, 102, 204))  # roughness in green, metallic in blue
    material = {"baseColorFactor": [102, 255, 255, 255], "roughnessFactor": 0.5, "metallicFactor": 0.25}
    mesh = square(tiles=2, baseColorTexture=quadrants(), metallicRoughnessTexture=packed, **material)
    values = values_at(saved(mesh, tmp_path / "a.glb"), np.concatenate([QUADRANTS / 2, QUADRANTS / 2 + [0.5, 0.5, 0]]))
    np.testing.assert_allclose(values[:, 1:4], np.tile(COLOURS * [0.6652, 1, 1], (2, 1)), atol=1e-4)
    np.testing.assert_allclose(values[:, 4:], 0.2, atol=1e-6)


@pytest.mark.parametrize("suffix", [".glb", ".ply", ".obj"])
def test_vertex_colours_are_interpolated(tmp_path, suffix):
    mesh = trimesh.Trimesh(np.eye(3), [[0, 1, 2]], vertex_colors=[RED, GREEN, BLUE])
    values = values_at(saved(mesh, tmp_path / f"a{suffix}"), [[0.2, 0.3, 0.5]])
    expected = [0.4845, 0.5838, 0.7354] if suffix == ".glb" else [0.2, 0.3, 0.5]  # glTF's are linear
    np.testing.assert_allclose(values[0, 1:4], expected, atol=1e-4)


def test_face_colours_and_vertex_colours_beside_a_material_are_kept(tmp_path):
    mesh = trimesh.Trimesh(square().vertices, square().faces, face_colors=[RED, BLUE])
    assert values_at(saved(mesh, tmp_path / "a.ply"), QUADRANTS[[3, 0]])[:, 1:4].round(5).tolist() == [
        [1, 0, 0],
        [0, 0, 1],
    ]
    mesh = square(baseColorFactor=[255, 51, 255, 255])
    mesh.visual.vertex_attributes["color"] = np.array([[*GREEN, 255]] * 4, np.uint8)
    np.testing.assert_allclose(
        values_at(saved(mesh, tmp_path / "a.glb"), QUADRANTS)[:, 1:4], [[0, 0.4845, 0]] * 4, atol=1e-4
    )


def test_a_grey_is_the_same_however_gltf_stores_it(tmp_path):
    linear = [55, 55, 55, 255]  # 128 in sRGB
    by_vertex = trimesh.Trimesh(square().vertices, square().faces, vertex_colors=[linear] * 4)
    by_texel = square(baseColorTexture=Image.new("RGB", (2, 2), (128,) * 3))
    paths = [
        saved(x, tmp_path / f"{i}.glb") for i, x in enumerate([by_vertex, by_texel, square(baseColorFactor=linear)])
    ]
    meshes.write_glb(tmp_path / "ours.glb", square().vertices, square().faces, np.full((4, 3), 128 / 255))
    for path in (*paths, tmp_path / "ours.glb"):
        np.testing.assert_allclose(values_at(path, QUADRANTS)[:, 1:4], 128 / 255, atol=1e-3)


@pytest.mark.parametrize("header", ["mtllib a.mtl\nmtllib b c.mtl", "mtllib a.mtl b c.mtl\r"])
def test_an_obj_may_name_several_files_of_materials(tmp_path, header):
    (tmp_path / "a.mtl").write_text("newmtl red\nKd 1 0 0")
    (tmp_path / "b c.mtl").write_text("newmtl blue\nKd 0 0 1")
    faces = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nusemtl red\nf 1 2 3\nusemtl blue\nf 1 3 4\n"
    (tmp_path / "a.obj").write_text(f"{header}\n{faces}")
    assert values_at(tmp_path / "a.obj", QUADRANTS[[3, 0]])[:, 1:4].round(5).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_each_file_of_materials_finds_the_texture_beside_it(tmp_path):
    for name, colour in (("p", RED), ("q", BLUE)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "m.mtl").write_text(f"newmtl {name}\nmap_Kd t.png")
        Image.new("RGB", (2, 2), colour).save(tmp_path / name / "t.png")
    faces = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nusemtl p\nf 1/1 2/1 3/1\nusemtl q\nf 1/1 3/1 4/1\n"
    (tmp_path / "a.obj").write_text(f"mtllib p/m.mtl\nmtllib q\\m.mtl\n{faces}")
    assert values_at(tmp_path / "a.obj", QUADRANTS[[3, 0]])[:, 1:4].round(5).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_dark_vertex_colours_keep_their_levels(tmp_path):
    levels = np.arange(12).reshape(4, 3) / 255
    meshes.write_glb(tmp_path / "a.glb", square().vertices, square().faces, levels)
    np.testing.assert_allclose(values_at(tmp_path / "a.glb", square().vertices)[:, 1:4], levels, atol=1e-5)


ELL = [(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2), (0, 1)]  # its last corner is on a straight line
DART = [(0, 0), (2, 0), (0.5, 0.5), (0, 2)]


def polygon_file(kind, points, polygons):
    vertices = "".join(f"{x} {y} {z}\n" for x, y, z in points)
    faces = "".join(f"{len(each)} {' '.join(map(str, each))}\n" for each in polygons)
    if kind == "obj":
        lines = [f"v {line}" for line in vertices.splitlines()]
        return "\n".join(lines + [f"f {' '.join(str(i + 1) for i in each)}" for each in polygons]).encode()
    if kind == "off":
        return f"OFF\n{len(points)} {len(polygons)} 0\n{vertices}{faces}".encode()
    header = f"element vertex {len(points)}\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    header += f"element face {len(polygons)}\nproperty list int int vertex_indices\nend_header\n"
    if kind == "ply":
        return f"ply\nformat ascii 1.0\n{header}{vertices}{faces}".encode()
    body = np.array(points, "<f4").tobytes() + np.array(faces.split(), "<i4").tobytes()
    return f"ply\nformat binary_little_endian 1.0\n{header}".encode() + body


@pytest.mark.parametrize("outline, area", [(ELL, 3), (DART, 1)])
@pytest.mark.parametrize("kind", ["obj", "off", "ply", "binary.ply"])
def test_a_concave_polygon_keeps_its_area_and_its_side_from_any_first_corner(tmp_path, kind, outline, area):
    corners = np.arange(len(outline))
    polygons = [np.roll(corners[::way], first) for way in (1, -1) for first in corners]
    (tmp_path / f"a.{kind}").write_bytes(polygon_file(kind, [(x, y, 0) for x, y in outline], polygons))
    first, second, third = read_mesh(tmp_path / f"a.{kind}").triangles.swapaxes(0, 1)
    signed = np.cross(second - first, third - first)[:, 2] / 2
    assert [signed.clip(0).sum(), (-signed).clip(0).sum()] == pytest.approx([area * len(outline)] * 2)


@pytest.mark.parametrize("kind", ["obj", "off", "ply", "binary.ply"])
def test_polygons_may_have_mixed_sizes(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    path.write_bytes(polygon_file(kind, [(x, y, 0) for x, y in DART + ELL], [range(4), range(3), range(4, 11)]))
    assert meshes.areas(read_mesh(path).triangles).sum() == pytest.approx(1 + 0.5 + 3)


RED_OBJ = "v 0 0 0 1 0 0\nv 1 0 0 1 0 0\nv 0 1 0 1 0 0\nvt 0 0\nf 1/1 2/1 3/1\n"
RED_PLY = "\n".join(
    ["ply\nformat ascii 1.0\nelement vertex 3", *(f"property float {name}" for name in "xyzst")]
    + [f"property uchar {name}" for name in ("red", "green", "blue")]
    + ["element face 1\nproperty list uchar int vertex_indices\nend_header"]
    + [f"{place} 0 0 0 255 0 0" for place in ("0 0", "1 0", "0 1")]
    + ["3 0 1 2\n"]
)


@pytest.mark.parametrize(
    "name, text", [("a.ply", RED_PLY), ("a.obj", RED_OBJ), ("a.obj", "mtllib a.mtl\nusemtl m\n" + RED_OBJ)]
)
def test_vertex_colours_beside_uvs_are_kept(tmp_path, name, text):
    (tmp_path / "a.mtl").write_text("newmtl m\nKd 0.8 0.8 0.8\n")
    (tmp_path / name).write_text(text)
    assert read_mesh(tmp_path / name).factors[0, :, :3].tolist() == [[1, 0, 0]] * 3


@pytest.mark.parametrize("readable, noted", [(False, "a.png"), (True, "a textured material's UVs")])
def test_a_texture_that_cannot_be_used_is_noted(tmp_path, readable, noted):
    (tmp_path / "a.obj").write_text("mtllib a.mtl\nusemtl m\nv 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    (tmp_path / "a.mtl").write_text("newmtl m\nKd 0 0 1\nmap_Kd a.png\n")
    (tmp_path / "a.png").write_text("version 1\noid sha256:0\n")
    if readable:
        Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    mesh = read_mesh(tmp_path / "a.obj", assets := Assets(tmp_path / "a.obj"))
    assert assets.absent == [noted] and mesh.factors[0, 0, :3].tolist() == [0, 0, 1]


def test_an_export_far_from_the_origin_keeps_its_detail(tmp_path):
    sphere = trimesh.creation.icosphere(1).apply_translation([0, 4e6, 0])
    meshes.write_glb(tmp_path / "a.glb", sphere.vertices, sphere.faces, np.ones((42, 3)))
    np.testing.assert_allclose(read_mesh(tmp_path / "a.glb").triangles, sphere.triangles, rtol=0, atol=1e-6)


def test_instances_keep_their_transforms_and_materials(tmp_path):
    scene, move = trimesh.Scene(), trimesh.transformations.translation_matrix
    for name, colour in (("red", RED), ("blue", BLUE)):
        box = trimesh.creation.box()
        box.visual = trimesh.visual.TextureVisuals(material=square(baseColorFactor=[*colour, 255]).visual.material)
        scene.add_geometry(box, geom_name=name, transform=move([0, 0, 3 * (name == "blue")]))
    scene.graph.update("mirrored", matrix=move([0.5, 0, 0]) @ np.diag([-1, 0.5, 0.5, 1]), geometry="red")
    values = values_at(saved(scene, tmp_path / "a.glb"), [[0.25, 0, 0], [0.9, 0, 0], [0, 0, 3.4]])
    np.testing.assert_allclose(values[:, :4], [[0.25, 1, 0, 0], [0.1, 1, 0, 0], [0.1, 0, 0, 1]], atol=1e-6)


@pytest.mark.parametrize("flaw", ["hole", "inside out", "degenerate", "two-sided", "half turned", "some turned"])
def test_a_flawed_sphere_keeps_its_inside_and_true_distances(tmp_path, flaw):
    sphere = trimesh.creation.icosphere(3)
    faces = {
        "hole": sphere.faces[sphere.triangles_center[:, 2] < 0.95],
        "inside out": sphere.faces[:, ::-1],
        "degenerate": np.concatenate([sphere.faces, [[0, 0, 1], [2, 2, 2]]]),
        "two-sided": np.concatenate([sphere.faces, sphere.faces[:, ::-1]]),
        "half turned": np.where(sphere.triangles_center[:, :1] > 0, sphere.faces, sphere.faces[:, ::-1]),
        "some turned": np.where(np.random.default_rng(0).random((1280, 1)) > 0.4, sphere.faces, sphere.faces[:, ::-1]),
    }[flaw]
    path = saved(trimesh.Trimesh(sphere.vertices, faces, process=False), tmp_path / "a.off")
    np.testing.assert_allclose(values_at(path, [[0.8, 0, 0], [0, 0, -1.3]])[:, 0], [0.2, -0.3], atol=0.01)


def test_sheets_and_thin_walls_get_a_thickness_and_thick_ones_none(tmp_path):
    def thickness(mesh):
        heights = np.linspace(-0.3, 0.3, 601)
        points = np.column_stack([np.full((601, 2), 0.4), heights])
        return (values_at(saved(mesh, tmp_path / "a.off"), points, 0.1)[:, 0] > 0).sum() / 1000

    two_sided = trimesh.Trimesh(square().vertices, [*square().faces, *square().faces[:, ::-1]], process=False)
    assert [thickness(square()), thickness(two_sided)] == pytest.approx([0.125, 0.125], abs=0.002)
    walls = [thickness(trimesh.creation.box([2, 2, wall])) for wall in (0.002, 0.05, 0.2)]
    assert walls == pytest.approx([0.102, 0.1, 0.2], abs=0.002)


def test_surface_points_follow_area_and_avoid_buried_faces(tmp_path):
    rng = np.random.default_rng(0)
    points, _ = sample_surface(trimesh.creation.box([1, 1, 4]).triangles, 20_000, rng)
    assert np.mean(np.abs(points[:, 2]) > 1.9999) == pytest.approx(2 / 18, abs=0.01)
    nested = saved(trimesh.creation.box([2, 2, 2]) + trimesh.creation.box([1.9, 1.9, 1.9]), tmp_path / "a.off")
    points = MeshDistance(read_mesh(nested)).visible_points(500, rng)
    assert points.shape == (500, 3) and np.allclose(np.abs(points).max(1), 1)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("v 0 0 0\n", "no faces"),
        ("v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "no area"),
        ("v 0 0 0\nv 1 0 0\nv nan 1 0\nf 1 2 3\n", "not finite"),
    ],
)
def test_an_unusable_mesh_names_the_cause(tmp_path, text, cause):
    (tmp_path / "a.obj").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_mesh(tmp_path / "a.obj")


def test_too_many_faces_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(meshes, "MAX_FACES", 11)
    with pytest.raises(UserError, match="12 faces are past the limit of 11"):
        read_mesh(saved(trimesh.creation.box(), tmp_path / "a.stl"))


def test_real_vertex_colours_beside_a_material_are_kept(real_data):
    mesh = read_mesh(real_data / "meshes/khronos/BoxVertexColors.glb")
    assert np.ptp(mesh.factors[..., :3], axis=(0, 1)) == pytest.approx([0.8] * 3, abs=0.01)  # the material's factor
