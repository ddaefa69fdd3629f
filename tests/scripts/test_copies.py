"""What people do to their own copies of the scripts."""

import re

import numpy as np
import pytest
import torch

import train_lvsm
from common.core.errors import UserError
from common.core.items import Item
from common.core.loader import random_for
from common.data.demo_scenes import make_scene
from common.data.scene_sets import random_views
from common.formats.scenes import Scenes
from common.geometry.patches import scattered_corners
from tests.jobs import ROOT, Job, finish

QUIET = "training.validate_every=0", "training.visualize_every=0"


def edited(tmp_path, name, *changes):
    """A copy of a script in which each (old, new) is replaced."""
    text = (ROOT / f"train_{name}.py").read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "train_mine.py").write_text(text)
    return tmp_path / "train_mine.py"


def documented_changes(*titles, page="your_model"):
    sections = (ROOT / f"docs/{page}.md").read_text().split("\n## ")
    text = "".join(section for section in sections if section.startswith(titles))
    for diff in re.findall(r"```diff\n(.*?)\n```", text, re.DOTALL):
        yield ["\n".join(line[1:] for line in diff.splitlines() if line[:1] != sign) for sign in "+-"]


def write_rgbd(root):
    for split, count in (("train", 6), ("val", 1)):
        (root / split).mkdir(parents=True)
        for index in range(count):
            scene = make_scene(split, 6, (16, 16), index)
            arrays = {"images": [scene.image(view) for view in range(6)], "depths": np.full((6, 16, 16), 7, np.float32)}
            cameras = {"world_to_camera": scene.world_to_camera, "intrinsics": scene.intrinsics[0]}
            np.savez(root / f"{split}/{index}.npz", **arrays, **cameras)
    return root, "data.dataset=rgbd"


def test_the_documented_format_and_depth_loss_train(tmp_path):
    """The depths are not those that the colours suggest, so only their own loss can teach them."""
    script = edited(tmp_path, "lvsm", *documented_changes("A depth loss", "Your own format"))
    job = Job("lvsm", tmp_path / "run", script=script)
    training = "training.lr=1e-2", "training.max_it=40", "training.micro_batch_size=2", *QUIET
    result = job.run(*write_rgbd(tmp_path / "data"), "model.args.sweep_depths=8", *training)
    errors = [row["depth"] for row in job.rows("train")]
    assert errors[-1] < errors[0] / 3 and job.rows("val")[-1]["psnr"] > 10
    assert job.rows("val")[-1]["depth_error"] < errors[0] / 2 and " depth " in result.stdout


@pytest.mark.parametrize("right, wrong", [('["images"][view]', '["imgs"][view]'), ('["depths"][view] > 0', '["d"]')])
def test_a_bug_in_a_users_reader_keeps_its_traceback_and_is_no_bad_record(tmp_path, right, wrong):
    script = edited(tmp_path, "lvsm", *documented_changes("Your own format"), (right, wrong))
    job = Job("lvsm", tmp_path / "run", script=script)
    result = finish(job.start(*write_rgbd(tmp_path / "data"), "training.max_bad_records=100"))
    assert result.returncode and re.search("(?s)Traceback.*train_mine.py.*KeyError", result.stderr)
    assert "skipping" not in result.stderr


def test_a_bug_in_a_script_keeps_its_traceback_inside_reading(job):
    code = """
        from common.core.errors import reading
        with reading("a file"):
            {}["typo"]
    """
    assert re.search("(?s)Traceback.*KeyError: 'typo'", finish(job.altered(code).start()).stderr)


def test_the_documented_camera_encoding_trains(tmp_path):
    script = edited(tmp_path, "lvsm", *documented_changes("A camera encoding"))
    losses = {}
    for name in ("turn", "prope"):
        job = Job("lvsm", tmp_path / name, script=script)
        job.run(f"model.camera_encoding={name}", "training.lr=1e-2", *QUIET)
        losses[name] = [row["loss"] for row in job.rows("train")]
    assert losses["turn"][0] > losses["turn"][-1] != losses["prope"][-1]
    trained = torch.load(tmp_path / "turn/model.pt")["optimizer"]["state"][0]
    assert trained["exp_avg"].shape[1] == 3 and trained["exp_avg"].any()


def test_an_encoding_without_a_branch_does_not_run_as_another():
    encoding = train_lvsm.CameraEncoding(train_lvsm.ModelConfig(camera_encoding="turn"))
    with pytest.raises(NotImplementedError, match="turn"):
        encoding(None, None)


@pytest.mark.parametrize("size", [1, 4])
def test_extras_are_sampled_at_the_colours_pixels(size):
    scene = make_scene("train", 6, (18, 21), 0)
    scene = scene._replace(extras=lambda view: {"red": scene.image(view)[..., 0] / 2, "all": scene.image(view)})
    scenes = Scenes([Item("a", "a", 0, "train")], lambda *_: scene)
    views = random_views(scenes, train_lvsm.DataConfig(num_input_views=2, num_target_views=2), random_for(0), 0)
    batch = train_lvsm.at_patches(views, scattered_corners(views.target_images, 9, random_for(1), size), size)
    assert torch.equal(batch.extras["all"], batch.colours)
    assert torch.equal(batch.extras["red"], batch.colours[..., 0].double() / 2)
    with pytest.raises(UserError, match=r"its depth is \[9, 21\], which does not fit"):
        scene._replace(extras=lambda view: {"depth": np.ones((9, 21))}).load_extras([0], (18, 21))


def test_after_adding_a_layer_a_flag_loads_what_fits_and_lists_the_rest(finished, job):
    code = """
        class SRT(SRT):
            def __init__(self, config):
                super().__init__(config)
                self.added = nn.Linear(2, 2).requires_grad_(False)
    """
    job, words = job.altered(code), ("--checkpoint", finished.folder / "model.pt", "--exit-after", 0)
    assert re.search("Missing key.*added.weight.*--partial", job.refusal(*words).splitlines()[-1])
    printed = job.run(*words, "--partial", "model.args.render_dim=8", "model.args.decoder_blocks=1").stdout
    assert re.search(
        "start afresh: decoder.render_mlp.0.weight.*added.bias\n.*not in this model: decoder.blocks.1", printed
    )
    loaded = {name: weight for name, weight in job.checkpoint()["model"].items() if name.startswith("encoder")}
    torch.testing.assert_close(loaded, {name: finished.checkpoint()["model"][name] for name in loaded}, rtol=0, atol=0)
