"""How well a text or image run on built-in meshes obeys, in 50 samples.

python -m tests.benchmarks.prompts RUN_FOLDER ["red chair" ...]

A text run is asked for the given pairs, or else for those of `data.leave_out`, and an image run gets renders of test
shapes. A sample's family is that of the nearest of 128 validation shapes, by Chamfer distance. Its colour is the
commonest, by name, among its points that lie nearest to that shape's main parts.
"""

import sys
from collections import Counter

import numpy as np
import torch

import train_prior as prior
from common.core.loader import random_for
from common.data import demo_shapes
from common.evaluation.cloud_metrics import chamfer
from common.geometry.primitives import PrimitiveField

COUNT = 50
KNOWN = [demo_shapes.demo_shape("val", index) for index in range(128)]
SURFACES = torch.tensor(np.array([demo_shapes.shape_surface(parts, 512, random_for(0)) for _, parts in KNOWN])).float()


def judge(points, primitives):
    family, parts = KNOWN[int(chamfer(points, SURFACES).argmin())]
    is_main = (demo_shapes.shape_field(parts, points.numpy())[:, 1:] == parts[-1].paint).all(1)
    colours = PrimitiveField(primitives)(points[is_main])[:, 1:4].clamp(0, 1).numpy()
    return max(counts := Counter(map(demo_shapes.colour_name, colours)), key=counts.get, default="none"), family


def main(folder, *pairs):
    model, config = prior.load_run(folder)
    if config.model.prior.condition == "text":
        wanted = [pair.split() for pair in pairs or config.data.leave_out]
        asked = [f"a {colour} {family}" for colour, family in wanted]
    else:
        shapes = prior.open_meshes(config.data, model.vae, side=0)["test"][:COUNT]
        wanted = [demo_shapes.captions(shape.name)[0].split()[1:] for shape in shapes]
        asked = [prior.render_mesh(shape, view=0, up="y") for shape in shapes]
    vectors = (
        prior.open_encoder(config.model.prior, {}, torch.device("cpu"))(asked) / config.model.prior.embedding_scale
    )
    samples, _ = prior.generate(model, config, COUNT, torch.nn.functional.pad(torch.tensor(vectors), (0, 1), value=1))
    right = Counter()
    for i, (points, places, latents, _) in enumerate(zip(*samples, strict=True)):
        found = judge(points, model.primitives(places, latents))
        colour, family = (ours == theirs for ours, theirs in zip(found, wanted[i % len(wanted)], strict=True))
        right.update(colour=colour, family=family, both=colour and family)
        if not (colour and family):
            print("asked for", *wanted[i % len(wanted)], "and got", *found)
    print(f"right, of {COUNT}: {dict(right)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
