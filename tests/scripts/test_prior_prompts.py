"""Text and image conditions, with tiny random encoders in folders; interpolation; and use from Python."""

import re
import shutil
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import train_prior as prior
from common.core.config import load_config
from common.core.errors import UserError
from common.data import conditions, demo_shapes
from common.data.shapes import Shape, built_in_clouds
from common.evaluation.shape_pictures import draw_prompt
from tests.jobs import FIXTURES, ROOT
from tests.mesh_files import write_obj

CPU = torch.device("cpu")
RENDERS = conditions.Renders(partial(prior.render_cloud, up="y"), 2, "")
TINY = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 8,
    "initializer_range": 1.0,
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    root = tmp_path_factory.mktemp("encoders")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", *demo_shapes.HUES, *demo_shapes.FAMILIES]
    torch.manual_seed(0)
    for name in ("text", "other"):
        transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **TINY)).save_pretrained(root / name)
        transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(root / name)
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **TINY)).save_pretrained(
        root / "image"
    )
    (root / "image/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 16}')
    return root


@pytest.fixture
def main(tmp_path, monkeypatch):
    """Runs the script in this process, which has imported transformers already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prior.ranks, "catch_stop_signals", lambda: None)
    monkeypatch.setattr(prior, "tune_cpu", lambda: None)
    shutil.copy(FIXTURES / "format_1/vae/model.pt", "tiny_vae.pt")

    def run(name, *words):
        config = ROOT / f"tests/configs/{name}.yaml"
        quiet = [f"training.{duty}_every=0" for duty in ("validate", "visualize")]
        monkeypatch.setattr(
            "sys.argv", ["train", str(config), "--outdir=run", "--max-eval=2", *quiet, *map(str, words)]
        )
        prior.main()

    return run


def latents(folder="run/samples"):
    return prior.Latents(**{name: torch.from_numpy(x) for name, x in np.load(f"{folder}/latents.npz").items()})


@pytest.mark.parametrize(
    "name, kind",
    [("prior", "text"), ("prior", "image"), pytest.param("prior_primitives", "image", marks=pytest.mark.slow)],
)
def test_a_prompt_steers_the_samples_and_embeddings_are_made_once(main, encoders, capsys, name, kind):
    words = (
        f"model.prior.condition={kind}",
        "training.max_it=20",  # a condition reaches the output through three layers that start at zero
        "data.renders=2",
        "data.demo_shapes=4",
        "data.grid=16",
    )
    main(name, *words, f"model.prior.encoder={encoders / kind}")
    main(name, *words)  # the run knows its encoder
    first, second = re.findall(r"prompts: (\d+) encoded, (\d+) ready", capsys.readouterr().out)
    assert first == second[::-1] and first[1] == "0"
    assert load_config(prior.Config, Path("run/config.yaml")).model.prior.embedding_scale == 1
    found = []
    for colour in ("red", "blue", "red"):
        Image.new("RGB", (20, 30), colour).save("photo.jpg")
        main(name, *words, "--sample=1", "--condition", f"a {colour} chair" if kind == "text" else "photo.jpg")
        found.append(latents().points)
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[1])


def test_an_encoder_may_move_but_not_change(main, encoders):
    main("prior", "model.prior.condition=text", f"model.prior.encoder={encoders / 'text'}")
    words = "prior", "model.prior.condition=text", "--sample=1", "--condition=a red chair"
    main(*words, f"model.prior.encoder={shutil.copytree(encoders / 'text', 'moved')}")
    for name, problem in (("other", "not those that this run"), ("image", "reads no text"), ("", "cannot load")):
        with pytest.raises(UserError, match=problem):
            main(*words, f"model.prior.encoder={encoders / name}")


def test_a_sentence_is_the_same_beside_a_longer_one(encoders):
    encoder = prior.Encoder("text", str(encoders / "text"), CPU)
    np.testing.assert_allclose(encoder(["a chair", "a red " * 600])[0], encoder(["a chair"])[0], atol=1e-6)


def test_without_transformers_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        prior.Encoder("text", None, CPU)


def test_a_library_that_a_tokenizer_lacks_is_named_in_one_line(encoders, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("\nSiglipTokenizer requires the SentencePiece library. Check out\nits page.")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lacking)
    with pytest.raises(UserError, match=r"^cannot load .*requires the SentencePiece library$"):
        prior.Encoder("text", str(encoders / "text"), CPU)


def beside(source):
    return Shape(source.name, "", "", lambda: np.random.default_rng(0).normal(size=(50, 3)), source=source)


def test_captions_as_editors_save_them(tmp_path):
    cloud = beside(tmp_path / "a.v2.ply")
    with pytest.raises(UserError, match=r"has no caption.*a\.v2\.txt"):
        conditions.captions_of(cloud)
    (tmp_path / "a.v2.txt").write_bytes("\ufeffa café\r\n chair \r\n".encode())
    assert conditions.captions_of(cloud) == ["a café chair"]
    problems = {b" \n": "empty", b"a" * 70_000: "limit"}
    problems |= {"a café".encode(encoding): "not in UTF-8" for encoding in ("utf-16", "cp1252")}
    problems["a chair".encode("utf-16-le")] = "not in UTF-8"
    for content, problem in problems.items():
        (tmp_path / "a.v2.txt").write_bytes(content)
        with pytest.raises(UserError, match=rf"a\.v2\.txt: .*{problem}"):
            conditions.captions_of(cloud)
    (tmp_path / "b.TXT").write_text("a sofa")
    assert conditions.captions_of(beside(tmp_path / "b.ply")) == ["a sofa"]


@pytest.mark.parametrize(
    "name, caption",
    [
        ("Kitchen/train/Chair_Wood_02.glb", "kitchen chair wood"),
        ("Assets/gltf/banner_patternA_blue.gltf.glb", "banner pattern blue"),
        ("chairs/BigFadedChair2.obj", "chairs big faded chair"),
        ("03001627/1a6f615e8b1b5ae4dbbc9440457e303e/models/model_normalized.obj", "chair"),
        ("bed/bed_0001.off", "bed"),
        ("000-001/8476c417-0df2-4cf5-bbe6-967222d1a42d.glb", ""),
        ("cafe\u0301 table.ply", "caf\u00e9 table"),
    ],
)
def test_a_name_gives_a_caption(name, caption):
    assert conditions.caption_from_name(name) == caption


def test_all_missing_and_faulty_prompts_are_named_at_once(tmp_path, capsys):
    shapes = [beside(tmp_path / name) for name in ("01.ply", "02.ply", "sofa.ply", "Red_Lamp.ply")]
    (tmp_path / "sofa.txt").write_text(" ")
    with pytest.raises(UserError, match=r"01\.txt.*02\.txt.*sofa\.txt: the caption is empty"):
        conditions.check_prompts(shapes, "text")
    conditions.check_prompts(shapes[3:], "text")
    assert '"red lamp" for Red_Lamp.ply' in capsys.readouterr().out
    conditions.check_prompts(shapes, "image")
    assert "rendered: 01.ply, 02.ply, sofa.ply, Red_Lamp.ply" in capsys.readouterr().out
    for name in ("01.png", "sofa.jpg"):
        (tmp_path / name).write_text("no picture")
    with pytest.raises(UserError, match=r"01\.png.*sofa\.jpg"):
        conditions.check_prompts(shapes, "image")


def test_a_tile_tells_accents_apart():
    assert not torch.equal(draw_prompt("é"), draw_prompt("è"))


def test_edited_captions_and_misread_conditions_are_remarked_on(main, encoders, capsys):
    for split, count in (("train", 4), ("val", 2)):
        Path("shapes", split).mkdir(parents=True)
        for i in range(count):
            np.save(f"shapes/{split}/{split}{i}.npy", np.random.default_rng([count, i]).normal(size=(64, 3)))
            Path(f"shapes/{split}/{split}{i}.txt").write_text("a red chair")
    words = "data.dataset=shapes", "model.prior.condition=text", f"model.prior.encoder={encoders / 'text'}"
    main("prior", "shapes", *words)
    Path("shapes/train/train0.txt").write_text("a blue chair")
    main("prior", "shapes", *words)
    assert "the training data has changed: 1 of 4" in capsys.readouterr().err
    with pytest.raises(UserError, match="is a file, but this model takes a sentence"):
        main("prior", "shapes", *words, "--sample=1", "--condition", "shapes/train/train0.txt")


def test_a_picture_beside_a_mesh_is_its_prompt_unless_it_is_its_texture(tmp_path):
    cloud = beside(write_obj(tmp_path, "model.png"))
    first, second = conditions.pictures_of(cloud, RENDERS)
    assert first != second
    Image.new("RGB", (5, 5), "blue").save(tmp_path / "model.Webp", lossless=True)
    assert [picture.getpixel((2, 2)) for picture in conditions.pictures_of(cloud, RENDERS)] == [(0, 0, 255)]
    write_obj(tmp_path, "skin.png")
    assert conditions.pictures_of(cloud, RENDERS)[0].tobytes() == Image.open(tmp_path / "model.png").tobytes()


def test_a_photo_is_turned_upright_and_padded(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert (np.array(conditions.read_picture(tmp_path / "a.jpg"))[..., 0] < 128).sum(0).tolist() == [0] * 10 + [
        40
    ] * 20 + [0] * 10


def test_captions_name_family_and_colour_and_a_pair_can_be_left_out():
    assert [demo_shapes.colour_name(x) for x in np.array([[1, 0, 0.1], [0.5, 0.5, 0], [0, 0.2, 1]])] == [
        "red",
        "yellow",
        "blue",
    ]
    shapes = built_in_clouds(128)
    assert all(cloud.category in caption for cloud in shapes["val"] for caption in conditions.captions_of(cloud))
    gone = set(shapes["train"]) - set(conditions.leave_out(shapes, ["Green chair"], must_match=True)["train"])
    assert {conditions.captions_of(cloud)[0] for cloud in gone} == {"a green chair"}
    with pytest.raises(UserError, match="amp, which is in no"):
        conditions.leave_out(shapes, ["amp"], must_match=True)


# ---- Using a model ---------------------------------------------------------------------------------------------------


def test_slerp_follows_a_circle_and_pairing_undoes_a_shuffle():
    angles = torch.tensor([0, 0.3, 1]) * torch.pi / 2
    blended = prior.slerp(*torch.eye(2), torch.tensor([0, 0.3, 1]))
    torch.testing.assert_close(blended, torch.stack([angles.cos(), angles.sin()], 1))
    points = torch.randn(30, 3)
    shuffled = points[torch.randperm(30)] + 5
    torch.testing.assert_close(shuffled[prior.paired(points, shuffled)], points + 5)


def test_between_a_shape_and_itself_the_flow_comes_back():
    config = load_config(prior.Config, ROOT / "tests/configs/prior.yaml", ["model.sampler.tolerance=1e-5"])
    torch.manual_seed(0)
    model = prior.LION(config)
    for weight in model.average.parameters():
        weight.normal_(0, 0.15)
    shape = prior.Latents(*(torch.randn(1, *sides) for sides in model.layout[1:3]))
    found = prior.interpolate(model, config, shape, shape)
    torch.testing.assert_close(found.points, shape.points.expand_as(found.points), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "name, suffix", [("prior", "ply"), pytest.param("prior_primitives", "glb", marks=pytest.mark.slow)]
)
def test_an_interpolation_ends_at_the_reconstructions_and_the_docs_python_runs(main, tmp_path, name, suffix):
    trimesh.creation.box([1, 2, 1]).export("chair.glb")
    trimesh.creation.icosphere(1).export("ball.obj")
    main(name)
    main(name, "--interpolate", "chair.glb", "ball.obj", "model.sampler.between=1", "data.grid=16")
    model, config = prior.load_run("run")
    found = latents("run/interpolation").points
    for end, file in ((0, "chair.glb"), (2, "ball.obj")):
        torch.testing.assert_close(found[end].sort(0)[0], prior.encode_file(model, config, file).points[0].sort(0)[0])
    assert len(found) == 3 and (tmp_path / "run/interpolation/strip.png").exists()
    with pytest.raises(UserError, match=f"missing.{suffix}"):
        main(name, "--interpolate", "chair.glb", f"missing.{suffix}")

    (code,) = re.findall(r"(?m)^    from pathlib import Path\n(?:    .*\n|\n)+", (ROOT / "docs/prior.md").read_text())
    exec(textwrap.dedent(code).replace("runs/prior_demo", "run"), names := {})
    assert names["cloud"].shape == (config.data.num_points, 3) and len(latents("my_samples").points) == 4


def test_a_prompt_that_cannot_be_meant_is_refused(encoders, main):
    words = "prior", "model.prior.condition=text", f"model.prior.encoder={encoders / 'text'}"
    main(*words)
    for prompt, message in ((["\N{CHAIR}!"], "knows no word"), (["red", "chair"], "needs quotes")):
        with pytest.raises(UserError, match=message):
            main(*words, "--sample=1", "--condition", *prompt)


def test_text_is_cut_to_the_places_that_a_two_tower_model_has(encoders, tmp_path):
    import transformers

    towers = {"text_config": TINY | {"vocab_size": 99, "max_position_embeddings": 64}}
    towers["vision_config"] = TINY | {"image_size": 16, "patch_size": 8}
    shutil.copytree(encoders / "text", tmp_path / "siglip")  # for a tokenizer that states no limit
    transformers.SiglipModel(transformers.SiglipConfig(**towers)).save_pretrained(tmp_path / "siglip")
    assert prior.Encoder("text", str(tmp_path / "siglip"), CPU)(["a red chair " * 50]).shape == (1, 8)
