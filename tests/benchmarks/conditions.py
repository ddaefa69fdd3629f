"""How well a conditioned run of train_prior.py obeys: each test shape's sample, beside an unconditioned one.

python -m tests.benchmarks.conditions RUN_FOLDER [section.key=value ...]
"""

import sys
from pathlib import Path

import torch

import train_prior as prior
from common.core.checkpoint import load_weights
from common.core.config import load_config
from common.data.shapes import fixed_points
from common.evaluation.cloud_metrics import between, chamfer

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    config = load_config(prior.Config, folder / "config.yaml", sys.argv[2:])
    model, shapes = prior.LION(config), prior.open_shapes(config.data)["test"]
    load_weights(model, folder / "model.pt", config)
    real = fixed_points(shapes, config.data.num_points, torch.device("cpu"), range(len(shapes)))
    told, free = (
        between(chamfer, real, prior.generate(model, config, len(shapes), asked)[0].clouds)
        for asked in (prior.conditions_of(shapes, config), None)
    )
    for name, distances in (("conditioned", told), ("unconditioned", free)):
        same = sum(shapes[i].category == shape.category for i, shape in zip(distances.argmin(0), shapes, strict=True))
        print(f"{name}: same class {same} of {len(shapes)}, Chamfer to the source {distances.diagonal().mean():.5f}")
    print(f"the conditioned sample is the nearer in {(told.diagonal() < free.diagonal()).sum()} of {len(shapes)}")
