"""Small tensors that every step needs, made once for each device."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor


def constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`make`, with its results kept. Never change one in place. A compiled graph folds the call instead."""
    kept = lru_cache(maxsize=16)(torch.inference_mode(False)(make))

    def get(*arguments: Hashable) -> Tensor:
        return make(*arguments) if torch.compiler.is_compiling() else kept(*arguments)

    return get
