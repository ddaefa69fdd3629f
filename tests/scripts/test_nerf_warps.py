"""The small warp that each training photo of a field learns."""

import numpy as np
import pytest
import torch
from PIL import Image

import train_nerf as nerf
from common.data.pixels import PixelTable
from common.formats.capture import Photo
from tests.scripts.test_nerf_model import tiny, train
from tests.wall_captures import photograph, wall_cameras


def table_of(image, mask=None):
    camera = wall_cameras(1, image.shape[:2])[0]
    return PixelTable([Photo("a", image, camera, mask=mask)], [camera])


def test_a_ramps_slopes_are_its_steps_and_stop_at_edges_and_masks(tmp_path):
    rows, columns = np.indices((6, 8))
    image = np.stack([10 * columns, 20 * rows, 0 * rows], -1).astype(np.uint8)
    mask = np.full((6, 8), 255, np.uint8)
    mask[3, 4] = 0
    Image.fromarray(mask).save(tmp_path / "mask.png")
    spots = nerf.find_spots(table_of(image, tmp_path / "mask.png"), np.arange(48), np.zeros((48, 3), np.float32))

    expected = torch.zeros(6, 8, 2, 3)
    expected[:, 1:-1, 0, 0] = 10
    expected[1:-1, :, 1, 1] = 20
    expected[3, [3, 5], 0] = expected[[2, 4], 4, 1] = 0
    torch.testing.assert_close(255 * spots.slopes.view(6, 8, 2, 3), expected, atol=1e-3, rtol=0)
    assert spots.places[[0, -1]].flatten().tolist() == pytest.approx([-7 / 8, -5 / 6, 7 / 8, 5 / 6])


def test_a_turn_leads_to_the_next_pixels_ray():
    table = table_of(np.zeros((48, 64, 3), np.uint8))
    middle = 24 * 64 + 33
    (turns,) = nerf.find_spots(table, np.array([middle]), np.zeros((1, 3), np.float32)).turns
    _, (own, *neighbours) = table.rays(middle + np.array([0, 1, 64]))
    np.testing.assert_allclose(own + turns.numpy(), neighbours, atol=3e-4)  # a pixel is 156e-4


def test_shifts_are_chebyshev_series_with_a_mean_of_zero_and_no_small_terms():
    warps = nerf.Warps(np.zeros((2, 3, 4)))
    amplitudes = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
    warps.amplitudes.data[:] = torch.stack([amplitudes, -amplitudes]).flatten(1) + 3
    places = torch.tensor([[0.3, -0.8], [0.3, -0.8]])
    shifts = warps(nerf.Spots(torch.arange(2), places, None, None))
    shrunk = torch.nn.functional.softshrink(amplitudes, nerf.LEAST_WARP).numpy()
    expected = np.array([np.polynomial.chebyshev.chebval2d(0.3, -0.8, each) for each in shrunk])
    np.testing.assert_allclose(shifts.detach(), [expected, -expected], atol=1e-5)


def test_a_photo_whose_principal_point_is_wrong_learns_by_how_much():
    cameras = wall_cameras()
    photos = [Photo(f"{view}", photograph(camera), camera, bounds=(2.5, 6)) for view, camera in enumerate(cameras)]
    photos[4] = photos[4]._replace(camera=cameras[4]._replace(pinhole=np.add(cameras[4].pinhole, [0, 0, 1.5, -1])))
    keys = "model.resolution=40", "model.first_resolution=12", "training.batch_size=768", "training.decay_it=300"
    schedule = "training.refine_at=[40,80]", "training.survey_rays=20000", "training.warp_lr_factor=0.2"
    config, model, capture = tiny("ndc", *keys, *schedule, photos=photos)
    model = nerf.Field(config.model, model.space, capture.poses)
    train(config, model, capture, steps=250)

    middles = nerf.Spots(torch.arange(9), torch.zeros(9, 2), None, None)
    shifts = model.warps(middles).detach()
    others = shifts[torch.arange(9) != 4]
    assert (shifts[4] - others.mean(0)).tolist() == pytest.approx([1.5, -1], abs=0.35)
    assert others.std(0).max() < 0.2


@pytest.mark.parametrize("are_shared", [False, True])
def test_warps_end_for_good_if_neighbours_share_them(are_shared):
    poses = np.stack([camera.camera_to_world for camera in wall_cameras(25)])
    warps = nerf.Warps(poses)
    warps.amplitudes.data.normal_(generator=torch.Generator().manual_seed(0))
    if are_shared:
        warps.amplitudes.data += 3 * (warps.poses[:, :1, 3] / warps.poses[:, 0, 3].std()).float()
    warps.end_if_shared()

    resumed = nerf.Warps(poses)
    resumed.load_state_dict(warps.state_dict())
    shifts = resumed(nerf.Spots(torch.arange(len(poses)), torch.zeros(len(poses), 2), None, None))
    assert shifts.any() != are_shared

    of_another_scene = nerf.Warps(poses + 1)
    of_another_scene.load_state_dict(warps.state_dict())
    assert of_another_scene.are_on


def test_neighbours_stay_the_same_far_from_the_origin():
    poses = np.stack([camera.camera_to_world for camera in wall_cameras(36)])
    rows = torch.randn(36, 3)
    here, there = (nerf.Exposures(poses + offset * np.eye(4)[3]) for offset in (0, 6e7))
    torch.testing.assert_close(*(each.of_neighbours(rows, each.poses[:2])[1] for each in (here, there)))
