"""The parts that every script owns stay the same to the letter, so that a diff shows only the models."""

import inspect

import pytest

import train_nerf
import train_srt


@pytest.mark.parametrize("name", ["get_lr", "init_ddp", "wrap_model", "autocast", "train_step", "speed_test", "due"])
def test_repeated_functions_are_identical(name):
    assert inspect.getsource(getattr(train_nerf, name)) == inspect.getsource(getattr(train_srt, name))


def test_flags_differ_only_in_the_demo_and_the_export():
    srt, nerf = (
        [line for line in inspect.getsource(script.parse_args).splitlines() if '"--render"' not in line]
        for script in (train_srt, train_nerf)
    )
    assert [line.replace("nerf_demo", "srt_demo") for line in nerf] == srt
