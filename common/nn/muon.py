"""Muon (Jordan et al. 2024) for hidden matrices, AdamW for everything else, as one optimizer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [N, rows, columns] matrices towards 1 by five Newton-Schulz steps."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.to(matrices.dtype)


class Muon(torch.optim.AdamW):
    """Updates of `matrices` are orthogonalised and scaled to AdamW's size, so one rate serves both kinds."""

    def __init__(self, parameters: Iterable[Tensor], matrices: Iterable[Tensor], **options: Any) -> None:
        hidden = dict.fromkeys(matrices)
        others = [weight for weight in parameters if weight not in hidden]
        groups: list[dict[str, Any]] = [{"params": others}, {"params": list(hidden), "momentum": 0.95}]
        super().__init__(groups, fused=True, **options)
        self._step_supports_amp_scaling = False  # a loss scaler must unscale the gradients itself

    @classmethod
    def from_groups(cls, others: list[dict[str, Any]], matrices: list[dict[str, Any]], **options: Any) -> "Muon":
        """For parameter groups with settings of their own."""
        optimizer = cls([], [], **options)
        optimizer.param_groups.clear()
        for group in (*others, *(group | {"momentum": 0.95} for group in matrices)):
            optimizer.add_param_group(group)
        return optimizer

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if "momentum" not in group]
        super().step()
        self.param_groups = groups
        for group in (group for group in groups if "momentum" in group):
            by_shape = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not self.state[weight]:
                    self.state[weight] = {"step": torch.zeros(()), "velocity": torch.zeros_like(weight)}
                by_shape[len(weight), weight[0].numel()].append(weight)
            for shape, weights in by_shape.items():
                gradients = [weight.grad for weight in weights]
                velocities = [self.state[weight]["velocity"] for weight in weights]
                torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
                ahead = torch._foreach_lerp(gradients, velocities, group["momentum"])  # Nesterov
                updates = orthogonalise(torch.stack([step.reshape(shape) for step in ahead]))
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                steps = [update.reshape(weight.shape) for update, weight in zip(updates, weights, strict=True)]
                torch._foreach_add_(weights, steps, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)
