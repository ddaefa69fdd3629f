import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trimesh
from fast_simplification import simplify

from common.data import demo_shapes
from common.data.fitting import fit_mesh, place_cubes, sample_nodes
from common.evaluation.meshing import SPECK, decimated, export_glb
from common.evaluation.shape_pictures import EYE, cast_rays, render_primitives
from common.formats.meshes import read_mesh
from common.formats.primx import encode_primitives, read_primitives
from common.geometry.primitives import PrimitiveField, Primitives
from common.geometry.surfaces import back_faces, paint, without_specks

CENTRE, RADIUS = np.array([10, -20, 30]), 4.5


@pytest.fixture(scope="module")
def sphere(tmp_path_factory):
    """The fit of a sphere whose colour is its direction. It has a radius of 0.9."""
    mesh, path = trimesh.creation.icosphere(4), tmp_path_factory.mktemp("sphere") / "sphere.ply"
    colours = ((mesh.vertices + 1) * 127.5).round().astype(np.uint8)
    trimesh.Trimesh(mesh.vertices * RADIUS + CENTRE, mesh.faces, vertex_colors=colours).export(path)
    return fit_mesh(read_mesh(path), 128)


def random_primitives(count):
    srt = torch.cat([0.02 + 0.3 * torch.rand(count, 1), torch.rand(count, 3) * 2 - 1], 1)
    return Primitives(srt, torch.randn(count, 6, 8, 8, 8))


@pytest.mark.parametrize("count", [1, 7, 200])
def test_the_field_matches_brute_force(count):
    (srt, values), points = random_primitives(count), torch.rand(3000, 3) * 3 - 1.5
    points[:count] = srt[:, 1:] + 0.99 * srt[:, :1]
    local = (points - srt[:, None, 1:]) / srt[:, None, :1]  # [N, P, 3]
    weights = (1 - local.abs().amax(2)).relu()
    samples = F.grid_sample(values, local[:, None, None], align_corners=True)[:, :, 0, 0]
    expected, covered = (samples * weights[:, None]).sum(0).T / weights.sum(0)[:, None], weights.sum(0) > 0
    field = PrimitiveField(Primitives(srt, values))
    assert torch.equal(field.blend(points)[1], covered)
    torch.testing.assert_close(field(points)[covered], expected[covered], atol=1e-3, rtol=0)


def test_a_fitted_sphere_matches_its_closed_form(sphere):
    field, directions = PrimitiveField(sphere[0]), F.normalize(torch.randn(2000, 3), dim=1)
    radii = 0.9 + 0.05 * (2 * torch.rand(2000, 1) - 1)
    values = field(directions * radii)
    torch.testing.assert_close(values[:, :1], 0.9 - radii, atol=0.004, rtol=0)
    torch.testing.assert_close(values[:, 1:4], (directions + 1) / 2, atol=0.01, rtol=0)
    torch.testing.assert_close(values[:, 4:], torch.tensor([1.0, 0]).expand(2000, 2), atol=1e-4, rtol=0)
    for radius in (0.1, 2.0):  # outside all cubes
        torch.testing.assert_close(
            field(directions * radius)[:, 0], torch.full((2000,), 0.9 - radius), atol=0.2, rtol=0
        )
    assert sphere[1] == pytest.approx([RADIUS / 0.9, *CENTRE], abs=1e-5)


def test_cubes_are_spread_evenly_and_sized_by_their_neighbours():
    points = np.random.default_rng(0).random((4000, 3)) * [1, 1, 0]
    srt = place_cubes(points, 50)
    gaps = torch.cdist(srt[:, 1:].double(), srt[:, 1:].double()).sort(1).values[:, 1:4]
    torch.testing.assert_close(srt[:, 0], gaps.square().mean(1).sqrt().float(), atol=1e-3, rtol=0)
    assert torch.cdist(torch.from_numpy(points).float(), srt[:, 1:]).amin(1).max() <= gaps.min() + 1e-3


def test_a_file_holds_channel_then_z_then_y_then_x(tmp_path):
    primitives = sample_nodes(torch.tensor([[3.5, 10, 20, 30]]), lambda points: np.column_stack([points, -points]))
    (tmp_path / "a.pt").write_bytes(encode_primitives(primitives, [2.0, 1, 1, 1]))
    state = torch.load(tmp_path / "a.pt", weights_only=True)["model_state_dict"]
    assert {key: (value.shape, value.dtype) for key, value in state.items()} == {
        "srt_param": ((1, 4), torch.float16),
        "feat_param": ((1, 3072), torch.float16),
    }
    x, y, z = 1, 2, 7
    assert state["feat_param"][0, 64 * z + 8 * y + x :: 512].tolist() == [7.5, 18.5, 33.5, -7.5, -18.5, -33.5]
    assert torch.equal(read_primitives(tmp_path / "a.pt")[0].values, primitives.values.half())


def test_the_export_is_the_source_again_with_vertex_colours(sphere, tmp_path):
    assert export_glb(tmp_path / "a.glb", *sphere, resolution=64)
    (mesh,) = trimesh.load_scene(tmp_path / "a.glb").geometry.values()
    directions = (mesh.vertices - CENTRE) / RADIUS
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1, atol=0.005)
    np.testing.assert_allclose(mesh.visual.vertex_attributes["color"], ((directions + 1) / 2) ** 2.2, atol=0.03)
    assert mesh.is_watertight and mesh.volume == pytest.approx(4 / 3 * np.pi * RADIUS**3, rel=0.02)
    assert b'"metallicFactor":0' in (tmp_path / "a.glb").read_bytes()
    assert not export_glb(tmp_path / "b.glb", sphere[0]._replace(values=-sphere[0].values.abs()), resolution=16)


def test_an_asset_keeps_to_its_budget_and_its_textures_hold_the_field(sphere, tmp_path):
    assert export_glb(tmp_path / "a.glb", *sphere, resolution=64, max_faces=600, texture_size=128)
    (mesh,) = trimesh.load_scene(tmp_path / "a.glb").geometry.values()
    assert 500 < len(mesh.faces) <= 600 and mesh.visual.material.baseColorTexture.size == (128, 128)
    assert b"NORMAL" in (tmp_path / "a.glb").read_bytes()
    assert (mesh.vertex_normals * (mesh.vertices - CENTRE) / RADIUS).sum(1).min() > 0.98

    asset = read_mesh(tmp_path / "a.glb")
    faces = np.arange(len(asset.triangles)).repeat(3)
    corners = np.tile(np.eye(3), (len(asset.triangles), 1))  # where the seams are
    points = torch.from_numpy((asset.triangles.reshape(-1, 3) - sphere[1][1:]) / sphere[1][0]).float()
    np.testing.assert_allclose(paint(asset, faces, corners), PrimitiveField(sphere[0])(points)[:, 1:], atol=0.03)


def test_a_small_budget_is_reached_where_a_gentle_pass_stalls():
    ring = trimesh.creation.torus(30, 10)
    assert len(simplify(ring.vertices, ring.faces, target_count=100, agg=5)[1]) > 100
    assert len(decimated(ring.vertices, ring.faces, 100)[1]) == 100


def test_a_speck_is_dropped_and_a_small_part_stays():
    parts = [trimesh.creation.icosphere(level) for level in (0, 5, 2)]
    mesh = trimesh.util.concatenate(parts)
    kept, faces = without_specks(len(mesh.vertices), mesh.faces, SPECK)
    np.testing.assert_array_equal(mesh.vertices[kept][faces], mesh.triangles[20:])


def test_the_marcher_meets_the_sphere_where_geometry_says(sphere):
    (eye, directions), pictures = cast_rays(40, torch.device("cpu")), render_primitives(sphere[0], 40)
    along = -(directions @ eye)
    half_chord = (along**2 - sum(x**2 for x in EYE) + 0.81).sqrt()
    normals, clear = (eye + (along - half_chord)[:, None] * directions) / 0.9, half_chord > 0.15
    torch.testing.assert_close(pictures.normals.view(-1, 3)[clear], (normals[clear] + 1) / 2, atol=0.04, rtol=0)
    hues = F.cosine_similarity(pictures.colour.view(-1, 3)[clear], normals[clear] + 1)
    assert hues.min() > 0.999 and (pictures.colour.view(-1, 3)[half_chord.isnan()] == 1).all()
    assert (pictures.boxes.view(-1, 3)[clear] < 1).all() and (pictures.boxes[0, 0] == 1).all()


@pytest.mark.parametrize("half_width", [-0.1, 0, 1e-6, 50, float("nan")])
def test_cubes_from_an_untrained_network_still_give_a_picture(half_width):
    srt, values = random_primitives(9)
    srt[:, 0] = half_width
    assert all(image.shape == (8, 8, 3) for image in render_primitives(Primitives(srt, values), 8))


@pytest.mark.parametrize("index", range(8))
def test_built_in_shapes_have_the_usual_size_and_points_on_their_surface(index):
    _, parts = demo_shapes.demo_shape("train", index)
    points = demo_shapes.shape_surface(parts, 8000, np.random.default_rng(0))
    assert np.abs(demo_shapes.shape_field(parts, points)[:, 0]).max() < 1e-5
    assert np.ptp(points, axis=0).max() == pytest.approx(1.8, abs=0.02)
    np.testing.assert_allclose(points.min(0), -points.max(0), atol=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_a_two_sided_patch_leaves_no_hole(seed):
    box = trimesh.creation.box().subdivide().subdivide().subdivide()
    triangles = np.concatenate([box.triangles, box.triangles[box.face_normals[:, 2] > 0.5][:, ::-1]])
    order = np.random.default_rng(seed).permutation(len(triangles))
    assert np.array_equal(back_faces(triangles[order]), order >= len(box.faces))
    assert not back_faces(np.concatenate([box.triangles, box.triangles[:, ::-1] * [-1, 1, 1] + [1, 0, 0]])).any()
