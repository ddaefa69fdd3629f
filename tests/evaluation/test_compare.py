import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import train_prior
import train_srt
from common import compare
from common.compare import Shown, most_different, telling_crop
from common.core.errors import UserError
from common.evaluation.scorecard import Evaluation, Scorecard, keep, read_csv
from common.evaluation.tables import Column
from tests.jobs import FIXTURES


def evaluate(folder, psnr, split="test", it=10, data=1, protocol=None, pictures=False, checkpoint=None, **more):
    """A kept evaluation, in which `psnr` is [scenes, views]."""
    card = Scorecard(pictures_in=folder if pictures else None)
    for (scene, view), value in np.ndenumerate(psnr):
        images = torch.rand(12, 18, 3), torch.full((12, 18, 3), 0.5)
        card.add((scene, view), {"psnr": float(value)}, *images, scene=f"${scene}^", view=view)
    stored = {"it": it, "t": 2.0, "model": {}} | more.pop("stored", {})
    path = checkpoint or folder / "model.pt"
    about = Evaluation("s", more.pop("config", train_srt.Config()), path, stored, split, data, protocol or {})
    keep(card, {"psnr": np.mean(psnr).item()} | more, about, folder)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command, which gives the table's rows and the warnings."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["compare", *map(str, words), "--out", str(tmp_path / "out")])
        compare.main()
        return read_csv(tmp_path / "out/table.csv"), capsys.readouterr().err

    return run


def test_seeds_are_averaged_and_scenes_are_paired(tmp_path, run):
    psnr = np.random.default_rng(0).normal(25, 1, (2, 3, 7, 4))  # runs, seeds, scenes, views
    for number, seed in np.ndindex(2, 3):
        evaluate(tmp_path / f"run{number}/seed{seed}", psnr[number, seed])
    (first, second, difference), warnings = run(tmp_path / "run0", tmp_path / "run1")
    for row, values in zip((first, second), psnr.mean((2, 3)), strict=True):
        assert [float(row[key]) for key in ("psnr", "psnr_std")] == pytest.approx([values.mean(), values.std(ddof=1)])
    interval = stats.ttest_rel(*psnr.mean((1, 3))[::-1]).confidence_interval()
    assert [float(difference[key]) for key in ("psnr_low", "psnr_high")] == pytest.approx(interval)
    assert (first["run"], first["seeds"], warnings) == ("run0", "3", "")


def test_the_views_of_a_lone_scene_are_its_items(tmp_path, run):
    rows, _ = run(evaluate(tmp_path / "a", [[20, 22, 24]]), evaluate(tmp_path / "b", [[21, 24, 27]]))
    assert float(rows[2]["psnr_high"]) == pytest.approx(2 + 4.3027 / 3**0.5, abs=1e-3)


def test_the_best_is_bold_whichever_way_is_better(tmp_path, run):
    first = evaluate(tmp_path / "a", [[20]], lpips=0.1, mine=1.0, **{"1nna": 0.3})
    second = evaluate(tmp_path / "b", [[21]], lpips=0.2, mine=2.0, **{"1nna": 0.6})
    run(first, second, evaluate(tmp_path / "c", [[21.001]], lpips=np.nan))
    text = (tmp_path / "out/table.md").read_text()
    assert "| 20.00 | **0.100** | 0.300 |" in text and "| **21.00** | 0.200 | **0.600** |" in text
    assert "| **21.00** | n/a | n/a |" in text
    assert r"\textbf{21.00} & 0.200 & \textbf{0.600}" in (tmp_path / "out/table.tex").read_text()
    for score, is_bold in (("mine", False), ("mine:low", True)):
        run(first, second, "--scores", score)
        assert ("**1.000**" in (tmp_path / "out/table.md").read_text()) == is_bold


@pytest.mark.parametrize(
    "change, word", [({"data": 2}, "data"), ({"split": "val"}, "split"), ({"protocol": {"max_eval": 2}}, "max_eval")]
)
def test_other_data_or_settings_get_a_warning_in_the_table_too(tmp_path, run, change, word):
    first = evaluate(tmp_path / "a", [[20], [21]], protocol={"max_eval": None})
    rows, warnings = run(first, evaluate(tmp_path / "b", [[22], [24]], **{"protocol": {"max_eval": None}} | change))
    assert f"scored on different data or settings: {word} is" in warnings
    assert all("Warning" in (tmp_path / f"out/table.{kind}").read_text() for kind in ("md", "tex"))
    assert len(rows) == (2 if word == "data" else 3)


def test_it_takes_the_newest_evaluation_on_the_split_that_the_runs_share(tmp_path, run):
    first, second = tmp_path / "a", tmp_path / "b"
    evaluate(first, [[2]], split="val", it=10)
    evaluate(first, [[1]], split="val", it=20)
    evaluate(first, [[3]], split="test", it=20)
    evaluate(first, [[4]], split="val", it=30, checkpoint=tmp_path / "other.pt")
    (first / "metrics.jsonl").write_text('{"it": 20, "t": 1, "split": "train", "loss": 1}\n[1]\n{"it": 2')
    evaluate(second, [[5]], split="val")
    assert [row["psnr"] for row in run(first, second)[0]] == ["1.0", "5.0"]
    assert run(first)[0][0]["psnr"] == "3.0" and run(first, "--split", "val")[0][0]["psnr"] == "1.0"
    assert run(next(first.glob("eval/val_0000030*")))[0][0]["psnr"] == "4.0"
    assert "has trained on to it 20" in run(next(first.glob("eval/val_0000010*")))[1]


def test_seeds_at_different_steps_or_without_scores_are_named(tmp_path, run):
    evaluate(tmp_path / "a/seed0", [[1]], it=10)
    evaluate(tmp_path / "a/seed1", [[1]], it=20)
    (tmp_path / "a/seed2").mkdir()
    rows, warnings = run(tmp_path / "a")
    assert (
        rows[0]["seeds"] == "2" and "the step is 10 for a/seed0" in warnings and "seed2 has no test scores" in warnings
    )
    with pytest.raises(UserError, match="holds no scores"):
        run(tmp_path / "a/seed2")


def test_names_stay_text_in_every_format(tmp_path, run):
    name = r"=a|b_c$\x$ <i>%&"
    folders = [evaluate(tmp_path / each, [[1, 2], [3, 5]], pictures=True) for each in (name, "b")]
    run(*folders)
    assert r"| =a\|b\_c\$\\x\$ &lt;i&gt;%&amp; |" in (tmp_path / "out/table.md").read_text()
    latex = r"=a\textbar{}b\_c\$\textbackslash{}x\$ \textless{}i\textgreater{}\%\& &"
    assert latex in (tmp_path / "out/table.tex").read_text()
    assert f'"\'{name}"' in (tmp_path / "out/table.csv").read_text()
    assert np.array(Image.open(tmp_path / "out/pictures.png")).std() > 10


@pytest.mark.parametrize("name", ["srt", "nerf", "vae", "prior"])
def test_a_released_run_gives_its_last_scores_and_its_curves(tmp_path, run, name):
    folder = FIXTURES / "format_1" / name
    last = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()][-1]
    key = "1nna" if name == "prior" else "psnr"
    rows, warnings = run(folder, shutil.copytree(folder, tmp_path / "copy"))
    assert [float(row[key]) for row in rows] == [last[key]] * 2 and not warnings
    assert np.array(Image.open(tmp_path / "out/curves.png")).std() > 10


def test_released_runs_on_other_data_get_a_warning(tmp_path, run):
    other = shutil.copytree(FIXTURES / "format_1/srt", tmp_path / "other")
    stored = torch.load(other / "model.pt")
    torch.save(stored | {"data_files": stored["data_files"] + 1, "command": ["--max-eval=2"]}, other / "model.pt")
    _, warnings = run(FIXTURES / "format_1/srt", other)
    assert "data is" in warnings and "max_eval is None for srt, but 2 for other" in warnings
    assert "scores from the log" in run(other, evaluate(tmp_path / "new", [[1]], split="val"))[1]


def test_pictures_show_the_items_and_the_place_that_differ_most(tmp_path):
    (tmp_path / "truth").mkdir()
    gaps = {"a0": 5, "a1": -6, "b0": 1, "c0": -2}
    for item in gaps:
        Image.new("RGB", (2, 2)).save(tmp_path / f"truth/{item}.png")
    runs = [Shown("", tmp_path, {x: {"scene": x[0], "psnr": sign * gap} for x, gap in gaps.items()}) for sign in (0, 1)]
    assert most_different(runs, Column("psnr", np.inf), 4) == ["a1", "c0", "b0", "a0"]
    errors = np.ones((2, 12, 18))
    errors[1, 7:11, 13:17] = 0
    assert telling_crop(errors) == (slice(7, 11), slice(13, 17))


def test_an_evaluation_of_an_earlier_run_in_the_folder_is_passed_over(tmp_path, run):
    folder = shutil.copytree(FIXTURES / "format_1/srt", tmp_path / "a")
    logged = run(folder)[0][0]["psnr"]
    evaluate(folder, [[99]], stored={"run_id": "deleted"})
    assert run(folder)[0][0]["psnr"] == logged
    evaluate(folder, [[50]], it=11, stored={"run_id": torch.load(folder / "model.pt")["run_id"]})
    assert run(folder)[0][0]["psnr"] == "50.0"


def test_one_seeds_test_scores_are_not_averaged_with_anothers_validation(tmp_path, run):
    first, _ = (shutil.copytree(FIXTURES / "format_1/srt", tmp_path / f"a/seed{seed}") for seed in (0, 1))
    logged = run(first)[0][0]["psnr"]
    evaluate(first, [[99]], stored={"run_id": torch.load(first / "model.pt")["run_id"]})
    rows, warnings = run(tmp_path / "a")
    assert rows[0]["psnr"] == logged and not warnings


def test_the_sampler_is_part_of_the_way_of_scoring(tmp_path, run):
    usual, other = train_prior.Config(), train_prior.Config()
    other.model.sampler.guidance = 3
    first = evaluate(tmp_path / "a", [[1]], config=usual)
    second = evaluate(tmp_path / "b", [[2]], config=other)
    assert "model.sampler.guidance is" in run(first, second)[1]
    evaluate(second, [[3]], config=usual, it=5)
    assert run(first, second)[0][1]["psnr"] == "3.0"


def test_a_selected_checkpoint_gets_a_warning_and_chores_get_none(tmp_path, run):
    for seed in (0, 1):
        folder = evaluate(tmp_path / f"a/seed{seed}", [[1]], split="val", stored={"scores": {}})
        (folder / "config.yaml").write_text(f"training: {{num_workers: {seed}}}")
    warnings = run(tmp_path / "a")[1]
    assert "scores flatter" in warnings and "num_workers" not in warnings


def test_pictures_come_from_the_same_evaluation_without_lpips(tmp_path, run):
    evaluate(tmp_path / "a", [[1]], pictures=True, protocol={"full_scale": True})
    evaluate(tmp_path / "a", [[1]], protocol={"full_scale": True}, lpips=0.1)
    assert run(tmp_path / "a")[0][0]["lpips"] == "0.1" and (tmp_path / "out/pictures.png").exists()


def table_of(tmp_path):
    return (tmp_path / "out/table.md").read_text()


@pytest.mark.parametrize("pattern", ["*", "*/*"])
def test_methods_get_a_column_for_each_scene_and_their_mean(tmp_path, run, pattern):
    scores = {"a": {"fern": 25, "lego": 32, "ship": 20}, "b": {"fern": 24, "lego": 35, "ship": 24}, "c": {"lego": 30}}
    for method, own in scores.items():
        for scene, psnr in own.items():
            for seed in (0, 1):
                evaluate(tmp_path / f"runs/{method}/{scene}/seed{seed}", [[psnr - 1 + 2 * seed]], data=ord(scene[0]))
    (tmp_path / "papers.csv").write_text("Method,Scene,PSNR\nNeRF,fern,26\nNeRF,lego,31\nNeRF,ship,21\nNeRF,mic,99\n")
    rows, warnings = run(
        *sorted(tmp_path.glob(f"runs/{pattern}")), "--baseline", "b", "--published", tmp_path / "papers.csv"
    )
    assert not warnings and [row["run"] for row in rows] == ["a", "b", "c", "NeRF", "a less b"]
    assert "| 24.00 ± 1.41 | **35.00** ± 1.41 | **24.00** ± 1.41 | **27.67** |" in table_of(tmp_path)
    assert "| n/a | 30.00 ± 1.41 | n/a | n/a |" in table_of(tmp_path)
    assert "| **26.00** | 31.00 | 21.00 | 26.00 |" in table_of(tmp_path)
    interval = stats.ttest_rel([25, 32, 20], [24, 35, 24]).confidence_interval()
    assert [float(rows[-1][key]) for key in ("psnr_low", "psnr_high")] == pytest.approx(interval)


def test_one_evaluation_of_several_scenes_can_be_spread_out(tmp_path, run):
    rows, _ = run(evaluate(tmp_path / "a", [[20, 22], [30, 34]]), "--by-scene")
    assert [float(rows[0][key]) for key in ("$0^/psnr", "$1^/psnr", "psnr")] == [21, 32, 26.5]


def test_nothing_is_bold_among_scores_of_other_data(tmp_path, run):
    run(evaluate(tmp_path / "fern", [[25]], data=1), evaluate(tmp_path / "lego", [[32]], data=2))
    assert "**" not in table_of(tmp_path)


def test_a_sweeps_rows_are_named_by_the_keys_that_differ(tmp_path, run):
    for trial, (lr, seed) in enumerate([(0.1, 0), (0.2, 0), (0.1, 1)]):
        folder = evaluate(tmp_path / f"sweep/id{trial}", [[20 + trial]])
        (folder / "config.yaml").write_text(f"seed: {seed}\ntraining: {{lr: {lr}, max_it: 9, num_workers: {trial}}}")
    rows, warnings = run(tmp_path / "sweep")
    assert [(row["run"], row["seeds"], row["psnr"]) for row in rows] == [
        ("lr=0.1", "2", "21.0"),
        ("lr=0.2", "1", "21.0"),
    ]
    assert not warnings
