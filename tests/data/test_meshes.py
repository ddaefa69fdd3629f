import inspect
import shutil

import numpy as np
import pytest
import torch

from common.core.errors import UserError
from common.core.files import find_files
from common.core.loader import split_of
from common.data import cache, fitting
from common.data.shapes import FIT_CODE, fit_folder, fitting_code, folder_meshes
from common.formats import meshes
from common.formats.primx import map_primitives, read_cubes, read_primitives
from common.geometry import surfaces
from tests.mesh_files import quadrants, write_boxes, write_obj


@pytest.fixture
def data(tmp_path):
    write_boxes(tmp_path / "data", range(1))
    write_obj(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def summary(data, tmp_path, capsys):
    def run(folder=data, count=8):
        fit_folder(folder, tmp_path / "cache", count)
        return capsys.readouterr().out.splitlines()[-1].split(": ")[1]

    return run


def test_fits_are_keyed_by_content_and_settings(data, tmp_path, summary):
    before = sorted(data.rglob("*"))
    assert summary() == "2 prepared, 0 ready, 0 skipped"
    assert len(list((tmp_path / "cache").rglob("*.pt"))) == 2 and sorted(data.rglob("*")) == before
    assert summary() == summary(shutil.copytree(data, tmp_path / "moved")) == "0 prepared, 2 ready, 0 skipped"
    quadrants().rotate(90).save(data / "skin.png")
    assert summary() == "1 prepared, 1 ready, 0 skipped"
    assert summary(count=9) == "2 prepared, 0 ready, 0 skipped"


def test_a_texture_that_turns_up_is_used(data, tmp_path, summary, capsys):
    (data / "skin.png").unlink()
    fit_folder(data, tmp_path / "cache", 8)
    assert "model.obj: skin.png not found" in capsys.readouterr().err
    quadrants().save(data / "skin.png")
    assert summary() == "1 prepared, 1 ready, 0 skipped"


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:9000] + b"x" * 9 + b[9009:], lambda b: b""]
)
def test_a_damaged_fit_is_made_again(tmp_path, summary, damage):
    summary()
    file = next((tmp_path / "cache").glob("*.pt"))
    content = file.read_bytes()
    file.write_bytes(damage(content))
    assert summary() == "1 prepared, 1 ready, 0 skipped"
    assert file.read_bytes() == content


def test_unreadable_files_are_skipped_by_name_and_counted(data, tmp_path, capsys):
    (data / "cut.glb").write_bytes(b"glTF\x02")
    (data / "cloud.obj").write_text("v 0 0 0\n")
    (data / "._model.obj").write_bytes(b"\0")
    torch.save({"weights": torch.ones(1)}, data / "other.pt")
    assert sorted(fit_folder(data, tmp_path / "cache", 8)) == ["0/model.off", "model.obj"]
    out, err = capsys.readouterr()
    assert out.endswith("2 prepared, 0 ready, 3 skipped\n")
    assert "cloud.obj: it has no faces" in err and "cut.glb: cannot be read" in err and "other.pt: it holds no" in err


def test_the_cache_may_not_lie_in_the_data(data):
    with pytest.raises(UserError, match="inside the data folder"):
        fit_folder(data, data / "cache", 8)


def test_primx_files_are_used_as_they_are(tmp_path):
    (tmp_path / "data").mkdir()
    states = [{"srt_param": torch.rand(n, 4).half(), "feat_param": torch.rand(n, 3072).half()} for n in (3, 5)]
    for number, state in enumerate(states):
        torch.save({"model_state_dict": state}, tmp_path / f"data/{number}.pt")
    shapes = [
        shape
        for split in folder_meshes(str(tmp_path / "data"), str(tmp_path / "cache"), 2048).values()
        for shape in split
    ]
    for shape, state in zip(sorted(shapes), states, strict=True):
        assert shape.size == len(state["srt_param"]) and torch.equal(
            shape.fit()[0].values.flatten(1), state["feat_param"]
        )
    assert not list((tmp_path / "cache").rglob("*.pt"))


def test_splits_are_about_80_10_10_and_stay_when_meshes_are_added(tmp_path):
    splits = [split_of(str(number)) for number in range(5000)]
    assert [splits.count(name) / 5000 for name in ("train", "val", "test")] == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    found = []
    for numbers in (range(8), range(8, 14)):
        write_boxes(tmp_path / "data", numbers)
        shapes = folder_meshes(str(tmp_path / "data"), str(tmp_path / "cache"), 4)
        found.append({(shape.name, split) for split in shapes for shape in shapes[split]})
    assert len(found[1]) == 14 and found[0] < found[1]


def test_linked_folders_are_followed_once(data, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/data").symlink_to(data)
    (data / "loop").symlink_to(data)
    assert find_files(tmp_path / "links", [".obj"]) == [tmp_path / "links/data/model.obj"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("interleaved", [True, False])
def test_parts_of_a_file_equal_the_whole_one_however_its_tensors_lie(tmp_path, dtype, zipped, interleaved):
    for count in (5, 7):  # the file is replaced
        srt, values = torch.rand(count + 1, 4 + 3072).to(dtype).split([4, 3072], 1)
        srt, values = (part[1:] if interleaved else part.contiguous()[1:] for part in (srt, values))
        state = {"srt_param": torch.nn.Parameter(srt), "feat_param": values}
        content = {"other": torch.ones(3), "loss": np.float64(1), "model_state_dict": state}
        torch.save(content, file := tmp_path / "fit.pt", _use_new_zipfile_serialization=zipped)
        whole, numbers = read_primitives(file), [count - 1, 0, 2, 2]
        torch.testing.assert_close(map_primitives(file), whole, rtol=0, atol=0)
        torch.testing.assert_close(list(read_cubes(file, numbers)), [x[numbers] for x in whole[0]], rtol=0, atol=0)


def test_a_bug_in_the_fitting_code_is_not_blamed_on_the_mesh(tmp_path, monkeypatch):
    write_boxes(tmp_path / "data", range(1))
    monkeypatch.setattr(fitting, "place_cubes", lambda *_: {}["typo"])
    with pytest.raises(RuntimeError, match=r"the fitting code failed on .*model.off") as caught:
        fit_folder(tmp_path / "data", tmp_path / "cache", 8)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("module", [fitting, surfaces, meshes])
def test_an_edit_to_the_fitting_code_gives_new_fits_and_a_comment_does_not(tmp_path, summary, monkeypatch, module):
    summary()
    for number, (line, new) in enumerate([("\n# a note\n", 0), ("LONGEST_SIDE = 2\n", 2)]):
        edited = tmp_path / f"edited{number}.py"
        edited.write_text(inspect.getsource(module) + line)
        monkeypatch.setattr(module, "__file__", str(edited))
        assert summary() == f"{new} prepared, {2 - new} ready, 0 skipped"


def test_the_fitting_code_is_that_of_its_version():
    """After an edit, set FIT_CODE to the new value. Raise FIT_VERSION too if fits have changed."""
    assert fitting_code() == FIT_CODE


def test_fitting_takes_the_jobs_cores_and_not_the_nodes(data, summary, monkeypatch):
    asked = []
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(
        cache, "prefetch", lambda make, indices, workers, _: asked.append(workers) or map(make, indices)
    )
    summary()
    assert asked in ([1], [0])  # 0 under a quota of one core
