"""python -m common.poses, on photos of walls whose cameras are known."""

import sys

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, spatial

from common import poses
from common.core.errors import UserError
from common.formats.posed_photos import read_capture
from tests.formats.test_video import write_video
from tests.jobs import contents

FOCAL, HEIGHT, WIDTH = 200, 150, 200
TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(600, 600)), 1.8)
POSITIONS = np.array([[0.35 * (view - 2.5), 0.2 * (view % 2), 0] for view in range(6)])


def photograph(position, angle):
    """Three walls, one behind the other."""
    rows, columns = np.indices((HEIGHT, WIDTH)) + 0.5
    rays = np.stack([columns - WIDTH / 2, rows - HEIGHT / 2, np.full_like(rows, FOCAL)], -1)
    rays = rays @ spatial.transform.Rotation.from_rotvec([0, angle, 0]).as_matrix().T
    grey = np.zeros_like(rows)
    for z, top in ((6, -np.inf), (4, -0.5), (3, 0.4)):
        x, y, _ = np.moveaxis(position + rays * z / rays[..., 2:], -1, 0)
        texels = [200 * y / z + 50 * z, 200 * x / z + 300]
        grey = np.where(y > top, ndimage.map_coordinates(TEXTURE, texels, order=1, mode="wrap"), grey)
    return (128 + 50 * grey / TEXTURE.std()).clip(0, 255).astype(np.uint8)[..., None].repeat(3, -1)


def walk():
    return [photograph(position, -position[0] / 5) for position in POSITIONS]


def write_photos(folder, photos):
    folder.mkdir()
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(folder / f"my photo {number}.png")
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(source, out=tmp_path / "out"):
        monkeypatch.setattr(sys, "argv", ["poses", str(source), str(out)])
        poses.main()
        return read_capture(out)

    return run


def assert_true_cameras(capture):
    found = np.array([photo.camera.camera_to_world[:, 3] for photo in capture.photos])
    assert spatial.procrustes(POSITIONS, found)[2] < 2e-3
    assert {photo.camera.size for photo in capture.photos} == {(HEIGHT, WIDTH)}


def test_photos_get_their_cameras_and_are_only_read(tmp_path, run, capsys):
    source = write_photos(tmp_path / "photos", [*walk(), np.zeros((HEIGHT, WIDTH, 3), np.uint8)])
    flag = Image.Exif()
    flag[0x0112] = 6  # stored a quarter turn to the left
    Image.fromarray(np.rot90(walk()[2])).save(source / "my photo 2.png", exif=flag)
    before = contents(source)
    assert_true_cameras(run(source))
    printed = capsys.readouterr()
    assert "registered 6 of 7 photos" in printed.out and "my photo 6.png" in printed.err
    assert 0 < printed.out.index("train_cascade.py") < printed.out.index("train_nerf.py")
    assert contents(source) == before and sorted(path.name for path in tmp_path.iterdir()) == ["out", "photos"]


def test_a_video_gets_its_cameras(tmp_path, run):
    assert_true_cameras(run(write_video(tmp_path / "walk.mp4", [frame for frame in walk() for _ in range(3)])))


@pytest.mark.parametrize(
    "photos, message",
    [
        (lambda: [photograph(np.zeros(3), 0.08 * view) for view in range(5)], "only turned.*step sideways"),
        (lambda: [np.full((HEIGHT, WIDTH, 3), 99, np.uint8)] * 4, "only 0 of 4 photos.*walk slowly"),
        (lambda: walk()[:2], "has 2 photos"),
    ],
)
def test_photos_that_give_no_poses_get_advice_and_leave_nothing(tmp_path, run, photos, message):
    with pytest.raises(UserError, match=message):
        run(write_photos(tmp_path / "photos", photos()))
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


def test_it_writes_neither_in_its_source_nor_over_anything(tmp_path, run):
    source = write_photos(tmp_path / "photos", walk()[:3])
    with pytest.raises(UserError, match="only read"):
        run(source, source / "out")
    with pytest.raises(UserError, match="in use"):
        run(source, tmp_path)
    with pytest.raises(UserError, match=r"python -m common\.poses"):
        read_capture(source)


def test_many_photos_are_matched_with_their_neighbours_and_across_loops():
    pairs = set(poses.choose_pairs(300, all_pairs=False))
    assert {(7, 13), (0, 296)} <= pairs and (7, 14) not in pairs and len(pairs) < 5000
    assert len(poses.choose_pairs(300, all_pairs=True)) == 300 * 299 // 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_turned_photos_are_copied_upright_in_a_format_that_colmap_reads(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    for number in range(3):
        Image.new("RGB", (60, 40)).save(tmp_path / f"{number}.{suffix}", exif=exif)
    (copies := tmp_path / "copies").mkdir()
    poses.copy_photos(tmp_path, copies)
    found = [Image.open(path) for path in copies.iterdir()]
    assert [(image.size, image.format in ("JPEG", "PNG")) for image in found] == [((40, 60), True)] * 3
