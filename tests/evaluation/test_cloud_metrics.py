import json
from itertools import permutations

import numpy as np
import pytest
import torch

from common.data.shapes import Shape
from common.evaluation.cloud_metrics import (
    DISTANCES,
    SampleScorer,
    between,
    chamfer,
    earth_movers,
    in_unit_box,
    mean_nearest,
    set_scores,
    within,
)
from common.evaluation.shape_pictures import TOWARDS_EYE, draw_cloud


def scores(distance, references, samples):
    return set_scores(within(distance, references), between(distance, references, samples), within(distance, samples))


@pytest.mark.parametrize("points, others, shift", [(1, 1, 0), (7, 30, 0), (1100, 900, 0), (50, 50, 1000)])
def test_chamfer_matches_brute_force_in_any_chunks(points, others, shift):
    cloud, clouds = torch.randn(points, 3) + shift, torch.randn(5, others, 3) + shift
    squares = (cloud.double()[:, None] - clouds[:, None]).square().sum(3)
    expected = squares.amin(1).mean(1) + squares.amin(2).mean(1)
    torch.testing.assert_close(chamfer(cloud, clouds), expected.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("power", [1, 2])
def test_earth_movers_finds_the_best_of_all_matches(power):
    a, b = torch.randn(2, 6, 3)
    best = min((a - b[list(order)]).norm(dim=1).pow(power).mean().item() for order in permutations(range(6)))
    assert earth_movers(a, b[None], power).item() == pytest.approx(best, rel=1e-5)


def test_scores_of_points_on_a_line():
    references, samples = (torch.tensor(x).view(-1, 1, 1) * torch.tensor([1.0, 0, 0]) for x in ([0, 1, 9], [3, 4, 20]))
    expected = {"mmd": 2 * (9 + 4 + 25) / 3, "cov": 2 / 3, "1nna": 4 / 6}
    assert scores(chamfer, references, samples) == pytest.approx(expected)
    assert mean_nearest(references, lambda some: samples[list(some)], 3, chunk=2) == pytest.approx(expected["mmd"])


@pytest.mark.parametrize("name", DISTANCES)
def test_a_sample_that_is_not_finite_gets_no_score(name):
    references, samples = torch.randn(2, 3, 8, 3)
    samples[1, 0, 0] = torch.nan
    assert np.isnan(list(scores(DISTANCES[name], references, samples).values())).all()


@pytest.mark.parametrize("case", ["sample", pytest.param("sample_collapsed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("ours, theirs", [("cd", "cd"), ("emd", "emd_l2"), ("emd_sq", "emd_sq")])
@pytest.mark.slow
def test_scores_match_the_reference_values(real_data, case, ours, theirs):
    folder = real_data / "point_metrics"
    expected = json.loads((folder / "expected.json").read_text())["cases"][case][theirs]
    found = scores(DISTANCES[ours], *(torch.from_numpy(np.load(folder / f"{name}.npy")) for name in ("ref", case)))
    assert found == pytest.approx({key: expected[key] for key in ("mmd", "cov", "1nna")}, rel=1e-4)


@pytest.mark.parametrize("up, axis", [("x", 0), ("y", 1), ("z", 2)])
def test_a_picture_stands_upright(up, axis):
    drawn = (draw_cloud(torch.linspace(0, 1, 50)[:, None] * torch.eye(3)[axis], 64, up) < 1).any(2)
    assert drawn.any(1).sum() > 55 and drawn.any(0).sum() < 8


def test_a_near_point_is_bright_and_hides_a_far_one():
    line = torch.tensor([[1.0], [-1.0]]) * torch.tensor(TOWARDS_EYE)
    points = torch.cat([line, torch.tensor([[0.0, 1, 0], [0, -1, 0]])])
    for order in (points, points.flip(0)):
        assert draw_cloud(order, 100)[50, 50, 1] > 0.8


def test_in_their_boxes_the_references_match_copies_of_any_size_and_place():
    points = np.random.default_rng(0).normal(size=(6, 20, 3)) * [1, 2, 3]
    clouds = [Shape(str(i), str(i), "", each.copy) for i, each in enumerate(points)]
    copies = torch.from_numpy(points[3:]).float() * torch.tensor([0.1, 2, 30]).view(3, 1, 1) + 5
    plain, boxed = (
        SampleScorer(clouds[:3], clouds[3:], 20, (), torch.device("cpu"), x).score(copies) for x in (False, True)
    )
    assert plain["mmd"] > 1 and boxed["mmd"] < 1e-6 and boxed["cov"] == 1
    assert in_unit_box(torch.tensor([[[0.0, 1, 2], [4, 2, 2]]])).tolist() == [[[-0.5, -0.125, 0], [0.5, 0.125, 0]]]
