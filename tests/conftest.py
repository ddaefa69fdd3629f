import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.jobs import MODES, SCRIPTS, Job

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        script = item.callspec.params.get("finished", "srt") if hasattr(item, "callspec") else "srt"
        if script not in (SCRIPTS if item.get_closest_marker("every_script") else ["srt"]):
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
    """A folder of data sets that cannot be committed; docs/development.md lists them."""
    folder = os.environ.get("TRAIN3D_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("TRAIN3D_TEST_DATA is not set")
    return Path(folder)
