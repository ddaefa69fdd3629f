"""Two settings that make training on a CPU much faster."""

import ctypes
import platform

import torch

M_TRIM_THRESHOLD = -1  # glibc's numbers for two settings of malloc
M_MMAP_THRESHOLD = -3


def tune_cpu() -> None:
    """Call before torch starts its threads, which inherit the first setting."""
    torch.set_flush_denormal(True)  # arithmetic on numbers below 1e-38, such as faded momenta, is very slow
    if platform.libc_ver()[0] == "glibc":  # else each large tensor is fresh memory, which the kernel must clear
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 2**30)
