"""What people do to their own copies of the scripts."""

import importlib.util
import json
import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import train_prior
import train_srt
import train_vae
from common import compare
from common.core.checkpoint import FORMAT_VERSION, load_weights
from common.core.config import load_config, plain
from common.core.errors import UserError
from common.core.loader import random_for
from common.data.demo_scenes import make_scene
from common.formats.scenes import Scenes
from tests.jobs import ROOT, Job
from tests.scripts import test_prior_primitives
from tests.wall_captures import wall_cameras, write_capture


def edited(tmp_path, name, *changes):
    """A copy of a script in which each (old, new) is replaced."""
    text = (ROOT / f"train_{name}.py").read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "train_mine.py").write_text(text)
    return tmp_path / "train_mine.py"


@pytest.fixture
def imported(monkeypatch):
    def load(path):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def config_of(script, name, *overrides):
    return load_config(script.Config, ROOT / f"tests/configs/{name}.yaml", overrides)


def documented_changes(*titles, page="your_model"):
    sections = (ROOT / f"docs/{page}.md").read_text().split("\n## ")
    text = "".join(section for section in sections if section.startswith(titles))
    for diff in re.findall(r"```diff\n(.*?)\n```", text, re.DOTALL):
        yield ["\n".join(line[1:] for line in diff.splitlines() if line[:1] != sign) for sign in "+-"]


def test_the_documented_format_and_depth_loss_train(tmp_path):
    """The depths are not those that the colours suggest, so only their own loss can teach them."""
    for split, count in (("train", 6), ("val", 1)):
        (tmp_path / "data" / split).mkdir(parents=True)
        for index in range(count):
            scene = make_scene(split, 6, (16, 16), index)
            arrays = {"images": [scene.image(view) for view in range(6)], "depths": np.full((6, 16, 16), 7, np.float32)}
            cameras = {"world_to_camera": scene.world_to_camera, "intrinsics": scene.intrinsics}
            np.savez(tmp_path / f"data/{split}/{index}.npz", **arrays, **cameras)
    job = Job(
        "srt", tmp_path / "run", script=edited(tmp_path, "srt", *documented_changes("A depth loss", "Your own format"))
    )
    model = ("model.model_type=fast", "model.args.sweep_depths=8", "model.args.patch_size=4")
    training = ("training.lr=1e-2", "training.max_it=40", "training.validate_every=0", "training.visualize_every=0")
    result = job.run(tmp_path / "data", "data.dataset=rgbd", *model, *training, "training.micro_batch_size=2")
    errors = [row["depth"] for row in job.rows("train")]
    assert errors[-1] < errors[0] / 3 and job.rows("val")[-1]["psnr"] > 10
    assert job.rows("val")[-1]["depth_error"] < errors[0] / 2 and " depth " in result.stdout
    assert [column.key for column in compare.choose_columns(compare.read_entries([job.folder]), None)] == [
        "psnr",
        "depth_error",
    ]


@pytest.mark.parametrize("size", [1, 4])
def test_extras_are_sampled_at_the_colours_pixels(size):
    scene = make_scene("train", 6, (18, 21), 0)
    scene = scene._replace(extras=lambda view: {"red": scene.image(view)[..., 0] / 2, "all": scene.image(view)})
    views = train_srt.pick_views(Scenes(lambda _: scene, (1,), []), config_of(train_srt, "srt").data, 0, random_for(0))
    batch = train_srt.sample_queries(views, 200, train_srt.Needs(size), random_for(1))
    assert torch.equal(batch.extras["all"], batch.colours)
    assert torch.equal(batch.extras["red"], batch.colours[..., 0].double() / 2)
    with pytest.raises(UserError, match=r"its depth is \[9, 21\], which does not fit"):
        scene._replace(extras=lambda view: {"depth": np.ones((9, 21))}).load_extras([0], (18, 21))


def test_after_adding_a_layer_a_flag_loads_what_fits(finished, job):
    code = """
        def describe_model(model, in_full):
            model.added = nn.Linear(2, 2).requires_grad_(False)
    """
    job, words = job.altered(code), ("--checkpoint", finished.folder / "model.pt", "--exit-after", 0)
    assert re.search("Missing key.*added.weight.*--partial", job.refusal(*words).splitlines()[-1])
    assert (
        "not in the checkpoint, so they start afresh: added.weight, added.bias" in job.run(*words, "--partial").stderr
    )
    loaded = {name: weight for name, weight in job.checkpoint()["model"].items() if not name.startswith("added")}
    torch.testing.assert_close(loaded, finished.checkpoint()["model"], rtol=0, atol=0)


def test_a_partial_load_lists_all_that_it_leaves(tmp_path, capsys):
    configs = [config_of(train_srt, "srt", f"model.args.render_dim={width}") for width in (16, 8)]
    old, new = (train_srt.SRT(config.model) for config in configs)
    state, fresh = old.state_dict() | {"gone": torch.ones(1)}, new.decoder.render_mlp[0].weight.clone()
    stored = {"format_version": FORMAT_VERSION, "script": "train_srt", "config": plain(configs[0]), "model": state}
    torch.save(stored, tmp_path / "old.pt")
    load_weights(new, tmp_path / "old.pt", configs[1], partial=True)
    torch.testing.assert_close(new.encoder.state_dict(), old.encoder.state_dict(), rtol=0, atol=0)
    assert torch.equal(new.decoder.render_mlp[0].weight, fresh)
    assert re.search("another shape.*decoder.render_mlp.0.weight.*\n.*left out: gone", capsys.readouterr().err)
    with pytest.raises(UserError, match=r"nothing in .* fits"):
        load_weights(torch.nn.Linear(1, 1), tmp_path / "old.pt", configs[1], partial=True)


@pytest.mark.parametrize(
    "name, overrides, make, renames",
    [
        (
            "srt",
            ["model.model_type=fast", "model.args.sweep_depths=4", "training.muon=true"],
            lambda script, config: script.SRT(config.model),
            [(r"\.blocks\b", ".layers"), (r"\.mlp\b", ".net")],
        ),
        ("prior", ["training.optimizer=muon"], lambda script, config: script.LION(config), [(r"\.inner\b", ".body")]),
    ],
)
def test_renaming_a_layer_leaves_the_optimizer_alone(tmp_path, imported, name, overrides, make, renames):
    text = (ROOT / f"train_{name}.py").read_text()
    for old, new in renames:
        text = re.sub(rf'(?<!"){old}(?!\.")', new, text)  # in the code, but not in strings
    (tmp_path / "train_mine.py").write_text(text)
    found = []
    for script in (importlib.import_module(f"train_{name}"), imported(tmp_path / "train_mine.py")):
        config = config_of(script, name, *overrides)
        model = make(script, config)
        groups = script.make_optimizer(model, config.training).param_groups
        found.append((list(model.state_dict()), [[weight.shape for weight in group["params"]] for group in groups]))
    (names, shapes), (new_names, new_shapes) = found
    assert names != new_names and shapes == new_shapes and all(shapes)


def vae_checkpoint(script, path):
    config = config_of(script, "vae")
    model = script.VAE(config)
    about = {"format_version": FORMAT_VERSION, "script": script.__name__, "config": plain(config), "it": 1}
    torch.save(about | {"model": model.state_dict()} | script.probe(model, config.data.incl_srt), path)
    return path


@pytest.mark.parametrize(
    "change, cause",
    [
        (("nn.SiLU()", "nn.GELU()"), "its results differ"),
        (("DISTANCE_GAIN = 5", "DISTANCE_GAIN = 4"), "its results differ"),
        (("    stencils: Count = 4", "    depth: int = 1\n    stencils: Count = 4"), "unknown key model.depth"),
        (
            ("        self.heads = heads\n", "        self.heads = heads\n        self.new = nn.PReLU()\n"),
            "Unexpected key",
        ),
    ],
)
def test_the_prior_refuses_a_vae_from_a_changed_copy_until_it_imports_that(
    tmp_path, imported, monkeypatch, change, cause
):
    script = imported(edited(tmp_path, "vae", change))
    path = vae_checkpoint(script, tmp_path / "vae.pt")
    with pytest.raises(UserError, match=f"comes from train_mine.py.*{cause}.*import the script"):
        test_prior_primitives.tiny(tmp_path, vae=path)
    monkeypatch.setitem(sys.modules, "train_vae", script)
    assert type(test_prior_primitives.tiny(tmp_path, vae=path)[1].network) is script.VAE


def test_the_prior_notices_an_edit_in_place_and_takes_a_copy_with_another_loss(tmp_path, imported, monkeypatch, capsys):
    script = imported(edited(tmp_path, "vae", ("difference.abs()", "difference.abs().sqrt()")))
    assert isinstance(
        test_prior_primitives.tiny(tmp_path, vae=vae_checkpoint(script, tmp_path / "a.pt"))[1], train_prior.PrimitiveVAE
    )
    assert "they compute the same" in capsys.readouterr().err
    job = Job("vae", tmp_path / "run")
    job.run("--exit-after", 1)
    test_prior_primitives.tiny(tmp_path, vae=job.folder / "model.pt")
    monkeypatch.setattr(train_vae, "SKIP_SCALE", 0.7)
    with pytest.raises(UserError, match="another version of it"):
        test_prior_primitives.tiny(tmp_path, vae=job.folder / "model.pt")


def test_the_documented_mlp_takes_the_place_of_the_voxels(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your_field.md").read_text(), re.DOTALL)
    changes = ("class Marched(", f"{code}\n\nclass Marched("), *documented_changes("Another", page="your_field")
    job = Job("nerf", tmp_path / "run", script=edited(tmp_path, "nerf", *changes))
    words = "training.max_it=60", "training.refine_at=[30]", "training.validate_every=0", "training.visualize_every=0"
    job.run(*words, "--exit-after", 40)
    job.run(*words)
    scores = job.rows("val")[-1]
    assert scores["psnr"] > scores["psnr_mean_colour"] and "grid.table" not in job.checkpoint()["model"]


def test_the_documented_depth_loss_moves_the_surface(tmp_path):
    """The files put everything nearer than the photos do."""
    scene = write_capture(tmp_path / "wall", wall_cameras(size=(24, 32)))
    top = json.loads((scene / "transforms.json").read_text())
    Image.fromarray(np.full((12, 16), 2800, np.uint16)).save(scene / "depth.png")
    top["frames"] = [frame | {"depth_file_path": "depth.png"} for frame in top["frames"]]
    (scene / "transforms.json").write_text(json.dumps(top))
    job = Job(
        "nerf", tmp_path / "run", script=edited(tmp_path, "nerf", *documented_changes("A depth", page="your_field"))
    )
    words = scene, "data.format=auto", "data.extras=[depth]", "training.max_it=80", "training.decay_it=200"
    job.run(*words, "training.refine_at=[30]", "training.validate_every=0", "training.visualize_every=0")
    job.run(*words, "--render", "data.film_frames=0")
    assert np.median(np.load(job.folder / "render/000_00_depth.npy")) == pytest.approx(2.8, abs=0.35)
