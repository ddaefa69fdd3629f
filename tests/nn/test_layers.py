"""Layers, against their definitions."""

import pytest
import torch

from common.nn.layers import Dropout, LayerNorm, RMSNorm, project


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_dropout_drops_each_element_independently_at_its_rate(rate):
    layer, x = Dropout(rate), torch.ones(50, 8, requires_grad=True)
    outputs = torch.stack([layer(x) for _ in range(2000)])
    dropped = (outputs == 0).flatten(1).float()
    assert outputs.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (dropped.mean(0) - rate).abs().max() < 5 * (rate * (1 - rate) / 2000) ** 0.5
    assert dropped.sum(1).var().item() == pytest.approx(400 * rate * (1 - rate), rel=0.15)
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), x)[0], outputs.sum(0), rtol=1e-4, atol=0)
    assert layer.eval()(x) is x


@pytest.mark.parametrize("ours, theirs", [(LayerNorm, torch.nn.LayerNorm), (RMSNorm, torch.nn.RMSNorm)])
def test_norms_are_torchs(ours, theirs):
    ours, theirs, x = ours(8), theirs(8), torch.randn(5, 8)
    for weight in theirs.parameters():
        weight.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours(x.bfloat16()).float(), theirs(x), rtol=0.02, atol=0.04)


def test_projections_are_linear_layers_with_their_gradients():
    x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    weights = [torch.randn(width, 4, dtype=torch.float64, requires_grad=True) for width in (2, 5, 3)]
    torch.testing.assert_close(project(x, *weights), [x @ weight.T for weight in weights])
    assert torch.autograd.gradcheck(lambda *inputs: tuple(project(*inputs)), (x, *weights))
