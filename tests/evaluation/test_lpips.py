import json
import socket

import pytest
import torch
from safetensors.torch import save_file

from common.core.errors import UserError
from common.evaluation.metrics import VGG, load_lpips
from common.formats.images import read_rgb
from tests.jobs import FIXTURES, Job, finish

CPU = torch.device("cpu")


def picture(name):
    return torch.tensor(read_rgb(FIXTURES / "lpips" / name))[None] / 255


@pytest.fixture(scope="module")
def lpips(vgg):
    return load_lpips(vgg, CPU)


@pytest.mark.slow
def test_it_agrees_with_the_lpips_package():
    lpips = load_lpips(VGG, CPU)
    expected = json.loads((FIXTURES / "lpips/expected.json").read_text())["lpips"]
    found = lpips(torch.cat([*map(picture, expected)]), picture("truth.png").expand(len(expected), -1, -1, -1))
    assert found.tolist() == pytest.approx(list(expected.values()), abs=1e-4)


def test_masked_pixels_play_no_part_and_do_not_dilute_the_rest(lpips):
    truth, blurred = picture("truth.png"), picture("blurred.png")
    usable = torch.ones_like(truth[..., :1])
    usable[:, :, : truth.shape[2] // 2] = 0
    masked = lpips(blurred, truth, usable)
    assert lpips(blurred * usable, truth.where(usable > 0, 1), usable) == masked
    assert masked > 1.2 * lpips(blurred * usable, truth * usable)
    assert lpips(blurred, truth, 0 * usable) == 0


def test_its_gradient_leads_to_the_truth(lpips):
    truth = picture("truth.png")[:, :16, :16]
    guess = torch.full_like(truth, 0.5, requires_grad=True)
    before = lpips(guess, truth)
    before.backward()
    assert lpips(guess - 0.002 * guess.grad.sign(), truth) < before


def test_a_tiny_image_is_refused(lpips):
    with pytest.raises(UserError, match="16 pixels a side, not 20x15"):
        lpips(torch.zeros(1, 15, 20, 3), torch.zeros(1, 15, 20, 3))


def test_a_folder_stands_in_for_the_hub_and_other_files_are_named(lpips, tmp_path):
    with pytest.raises(UserError, match=r"model\.safetensors"):
        load_lpips(str(tmp_path), CPU)
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"which should be {VGG}"):
        load_lpips(str(tmp_path), CPU)
    save_file(lpips.state_dict(), tmp_path / "model.safetensors")
    pair = picture("noisy.png"), picture("truth.png")
    assert load_lpips(str(tmp_path), CPU)(*pair) == lpips(*pair)


@pytest.mark.parametrize("is_told", ["1", "0"])  # else it retries for a while
@pytest.mark.slow
def test_a_failed_download_is_one_line_on_each_rank_before_any_work(tmp_path, is_told):
    job = Job("srt", tmp_path / "run")
    with socket.socket() as deaf:  # bound, so that the port is ours, but not listening
        deaf.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        result = finish(job.start("--lpips", ranks=2, env=offline | {"HF_HUB_OFFLINE": is_told}))
    lines = [line for line in result.stderr.splitlines() if line.startswith("error: LPIPS needs VGG16")]
    assert result.returncode and lines and all("model.safetensors" in x and "training.vgg" in x for x in lines)
    assert "another rank has stopped" not in result.stderr and "Retrying" not in result.stderr
    assert not job.folder.exists()
