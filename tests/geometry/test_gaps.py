import pytest
import torch


@pytest.mark.parametrize("size", [(8, 8), (5, 13), (1, 1)])
def test_opaque_pixels_stay_and_gaps_take_a_blend_of_them(size):
    torch.manual_seed(0)
    colour = 0.2 + 0.1 * torch.rand(1, 3, *size)
    opacity = (torch.rand(1, 1, *size) < 0.3).float()
    opacity[..., 0, 0] = 1
    filled = fill_gaps(torch.cat([colour * opacity, opacity], 1))
    assert torch.equal(filled * opacity, colour * opacity)
    assert filled.min() >= 0.2 and filled.max() <= 0.3
    torch.testing.assert_close(fill_gaps(torch.zeros(1, 4, *size)), torch.full_like(colour, 0.5))


def test_a_gap_takes_after_its_nearer_side():
    image = torch.zeros(1, 4, 16, 16)
    image[:, 3, :, :2] = 1
    image[..., -2:] = 1
    row = fill_gaps(image)[0, 0, 8]
    assert (row.diff() >= 0).all() and row[2] < 0.2 and row[-3] > 0.8
