import dataclasses
from pathlib import Path

import pytest
import yaml

from common.core.config import CONFIGS, flatten, load_config, split_overrides
from common.core.errors import UserError
from common.core.order import random_for
from common.training.run_folder import run_folder
from train_srt import Config

CLEAN = "training:\n  lr: 0.0003\n  max_it: 4000000\n  print_every: 10\n  backup_every: 10\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(Config, tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0003", "3e-4").replace("4000000", "4e6"),
        CLEAN.replace("4000000", "4_000_000").replace(": 10", ": 010"),
        CLEAN + "data:\nmodel:\n  args:\n",
        "training:\n  <<: {lr: 0.1, max_it: 4e6}\n  lr: 3e-4\n  print_every: &often 10\n  backup_every: *often\n",
    ],
)
def test_configs_as_people_save_them(load, text):
    training = load(text).training
    assert (training.lr, training.max_it, training.print_every, training.backup_every) == (3e-4, 4_000_000, 10, 10)
    assert type(training.max_it) is int and load(text) == load(CLEAN)


@pytest.mark.parametrize(
    "text, message",
    [
        ("training:\n  lr_warmpu: 1", r"run.yaml: unknown key training.lr_warmpu; did you mean training.lr_warmup\?"),
        ("trainig:\n  lr: 1", "did you mean training.lr"),
        ("data:\n  batch_size: 1", "did you mean training.batch_size"),
        ("training.lr: 1", "nested sections"),
        ("training:\n  lr: 1\n  lr: 2", "line 3: repeated key lr"),
        ("training:\n\tlr: 1", "line 2: a tab"),
        ("training: 3", "training must be a section"),
        ("", "run.yaml: it is empty"),
        ("- 1", "sections data, model and training"),
        ("training:\n  lr:", "training.lr needs a value"),
        ("training:\n  lr: 0,001", "training.lr must be a number"),
        ("training:\n  lr: nan", "training.lr must be finite"),
        ("training:\n  lr: 0", "training.lr must be above 0"),
        ("training:\n  batch_size: true", "training.batch_size must be a number"),
        ("training:\n  batch_size: 2.5", "training.batch_size must be a whole number"),
        ("training:\n  batch_size: -1", "training.batch_size must be at least 1"),
        ("training:\n  max_it: 1e999999999", "training.max_it must be finite"),
        ("training:\n  compile: 1", "training.compile must be true or false"),
        ("training:\n  model_selection_metric: mse", "training.model_selection_mode must be minimize"),
        ("data:\n  dataset: MSN", "data.dataset must be one of msn"),
        ("data:\n  image_size: [1, 2, 3]", "data.image_size must be a list of 2"),
        ("model:\n  args: {heads: 12}", "so2 is 96, but dim / heads is 64"),
        ("seed: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("#" * 300_000, "limit of 256 KiB"),
        ("seed: " + "[" * 5000, "limit of 32 levels"),
        ("a0: &a0 {k: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)), "limit of"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_overrides_win_and_take_the_blame(load):
    config = load(CLEAN, "training.lr=1e-2", "data.image_size=[8, 9]", "data.path=/a: b #1", "data.eval_index=007")
    assert (config.training.lr, config.training.max_it, config.data.image_size) == (0.01, 4_000_000, (8, 9))
    assert (config.data.path, config.data.eval_index) == ("/a: b #1", "007")
    with pytest.raises(UserError, match=r"^training.lr=fast: training.lr must be a number"):
        load(CLEAN, "training.lr=fast")
    with pytest.raises(UserError, match=r"did you mean training.lr"):
        load(CLEAN, "lr=1")
    with pytest.raises(UserError, match="set twice"):
        load(CLEAN, "seed=1", "seed=2")


@pytest.mark.parametrize("seed", range(10))
def test_a_config_survives_being_saved_or_typed_out(load, seed):
    rng, config = random_for(seed), Config()
    config.training.lr, config.training.max_it = float(10 ** rng.uniform(-9, 1)), int(rng.integers(1, 2**62))
    config.data.path = "/" + "".join(rng.choice(list("ab 0.:#=[é'"), 8))
    values = dataclasses.asdict(config)
    assert load(yaml.safe_dump(values)) == config
    typed = {key: list(value) if isinstance(value, tuple) else value for key, value in flatten(values).items()}
    assert load("data:", *(f"{key}={'null' if value is None else value}" for key, value in typed.items())) == config


def test_overrides_may_stand_anywhere():
    words = ["seed=1", "c.yaml", "--speed_test", "data.path=x", "--outdir", "lr=0.1", "./lr=2"]
    assert split_overrides(words) == (["seed=1", "data.path=x"], ["c.yaml", "--speed_test", *words[4:]])


@pytest.mark.parametrize(
    "config, outdir, seed, folder",
    [
        ("configs/msn.yaml", None, None, "runs/msn"),
        ("configs/msn.yaml", None, 0, "runs/msn/seed0"),
        ("configs/msn.yaml", Path("out"), 3, "out/seed3"),
        ("theirs/gta/config.yaml", None, None, "runs/gta"),
        ("runs/msn/seed3/config.yaml", None, None, "runs/msn/seed3"),
        ("runs/msn/seed3/config.yaml", None, 4, "runs/msn/seed4"),
    ],
)
def test_run_folder(config, outdir, seed, folder):
    assert run_folder(Path(config), outdir, seed) == Path(folder)


def test_every_config_opens_with_what_it_is_for():
    assert [path.name for path in CONFIGS.glob("*.yaml") if not path.read_text().startswith("# ")] == []
