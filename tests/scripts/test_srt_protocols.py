"""The perceptual loss of the transformers, and the ways of scoring that papers use."""

import numpy as np
import pytest
import torch

import train_srt as srt
from common.core.config import load_config
from common.core.errors import UserError
from common.evaluation.metrics import load_lpips
from tests.jobs import ROOT
from tests.scene_files import write_nmr


def settings(*overrides):
    return load_config(srt.Config, ROOT / "tests/configs/srt.yaml", overrides)


@pytest.mark.parametrize("side, size, expected", [(17, 4, 16), (99, 8, 16), (5, 1, 5)])
def test_patches_drawn_together_join_into_a_square_of_the_image_and_reach_every_pixel(side, size, expected):
    images = torch.arange(21 * 30).view(1, 21, 30, 1).expand(2000, -1, -1, -1)
    corners, pixels = srt.sample_square(images, side, size, np.random.default_rng(0))
    squares = srt.join_squares(pixels)
    for (top, left), square in zip(corners[:20, 0], squares, strict=False):
        assert torch.equal(square, images[0, top : top + expected, left : left + expected])
    assert len(squares.unique()) == 21 * 30


@pytest.mark.parametrize("model_type", ["fast", "tsrt"])
def test_the_perceptual_term_is_the_lpips_of_the_rendered_squares(model_type, vgg):
    words = "data.image_size=[16,16]", "data.num_points=512", "training.perceptual_weight=0.5"
    config = settings(*words, f"model.model_type={model_type}", f"training.vgg={vgg}")
    scenes = srt.open_scenes(config.data, "train")
    model = srt.SRT(config.model).eval()
    batch = srt.make_batch(scenes, model.needs, config, range(1), 0)
    predicted = model(batch)
    losses = srt.compute_loss(predicted, batch, config.training)

    size = model.needs.patch_size
    images, truth = (
        torch.stack([srt.join_patches(x, 16, 16, size) for x in each[0]]) for each in (predicted, batch.colours / 255)
    )
    lpips = load_lpips(vgg, torch.device("cpu"))(images, truth).mean()
    torch.testing.assert_close(losses["loss"], (images - truth).square().mean() + 0.5 * lpips)
    losses["perceptual"].backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.decoder.parameters())


def test_too_few_points_for_a_perceptual_term_are_refused():
    with pytest.raises(UserError, match=r"data.num_points of at least 512"):
        srt.check_points(settings("training.perceptual_weight=1"), srt.Needs())


def test_nmr_can_take_every_view_as_the_input(tmp_path):
    words = "data.dataset=nmr", f"data.path={write_nmr(tmp_path, views=24)}", "data.every_input=true"
    data = settings(*words, "data.num_input_views=1", "data.num_target_views=23").data
    scenes = srt.open_scenes(data, "test")
    left_out = [
        set(range(24)) - {view for _, view in srt.pick_views(scenes, data, i).places} for i in range(len(scenes))
    ]
    assert left_out == [{view} for view in range(24)] and len(srt.open_scenes(data, "train")) == 2
