"""Layers, against their definitions."""

import pytest
import torch

from common.nn.layers import Dropout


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
