"""Forward passes on CUDA tensors without storage: their devices, and their dtypes under CUDA's rules of autocast.

A radiance field's shapes depend on its values, so it is not among them.
"""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import train_cascade
import train_prior
import train_srt
import train_vae
from common.nn.layers import LayerNorm, RMSNorm
from tests.scripts import (
    test_cascade,
    test_prior_conditions,
    test_prior_primitives,
    test_srt_model,
    test_vae_model,
)
from tests.wall_captures import wall_cameras, write_capture

HALVES = [torch.bfloat16, torch.float16]

# On a card the real tests run, and must not meet the constants that these leave behind.
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


class Operators(TorchDispatchMode):
    """Lists each operator's name with its tensor arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        self.calls.append((function.overloadpacket.__name__, tensors))
        return function(*arguments, **(options or {}))

    def dtypes(self, word):
        return {x.dtype for name, tensors in self.calls if word in name for x in tensors if x.ndim}


class WithoutDeviceGuards(TorchFunctionMode):
    """A few methods select their tensor's device, which a build without CUDA refuses. For them it poses as a CPU's."""

    GUARDED = ("__getitem__", "__setitem__", "contiguous", "copy_", "__invert__", "grid_sample")

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ not in self.GUARDED or not arguments[0].is_cuda:
            return function(*arguments, **(options or {}))
        on_card = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.is_cuda]
        for x in on_card:
            x.fake_device = torch.device("cpu")
        result = function(*arguments, **(options or {}))
        for x in on_card:
            x.fake_device = torch.device("cuda")
        return tree_map_only(torch.Tensor, on_fake_card, result)


FAKE = FakeTensorMode(allow_non_fake_inputs=True)  # one for all tests, as the kept constants belong to it


@contextmanager
def cuda_autocast(dtype):
    """`torch.autocast` turns itself off where there is no card."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def on_fake_card(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")


def forward(model, batch, dtype, then=lambda output, batch: output):
    """The result, and the operators that made it. Fake tensors refuse to mix devices, as real ones do."""
    with FAKE, WithoutDeviceGuards(), torch.no_grad():
        state = {name: on_fake_card(x) for name, x in [*model.named_parameters(), *model.named_buffers()]}
        batch = tree_map_only(torch.Tensor, on_fake_card, batch)
        with cuda_autocast(dtype), Operators() as operators:
            output = torch.func.functional_call(model.train(), state, (batch,))
        return then(output, batch), operators


def loss_of(script, config, model, batch, dtype=torch.bfloat16):
    loss, operators = forward(model, batch, dtype, lambda *both: script.compute_loss(*both, config.training)["loss"])
    assert (loss.device.type, loss.dtype) == ("cuda", torch.float32)
    return operators


def test_a_tensor_left_on_the_cpu_is_noticed():
    layer = torch.nn.Linear(2, 2)
    layer.register_forward_hook(lambda layer, x, y: y + torch.ones(2))
    with pytest.raises(RuntimeError, match="device"):
        forward(layer, torch.ones(2), torch.bfloat16)


def test_our_norms_stay_in_half_precision_where_torchs_do_not():
    x = torch.ones(2, 4).bfloat16()
    for norm in (LayerNorm(4), RMSNorm(4)):
        assert forward(norm, x, torch.bfloat16)[0].dtype == torch.bfloat16
    assert forward(torch.nn.LayerNorm(4), x, torch.bfloat16)[0].dtype == torch.float32  # by CUDA's rules alone


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("model_type", test_srt_model.MODEL_TYPES)
def test_tokens_reach_attention_in_half_precision_and_geometry_stays_whole(model_type, dtype, monkeypatch):
    handed = set()  # before autocast could hide a detour through fp32

    def attention(q, k, v):
        handed.update(x.dtype for x in (q, k, v))
        return torch.empty_like(q)

    monkeypatch.setattr(train_srt.F, "scaled_dot_product_attention", attention)
    operators = loss_of(train_srt, *test_srt_model.tiny(model_type), dtype)
    assert handed == {dtype}
    assert operators.dtypes("addmm") == {dtype}
    assert operators.dtypes("grid_sampler") == ({torch.float32} if model_type == "sweep" else set())


def test_the_cascade(tmp_path):
    config = test_cascade.settings(write_capture(tmp_path / "wall", wall_cameras()))
    batch = train_cascade.make_batch(train_cascade.open_captures(config.data)["train"], config, range(2), 0)
    operators = loss_of(train_cascade, config, train_cascade.Cascade(config.model.args), batch)
    assert operators.dtypes("convolution") == {torch.bfloat16}
    assert operators.dtypes("grid_sampler") == {torch.float32}


@pytest.mark.parametrize("model_type", ["conv", "mlp"])
def test_vae(model_type):
    config, model, shapes = test_vae_model.tiny(f"model.model_type={model_type}")
    operators = loss_of(train_vae, config, model, train_vae.make_batch(shapes["train"], config, range(4), 0))
    assert torch.bfloat16 in operators.dtypes("mm")


@pytest.mark.parametrize("kind", ["none", "class", "voxels"])
def test_prior(kind):
    config, model, clouds = test_prior_conditions.tiny(kind)
    model.learners = [model.vae, model.priors]
    operators = loss_of(train_prior, config, model, train_prior.make_batch(clouds, model.layout, config, range(2), 0))
    assert torch.bfloat16 in operators.dtypes("mm")


def test_prior_over_primitives(tmp_path):
    config, vae = test_prior_primitives.tiny(tmp_path)
    model = train_prior.GridDiffusion(config, vae)
    clouds = train_prior.open_meshes(config.data, vae, model.code.side)["train"]
    model.learners = [model.priors]
    operators = loss_of(train_prior, config, model, train_prior.make_batch(clouds, model.layout, config, range(2), 0))
    assert torch.bfloat16 in operators.dtypes("mm")
