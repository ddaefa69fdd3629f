"""Image files of every kind."""

import numpy as np
import pytest
from PIL import Image

from common.core.errors import UserError
from common.formats.images import read_rgb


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


def test_floats_run_from_0_to_1(tmp_path):
    Image.fromarray(np.array([[0, 0.2, 1]], "f4")).save(tmp_path / "a.tif")
    assert read_rgb(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("values", [np.array([[0, 200]], "f4"), np.array([[0, 200]], "i4"), np.array([[np.nan]], "f4")])
def test_an_unclear_range_is_refused(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="its values run from"):
        read_rgb(tmp_path / "a.tif")
