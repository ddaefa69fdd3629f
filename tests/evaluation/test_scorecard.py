"""What --eval-only keeps."""

import csv
import json

import numpy as np
import pytest
import torch

import train_srt
from common.evaluation.metrics import psnr, without_border
from common.evaluation.scorecard import Evaluation, Scorecard, keep, read_csv, write_csv
from common.formats.images import read_rgb
from tests.jobs import contents


def kept(folder, score=20.0, weight=0.0, data=1, protocol=None, scoring=None, config=None, name="a"):
    card = Scorecard(pictures_in=folder)
    card.add((0, 1), {"psnr": score}, torch.zeros(2, 2, 3), torch.ones(2, 2, 3), scene=name, view=1)
    checkpoint = {"it": 5, "t": 1.0, "model": {"w": torch.tensor(weight)}} | (scoring or {})
    config = config or train_srt.Config()
    keep(
        card,
        {"psnr": score},
        Evaluation("s", config, folder / "model.pt", checkpoint, "val", data, protocol or {}),
        folder,
    )
    return sorted((folder / "eval").iterdir())


def test_only_the_same_evaluation_is_replaced(tmp_path):
    assert len(kept(tmp_path)) == len(kept(tmp_path, score=20.000001)) == 1
    changes = [{"weight": 1.0}, {"data": 2}, {"protocol": {"max_eval": 3}}, {"score": 21.0}]
    changes += [
        {"config": train_srt.Config(seed=1)},
        {"config": train_srt.Config(data=train_srt.DataConfig(downsample=1))},
    ]
    for count, change in enumerate(changes, 2):
        before = contents(tmp_path)
        assert len(kept(tmp_path, **change)) == count and before.items() <= contents(tmp_path).items()
    assert len(kept(tmp_path, config=train_srt.Config(data=train_srt.DataConfig(path="moved")))) == count


def test_a_best_checkpoint_on_the_items_that_selected_it_gets_a_warning(tmp_path, capsys):
    best = {"scores": {}, "scoring": {"held_out": 1}}
    kept(tmp_path, data=2, scoring=best)
    assert not capsys.readouterr().err
    kept(tmp_path, data=1, scoring=best)
    assert "report model.pt" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, capsys):
    (tmp_path / "eval").write_text("mine")
    about = Evaluation("s", train_srt.Config(), tmp_path, {"it": 1, "t": 1, "model": {}}, "val", 1, {})
    keep(Scorecard(), {"psnr": 1.0}, about, tmp_path)
    assert "not kept" in capsys.readouterr().err and (tmp_path / "eval").read_text() == "mine"


@pytest.mark.parametrize("name", ["../../up", "é" * 300, "a\udcff"])
def test_any_name_gives_a_picture_inside_the_folder(tmp_path, name):
    (place,) = kept(tmp_path, name=name)
    assert [path.parent for path in sorted(tmp_path.rglob("*.png"))] == [place / "prediction", place / "truth"]


@pytest.mark.parametrize("name", ["=1+1", " @SUM(A1)", "-2+cmd", "+x", "0012", "1e5", "3/4", "TRUE", "'quoted"])
def test_a_name_stays_text_in_a_spreadsheet(tmp_path, name):
    write_csv(tmp_path / "a.csv", [{"scene": name, "view": 'a,"b";=c', "psnr": -1.5}])
    with open(tmp_path / "a.csv", newline="") as file:
        assert list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))[1] == ["'" + name, 'a,"b";=c', -1.5]
    assert read_csv(tmp_path / "a.csv")[0]["scene"] == name


@pytest.mark.parametrize("height, width", [(378, 504), (30, 70), (9, 11)])
def test_a_border_of_a_tenth_is_the_one_that_papers_cut(height, width):
    image = torch.rand(height, width, 1)
    rows, columns = height // 10, width // 10
    assert torch.equal(without_border(image, 0.1), image[rows : height - rows, columns : width - columns])


@pytest.mark.slow
@pytest.mark.every_script
def test_the_rows_give_the_printed_means_on_one_rank_and_on_two(copy, vgg):
    """The pictures give the rows, too."""
    words = dict.fromkeys(["srt", "cascade", "nerf"], ("--lpips", "--save-images", f"training.vgg={vgg}"))
    words["vae"] = ["--save-images"]
    words = ["--max-eval", 3, *words.get(copy.name, [])]
    printed = copy.scores(*words)
    (place,) = (copy.folder / "eval").iterdir()
    summary, rows = json.loads((place / "scores.json").read_text()), read_csv(place / "items.csv")
    assert place.name.startswith("val_0000012_") and summary["scores"].items() <= printed.items()
    assert summary["items"] == len({row["id"][:4] for row in rows}) > 1 and summary["checkpoint"]["is_this_runs"]
    for key in rows[0].keys() & {"mse", "lpips", "ssim", "loss"} | {"loss" if "loss" in printed else "mse"}:
        assert np.mean([float(row[key]) for row in rows]) == pytest.approx(printed[key])
    if "--lpips" in words:
        for row in rows:
            predicted, truth = (read_rgb(place / kind / f"{row['id']}.png") / 255 for kind in ("prediction", "truth"))
            assert psnr(torch.tensor((predicted - truth) ** 2).mean()) == pytest.approx(float(row["psnr"]), abs=0.05)
        assert 0 < printed["lpips"] < 1.5

    if copy.name == "srt":  # test_ranks.py has the others' means
        alone = contents(place.rename(copy.folder / "alone"))
        assert copy.scores(*words, ranks=2) == printed
        assert sorted(contents(place).values()) == sorted(alone.values())
