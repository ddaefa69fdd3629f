"""The maths in common/, against closed forms and brute force."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from common.core.errors import UserError
from common.core.order import evenly_spaced, item_at, random_for
from common.evaluation import metrics
from common.formats.images import read_rgb
from common.geometry import camera_paths, cameras
from common.nn.layers import Dropout
from common.nn.muon import Muon, orthogonalise


def ring(count=7, centre=(1.0, 2, 3), up=(0.0, 1, 0)):
    centre, up = torch.tensor(centre).double(), torch.tensor(up).double()
    offsets = torch.randn(count, 3).double()
    return cameras.look_at(centre + 4 * (offsets - (offsets @ up)[:, None] * up) + 3 * up, centre, up), centre, up


def test_rays_and_projection_are_inverses():
    intrinsics = torch.tensor([[50.0, 0, 20], [0, 60, 13], [0, 0, 1]]).double()
    views, pixels = cameras.Cameras(ring()[0], intrinsics, torch.tensor([30, 40])), torch.randint(30, (7, 9, 2))
    points = cameras.positions(views)[:, None] + 2.5 * cameras.ray_directions(views, pixels)
    torch.testing.assert_close(cameras.project(views, points)[0], pixels.double())


def test_harmonic_matrices_rotate_the_harmonics():
    def harmonics(point):
        x, y, z = point
        second = [x * y, y * z, (2 * z * z - x * x - y * y) / (2 * math.sqrt(3)), x * z, (x * x - y * y) / 2]
        return torch.stack([y, z, x]), torch.stack(second)

    rotation, points = ring()[0][0, :3, :3], torch.randn(3, 20).double()
    for matrix, before, after in zip(
        cameras.rotate_harmonics(rotation), harmonics(points), harmonics(rotation @ points), strict=True
    ):
        torch.testing.assert_close(matrix @ before, after)


def test_an_orbit_keeps_its_height_and_its_subject():
    poses, centre, up = ring(40)
    torch.testing.assert_close(camera_paths.focus_point(poses), centre)
    path = camera_paths.orbit(poses, 8)
    subject, height = path[:, :3, :3] @ centre + path[:, :3, 3], cameras.invert(path)[:, :3, 3] @ up
    torch.testing.assert_close(subject, subject[:1].expand(8, 3))
    assert height.std() < 0.05 and torch.allclose(path[0], poses[0]) and not torch.allclose(path[4], poses[0], atol=0.5)


def test_a_path_between_cameras_meets_both():
    first, last = ring(2)[0]
    path = camera_paths.there_and_back(first, last, 8)
    torch.testing.assert_close(path[[0, 4]], torch.stack([first, last]))
    torch.testing.assert_close(torch.linalg.det(path), torch.ones(8).double())


def test_ssim_against_a_window_by_window_sum():
    a = torch.rand(1, 13, 12, 1).double()
    b = (a + 0.2 * torch.randn_like(a)).clamp(0, 1)
    bell = np.exp(-((np.arange(11) - 5) ** 2) / (2 * 1.5**2))
    weights, values = np.outer(bell, bell).flatten() / bell.sum() ** 2, []
    for row, column in np.ndindex(3, 2):
        x, y = (image[0, row : row + 11, column : column + 11].flatten().numpy() for image in (a, b))
        (xx, xy), (_, yy) = np.cov(x, y, aweights=weights, bias=True)
        mx, my = weights @ x, weights @ y
        values.append((2 * mx * my + 1e-4) * (2 * xy + 9e-4) / (mx**2 + my**2 + 1e-4) / (xx + yy + 9e-4))
    assert metrics.ssim(a, b).item() == pytest.approx(np.mean(values))
    assert metrics.ssim(a, a).item() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_holds_every_item_once(seed):
    rng = random_for(seed)
    sizes = (30, *rng.integers(0, 9, rng.integers(0, 50)).tolist())
    count = sum(sizes)
    epochs = [[item_at(epoch * count + i, seed, sizes) for i in range(count)] for epoch in (0, 1, 10**9)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_the_stream_keeps_to_sixteen_files_at_a_time():
    assert len({item_at(position, 0, (10,) * 100) // 10 for position in range(160, 320)}) == 16


def test_evenly_spaced():
    assert [evenly_spaced(10, 4), evenly_spaced(2, 4), evenly_spaced(0, None)] == [[0, 2, 5, 7], [0, 1], []]


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_orthogonalising_keeps_directions_and_evens_out_sizes(shape):
    matrix = torch.randn(1, *shape)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    inner = (u.mT @ orthogonalise(matrix) @ vh.mT)[0]
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < inner.diag().min() <= inner.diag().max() < 1.25


def test_muon_steps_matrices_orthogonally_and_the_rest_as_adamw():
    matrix, vector, twin = (torch.zeros(*shape, requires_grad=True) for shape in ((8, 32), (5,), (5,)))
    matrix.grad, vector.grad = torch.randn(8, 32), torch.randn(5)
    twin.grad = vector.grad.clone()
    Muon([matrix, vector], [matrix], lr=0.1).step()
    torch.optim.AdamW([twin], lr=0.1).step()
    torch.testing.assert_close(vector, twin)
    torch.testing.assert_close(matrix, -0.1 * 0.2 * 32**0.5 * orthogonalise(matrix.grad[None])[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "image, colour",
    [
        (Image.new("L", (2, 2), 70), [70, 70, 70]),
        (Image.new("I;16", (2, 2), 70 * 257), [70, 70, 70]),
        (Image.new("RGB", (2, 2), (10, 20, 30)).quantize(), [10, 20, 30]),
        (Image.new("RGBA", (2, 2), (0, 0, 255, 51)), [204, 204, 255]),
    ],
)
def test_every_kind_of_png_gives_its_colours(tmp_path, image, colour):
    image.save(tmp_path / "image.png")
    assert read_rgb(tmp_path / "image.png").tolist() == [[colour] * 2] * 2


def test_an_image_past_the_limit_is_refused_from_its_header():
    with pytest.raises(UserError, match="limit of 256,000,000 pixels"):
        read_rgb(b"P6 20000 20000 255 ")


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_dropout_drops_each_element_independently_at_its_rate(rate):
    layer, x = Dropout(rate), torch.ones(50, 8, requires_grad=True)
    outputs = torch.stack([layer(x) for _ in range(2000)])
    dropped = (outputs == 0).flatten(1).float()
    assert outputs.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (dropped.mean(0) - rate).abs().max() < 5 * (rate * (1 - rate) / 2000) ** 0.5
    assert dropped.sum(1).var().item() == pytest.approx(400 * rate * (1 - rate), rel=0.15)
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), x)[0], outputs.sum(0), rtol=1e-4, atol=0)
    assert layer.eval()(x) is x
