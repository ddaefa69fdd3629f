"""Seeded property tests over every script's config, the data order, cameras, and readers given damaged files."""

import dataclasses
import faulthandler
import importlib
import re
from functools import partial

import numpy as np
import pycolmap
import pytest
import torch
import trimesh
import yaml

from common.core.config import flatten, load_config
from common.core.errors import UserError, reading
from common.core.order import item_at, spread_items
from common.data.photos import Photos
from common.formats import primx
from common.formats.clevr_tr import read_clevr_tr
from common.formats.clouds import read_cloud, write_ply
from common.formats.meshes import read_mesh
from common.formats.msn import read_msn
from common.formats.nmr import read_nmr
from common.formats.posed_photos import read_capture
from common.formats.re10k import read_re10k
from common.geometry import cameras
from common.geometry.primitives import Primitives
from tests.capture_files import write_colmap, write_llff, write_transforms
from tests.jobs import ROOT, SCRIPTS
from tests.scene_files import write_clevr_tr, write_msn, write_nmr, write_re10k


def load(name, *overrides, path=None):
    schema = importlib.import_module(f"train_{name}").Config
    return load_config(schema, path or ROOT / f"tests/configs/{name}.yaml", overrides)


def numbers_of(config):
    return {key: value for key, value in flatten(dataclasses.asdict(config)).items() if type(value) in (int, float)}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_negative_number_is_refused_by_its_key_and_zero_is_kept_or_refused(name):
    for key in (key for key in numbers_of(load(name)) if not key.endswith("start_octave")):  # which may be negative
        with pytest.raises(UserError, match=key):
            load(name, f"{key}=-1")
        try:
            assert numbers_of(load(name, f"{key}=0"))[key] == 0
        except UserError as error:
            assert key.split(".")[-1] in str(error)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_config_is_the_same_however_it_is_saved_or_typed(tmp_path, name, seed):
    config, rng = load(name), np.random.default_rng(seed)

    def spell(number):
        return rng.choice([f"{number:.16e}", f"{number:_}", f"{number:+}"])

    text = yaml.safe_dump(dataclasses.asdict(config))
    text = re.sub(r"(?m)(?<=: )\d+$", lambda match: spell(int(match[0])) + "  # a note", text)
    (tmp_path / "a.yaml").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    assert load(name, path=tmp_path / "a.yaml") == config
    assert load(name, *rng.permutation([f"{key}={spell(x)}" for key, x in numbers_of(config).items()])) == config


@pytest.mark.parametrize("seed", range(10))
def test_any_ranks_together_see_each_item_once_an_epoch(seed):
    rng = np.random.default_rng(seed)
    sizes, each = tuple(rng.integers(1, 9, rng.integers(1, 40)).tolist()), int(rng.integers(1, 9))
    total, starts = sum(sizes), range(0, 3 * sum(sizes), each)  # of each rank's part of each batch, in turn
    shuffled = [item_at(start + slot, seed, sizes) for start in starts for slot in range(each)]
    spread = np.concatenate([spread_items(start, each, seed, total) for start in starts])
    for stream in (shuffled, spread):
        assert (np.sort(np.reshape(stream[: 3 * total], (3, total))) == np.arange(total)).all()


@pytest.mark.parametrize("seed", range(10))
def test_camera_conversions_keep_every_point_at_its_pixel(seed):
    torch.manual_seed(seed)
    eyes, points = torch.randn(4, 3).double() * 10, torch.randn(1, 20, 3).double() / 10
    poses = cameras.look_at(eyes, torch.zeros(3).double(), torch.randn(3).double())
    intrinsics = torch.eye(3).double() + torch.rand(4, 3, 3) * torch.tensor([[90, 0, 30], [0, 90, 30], [0, 0, 0]])
    views = cameras.Cameras(poses, intrinsics, torch.tensor([[24, 32]] * 4))
    pixels, _ = cameras.project(views, points)
    torch.testing.assert_close(cameras.positions(views), eyes)
    torch.testing.assert_close(cameras.invert(cameras.invert(poses)), poses)
    moved = points @ poses[0, :3, :3].T + poses[0, :3, 3]
    torch.testing.assert_close(cameras.project(cameras.relative_to(views, poses[0]), moved)[0], pixels)
    towards = torch.nn.functional.normalize(points - eyes[:, None], dim=2)
    torch.testing.assert_close(cameras.ray_directions(views, pixels), towards)
    kept, smaller = cameras.subsample(
        cameras.pixel_grid(24, 32).view(1, 24, 32, 2).expand(4, -1, -1, -1), views, 2 + seed % 3
    )
    rays = cameras.ray_directions(smaller, cameras.pixel_grid(*kept.shape[1:3]))
    torch.testing.assert_close(rays, cameras.ray_directions(views, kept.flatten(1, 2)))


def scenes_by(read):
    def everything(root):
        scenes = read(root, "train")
        loaded = [scenes.read(i).load(range(4)) for i in range(len(scenes))]
        return [x.numpy() for images, views in loaded for x in (images, *views)]

    return everything


def photos_in(root):
    photos = Photos(read_capture(root).photos, 1)
    return [np.asarray(photos.bytes), *photos.rays(np.arange(0, len(photos.bytes), 97))]


def write_binary_colmap(root):
    folder = write_colmap(root) / "sparse/0"
    pycolmap.Reconstruction(folder).write_binary(folder)
    for path in folder.glob("*.txt"):
        path.unlink()


def one_file(name, write, read):
    def write_in(root):
        root.mkdir()
        write(root / name)

    def read_in(root):
        with reading(name):
            return [np.array(read(root / name))]

    return pytest.param(write_in, read_in, name, id=name)


def mesh_file(name, **options):
    box = trimesh.creation.box()
    return one_file(name, lambda path: box.export(path, **options), lambda path: read_mesh(path).triangles)


POINTS = np.random.default_rng(0).normal(size=(30, 3))
FIT = primx.encode_primitives(Primitives(torch.ones(4, 4), torch.ones(4, 6, 8, 8, 8)), primx.IN_PLACE)
COLMAP_FILES = ("cameras", "images", "points3D", "rigs", "frames")
READERS = [
    pytest.param(write_msn, scenes_by(read_msn), "*train*00000-of*", id="msn"),
    pytest.param(write_msn, scenes_by(read_msn), "*.json", id="msn info"),
    pytest.param(write_nmr, scenes_by(read_nmr), "*/object3/cameras.npz", id="nmr"),
    pytest.param(write_nmr, scenes_by(read_nmr), "*/object3/image/0001.png", id="nmr image"),
    pytest.param(lambda root: write_clevr_tr(root, 3), scenes_by(read_clevr_tr), "train/*/0.json", id="clevr"),
    pytest.param(write_re10k, scenes_by(partial(read_re10k, size=(16, 24))), "train/000000.torch", id="re10k"),
    pytest.param(write_transforms, photos_in, "*.json", id="transforms"),
    pytest.param(write_transforms, photos_in, "images/03.png", id="photo"),
    pytest.param(write_llff, photos_in, "*.npy", id="llff"),
    pytest.param(write_colmap, photos_in, "sparse/0/cameras.txt", id="colmap cameras"),
    pytest.param(write_colmap, photos_in, "sparse/0/images.txt", id="colmap images"),
    *(pytest.param(write_binary_colmap, photos_in, f"*/0/{x}.bin", id=x) for x in COLMAP_FILES),
    *(mesh_file(f"a.{suffix}") for suffix in ("glb", "obj", "off", "ply", "stl")),
    mesh_file("text.ply", encoding="ascii"),
    one_file("a.npy", lambda path: np.save(path, POINTS), lambda path: read_cloud(path, 1)),
    one_file("a.xyz", lambda path: np.savetxt(path, POINTS), lambda path: read_cloud(path, 1)),
    one_file("cloud.ply", lambda path: write_ply(path, POINTS), lambda path: read_cloud(path, 1)),
    one_file("a.pt", lambda path: path.write_bytes(FIT), lambda path: primx.read_primitives(path)[0].values),
]
UNCOUNTED = ("a.obj", "a.xyz", "sparse/0/images.txt", "sparse/0/cameras.txt")  # cut text that is still a valid file


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write, read, pattern", READERS)
def test_a_damaged_file_gives_a_sound_result_or_an_error_that_names_it(tmp_path, write, read, pattern):
    """A cut file must give the whole result or none. An altered one may be another valid file."""
    write(root := tmp_path / "0")
    clean, content, rng = read(root), next(root.glob(pattern)).read_bytes(), np.random.default_rng(0)
    faulthandler.dump_traceback_later(120, exit=True)  # a hang fails the run
    for trial in range(1, 25):
        root, place, is_cut = root.rename(tmp_path / str(trial)), int(rng.integers(len(content))), trial % 2
        path = next(root.glob(pattern))
        path.write_bytes(content[:place] + (b"" if is_cut else rng.bytes(1) + content[place + 1 :]))
        try:
            found = read(root)
        except UserError as error:
            assert any(name in str(error) for name in (path.name, root.as_posix(), "scene ")), error
            continue
        assert all(np.isfinite(array).all() for array in found)
        if is_cut and pattern not in UNCOUNTED:
            assert len(found) == len(clean) and all(map(np.array_equal, found, clean))
    faulthandler.cancel_dump_traceback_later()
