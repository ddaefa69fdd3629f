"""A pass through a transformer or the VAE must not wait for a GPU, send it anything, or rebuild a constant."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import train_prior
import train_srt
import train_vae
from common.core.config import load_config
from tests.jobs import ROOT
from tests.scripts import test_prior_conditions, test_prior_primitives, test_srt_model

STALLS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh", "_linalg_check_errors")
CONSTANTS = ("arange", "eye", "linspace", "logspace")


class Stalls(TorchDispatchMode):
    """Lists the operators that read a value on the host, and those that make a tensor from Python's numbers."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.found += [name for name in STALLS + CONSTANTS if name in str(function)]
        return function(*arguments, **(options or {}))


def stalls(script, config, model, batch):
    for _ in range(2):  # the first pass makes the constants
        with Stalls() as mode:
            script.compute_loss(model.train()(batch), batch, config.training)["loss"].backward()
    return mode.found


def test_stalls_are_noticed():
    with Stalls() as mode:
        torch.tensor([1.0]).item()
        torch.arange(2)
    assert mode.found == ["lift_fresh", "_local_scalar_dense", "arange"]


@pytest.mark.parametrize("model_type", test_srt_model.MODEL_TYPES)
def test_srt(model_type):
    assert stalls(train_srt, *test_srt_model.tiny(model_type)) == []


@pytest.mark.parametrize("model_type", test_srt_model.MODEL_TYPES)
@pytest.mark.slow
def test_srt_compiles_into_one_graph(model_type):
    _, model, batch = test_srt_model.tiny(model_type)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(batch), model(batch))


@pytest.mark.parametrize("model_type", ["conv", "mlp"])
def test_vae(model_type):
    config = load_config(train_vae.Config, ROOT / "tests/configs/vae.yaml", [f"model.model_type={model_type}"])
    batch = train_vae.make_batch(train_vae.open_shapes(config.data)["train"], config, range(4), 0)
    assert stalls(train_vae, config, train_vae.VAE(config), batch) == []


@pytest.mark.parametrize("kind", ["none", "class", "voxels"])
def test_prior(kind):
    config, model, clouds = test_prior_conditions.tiny(kind)
    model.learners = [model.vae, model.priors]
    assert stalls(train_prior, config, model, train_prior.make_batch(clouds, model.layout, config, range(2), 0)) == []


def test_prior_over_primitives(tmp_path):
    config, vae = test_prior_primitives.tiny(tmp_path)
    model = train_prior.GridDiffusion(config, vae)
    clouds = train_prior.open_meshes(config.data, vae, model.code.side)["train"]
    model.learners = [model.priors]
    assert stalls(train_prior, config, model, train_prior.make_batch(clouds, model.layout, config, range(2), 0)) == []
