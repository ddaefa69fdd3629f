"""What this job may use of the machine, and settings that speed up a CPU."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from common.core.errors import require

M_TRIM_THRESHOLD = -1  # glibc's numbers for two settings of malloc
M_MMAP_THRESHOLD = -3
DEVICES = Path("/dev")
MOST_WORKERS = 12  # by default, as each takes memory


def _cgroup_limits(controller: str, *names: str) -> Iterator[list[float]]:
    """The numbers in some files of this process's control group, and of those above it, where they set a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller not in controllers.split(","):  # version 2 has one hierarchy, named ""
                continue
            for each in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # it is not there, or says "max"
                    texts = [Path(f"/sys/fs/cgroup/{controller}/{each}", name).read_text() for name in names]
                    yield [float(word) for word in " ".join(texts).split()]


def cores() -> int:
    """Under Slurm or in a container, fewer than the node has."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def memory() -> float:
    """In bytes."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([installed, *(limit for (limit,) in limits)])


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def spare_cores() -> int:
    """For a rank's loader workers: its share of the job's cores less its own, from 1 to MOST_WORKERS."""
    return min(max(cores() // ranks_on_node() - 1, 1), MOST_WORKERS)


def _has_nvidia_device() -> bool:
    """Under Slurm, a job cannot open those that it was not given."""
    for path in DEVICES.glob("nvidia[0-9]*"):
        with suppress(OSError), open(path, "rb", buffering=0):
            return True
    return False


def check_gpu(device: torch.device) -> None:
    """Stop if there is an NVIDIA GPU that this torch cannot use: the job would crawl on its CPUs, or crash."""
    ours = f"torch {torch.__version__}, built for CUDA {torch.version.cuda or 'none'}"
    install = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
    advice = (
        f"install one that fits (`{install}` suits older drivers and cards), or set CUDA_VISIBLE_DEVICES= for a CPU"
    )
    if device.type == "cpu":
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        require(is_hidden or not _has_nvidia_device(), f"there is an NVIDIA GPU that {ours}, cannot use; {advice}")
        return
    major, minor = torch.cuda.get_device_capability(device)
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    require(10 * major + minor >= oldest, f"this GPU, sm_{major}{minor}, is too old for {ours}; {advice}")


def tune_cpu() -> None:
    """Call before torch starts its threads, which inherit the first setting."""
    torch.set_flush_denormal(True)  # arithmetic on numbers below 1e-38, such as faded momenta, is very slow
    if platform.libc_ver()[0] == "glibc":  # else each large tensor is fresh memory, which the kernel must clear
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 2**30)


def release_memory() -> None:
    """Hand back what `tune_cpu` keeps. Call it when tensors change their sizes, and so no longer fit the old gaps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
