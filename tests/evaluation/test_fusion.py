"""Exact depth maps of a ball give that ball."""

import numpy as np
import pytest
import torch
import trimesh

from common.core.errors import UserError
from common.evaluation import fusion
from tests.capture_files import all_rays, opened
from tests.scripts.test_nerf_model import KINDS, capture
from train_nerf import fit_space

RADIUS = 2


def depth_maps(views, balls):
    """A point's colour is its normal."""
    maps = []
    for camera in views:
        origins, directions = all_rays(camera)
        depth, colour = np.zeros(len(origins)), np.zeros_like(origins)
        for centre, radius in balls:
            along = ((centre - origins) * directions).sum(1)
            inside = along**2 - ((centre - origins) ** 2).sum(1) + radius**2
            length = along - np.sqrt(inside.clip(0))
            depth = np.where(inside > 0, length * (directions @ camera.camera_to_world[:, 2]), depth)
            normals = (origins + length[:, None] * directions - centre) / radius
            colour = np.where(inside[:, None] > 0, 0.5 + normals / 2, colour)
        maps.append(fusion.DepthMap(camera, *(torch.tensor(x).float().unflatten(0, (96, 96)) for x in (colour, depth))))
    return maps


def scene(kind):
    photos = opened(capture(kind))
    views = [camera.resized((96, 96)) for camera in photos.cameras]
    space = fit_space(photos, None)
    return views, space, np.array([0, 0, 9 if kind == "frustum" else 0.5]), space.pixel / 6


@pytest.mark.parametrize("kind", KINDS)
def test_the_mesh_is_the_ball_in_the_worlds_coordinates_without_a_speck(kind):
    views, space, centre, width = scene(kind)
    speck = centre + np.array([2.6, 0, 0]), 0.13
    surface = fusion.fuse(depth_maps(views, [(centre, RADIUS), speck]), space, width, max_faces=10**6)
    offsets = surface.vertices - centre
    errors = np.abs(np.linalg.norm(offsets, axis=1) - RADIUS)
    assert np.median(errors) < 0.03 and np.quantile(errors, 0.8) < 0.2  # a pixel is 0.09 wide there
    assert np.linalg.norm(surface.vertices - speck[0], axis=1).min() > 0.3
    assert np.median(np.abs(surface.colours - 0.5 - offsets / RADIUS / 2)) < 0.01
    mesh = trimesh.Trimesh(offsets, surface.faces)
    assert ((mesh.face_normals * mesh.triangles_center).sum(1) > 0).mean() > 0.99
    assert mesh.area > (0.3 if kind == "frustum" else 0.7) * 4 * np.pi * RADIUS**2


def test_the_bound_on_triangles_holds_and_an_empty_field_is_an_error():
    views, space, centre, width = scene("ball")
    assert 700 < len(fusion.fuse(depth_maps(views, [(centre, RADIUS)]), space, width, 1500).faces) <= 1500
    with pytest.raises(UserError, match="no surface"):
        fusion.fuse(depth_maps(views, []), space, width, 1500)
