"""A run's default sampler beside the 1000-step ancestral one: 1-NNA of five draws against 50 validation shapes.

python -m tests.benchmarks.samplers RUN_FOLDER
"""

import sys
from pathlib import Path

import torch

import train_prior as prior
from common.core.checkpoint import load_weights
from common.core.config import load_config
from common.core.device import tune_cpu

SHAPES, DRAWS = 50, 5

if __name__ == "__main__":
    tune_cpu()
    folder = Path(sys.argv[1])
    config = load_config(prior.Config, folder / "config.yaml", ["model.sampler.batch_size=10"])
    model, shapes = prior.LION(config), prior.open_shapes(config.data)
    load_weights(model, folder / "model.pt", config)
    scorer = prior.SampleScorer(
        shapes["train"][:SHAPES], shapes["val"][:SHAPES], config.data.num_points, (), torch.device("cpu")
    )
    for method in (config.model.sampler.method, "ancestral"):
        config.model.sampler.method = method
        samples, report = prior.generate(model, config, SHAPES * DRAWS)
        scores = [round(scorer.score(clouds)["1nna"], 3) for clouds in samples.clouds.split(SHAPES)]
        print(
            f"{method}: {report['evaluations']:.0f} evaluations, {report['sample_time']:.0f} s, 1-NNA {scores}",
            flush=True,
        )
