import numpy as np
import pytest
import trimesh

from common.geometry import outlines


def cells_of(mesh):
    return set(outlines.cells(outlines.outline_of_mesh(mesh.triangles)))


def test_a_cubes_surface_has_its_centre_and_radius():
    outline = outlines.outline_of_mesh(trimesh.creation.box([2, 2, 2]).triangles + np.array([1, 2, 3]))
    assert outline[:4] == pytest.approx([1, 2, 3, (1 + 2 / 3) ** 0.5])


@pytest.mark.parametrize("seed", range(20))
def test_a_mesh_is_known_after_rounding_moving_and_cutting_but_not_after_an_edit(seed):
    rng = np.random.default_rng(seed)
    mesh = trimesh.convex.convex_hull(rng.normal(size=(30, 3)))
    finer = mesh.subdivide()
    saved = trimesh.Trimesh((0.1 * finer.vertices + 5).round(6), rng.permutation(finer.faces))
    edited = mesh.copy()
    edited.vertices[0] *= 1.1
    assert cells_of(mesh) & cells_of(saved) and not cells_of(mesh) & cells_of(edited)
