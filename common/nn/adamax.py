"""Adamax with AdamW's weight decay. torch's own adds the decay to the gradient, where it can swamp it."""

from typing import Any

import torch


class Adamax(torch.optim.Adamax):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        self.param_groups = [group | {"weight_decay": 0} for group in groups]
        super().step()
        self.param_groups = groups
