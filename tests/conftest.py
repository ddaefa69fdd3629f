import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from common.evaluation.metrics import LPIPS
from tests.jobs import MODES, SCRIPTS, Job

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests of `finished` are of what the scripts share, which test_siblings.py shows to be the same in all.

    So they run on train_srt.py alone, unless they are marked `every_script`. On any other script they are slow.
    """

    def script_of(item):
        return item.callspec.params.get("finished", "srt") if hasattr(item, "callspec") else "srt"

    items[:] = [item for item in items if script_of(item) == "srt" or item.get_closest_marker("every_script")]
    for item in items:
        if script_of(item) != "srt":
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=SCRIPTS + MODES)
def finished(request, tmp_path_factory):
    """An unbroken run of 12 steps. Tests leave it as it is."""
    job = Job(request.param, tmp_path_factory.mktemp(request.param) / "run")
    job.run()
    return job


@pytest.fixture
def job(finished, tmp_path):
    return Job(finished.name, tmp_path / "run")


@pytest.fixture
def copy(finished, job):
    shutil.copytree(finished.folder, job.folder)
    return job


@pytest.fixture
def real_data():
    """A folder of data sets that cannot be committed.

    shapenet_views/                      some objects of NMR
    scenes/beer/                         a capture with both a COLMAP model and poses_bounds.npy
    meshes/khronos/BoxVertexColors.glb   the glTF sample
    point_metrics/                       small sets of clouds, with reference scores
    """
    folder = os.environ.get("TRAIN3D_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("TRAIN3D_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def vgg(tmp_path_factory):
    """A folder with a VGG16 of random weights, which needs no download."""
    folder = tmp_path_factory.mktemp("vgg")
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in LPIPS().features.state_dict(prefix="features.").items():
        weights[name] = (
            torch.randn(weight.shape, generator=generator) * (2 / weight[0].numel()) ** 0.5 * (weight.ndim > 1)
        )
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path_factory, monkeypatch):
    """For the caches and runs that default to the working folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
