"""`training.compile`, in whole runs with evaluations and pictures between the steps."""

import pytest

from tests.jobs import Job
from tests.wall_captures import wall_cameras, write_capture

# Inductor takes minutes, and `aot_eager` traces the same graphs.
LISTING = """
import torch._dynamo

def listing_backend(graph, inputs):
    ranks.say(f"graph for step {current_step}")
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

def train_step(model, optimizer, scaler, config, batch, it, *rest, real=train_step):
    global current_step
    current_step = it
    return real(model, optimizer, scaler, config, batch, it, *rest)

torch.compile = partial(torch.compile, backend=listing_backend)
"""


def steps_that_compile(job, *words, **options):
    lines = job.altered(LISTING).run("training.compile=true", *words, timeout=600, **options).stdout.splitlines()
    return [int(line.split()[-1]) for line in lines if line.startswith("graph for step")]


@pytest.mark.every_script
def test_each_stage_is_one_graph_that_is_never_compiled_again(finished, job):
    has_two_stages = job.name in ("prior", "prior_voxels")
    assert steps_that_compile(job) == ([0, 8] if has_two_stages else [0])
    losses, expected = ([row["loss"] for row in each.rows("train")] for each in (job, finished))
    assert losses == pytest.approx(expected, rel=0.02 if job.name == "srt" else 1e-4)  # its dropout draws otherwise


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [0, 2])
def test_a_resume_compiles_once(copy, ranks):
    assert steps_that_compile(copy, "--exit-after", 18, ranks=ranks) == [12]


@pytest.mark.slow
def test_the_cascade_compiles_once_more_for_all_other_sizes(tmp_path):
    for seed, size in enumerate([(40, 56), (57, 35), (96, 128)]):
        write_capture(tmp_path / f"data/train/{seed}", wall_cameras(size=size), seed)
    write_capture(tmp_path / "data/val/wall", wall_cameras())
    words = [tmp_path / "data", "training.max_it=24", "training.validate_every=8"]
    steps = steps_that_compile(Job("srt_captures", tmp_path / "run"), *words)
    assert steps == [0, 1]
