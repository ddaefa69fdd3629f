"""Small meshes, written as real programs write them."""

import numpy as np
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], float)


def quadrants():
    """Red and green above blue and white."""
    return Image.fromarray(np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(8, 0).repeat(8, 1))


def square(tiles=1, **material):
    visual = TextureVisuals(uv=tiles * SQUARE[:, :2], material=PBRMaterial(**material))
    return trimesh.Trimesh(SQUARE, [[0, 1, 2], [0, 2, 3]], visual=visual, process=False)


def write_obj(folder, texture="skin.png", named=None, material="Kd 0.5 0.5 0.5"):
    """A unit square in model.obj, whose MTL calls its texture `named`."""
    (folder / texture).parent.mkdir(parents=True, exist_ok=True)
    quadrants().save(folder / texture)
    (folder / "model.mtl").write_text(f"newmtl skin\n{material}\nmap_Kd {named or texture}\n")
    corners = "".join(f"v {x} {y} {z}\nvt {x} {y}\n" for x, y, z in SQUARE)
    (folder / "model.obj").write_text(f"mtllib model.mtl\n{corners}usemtl skin\nf 1/1 2/2 3/3 4/4\n")
    return folder / "model.obj"


def write_boxes(folder, numbers):
    for number in numbers:
        (folder / str(number)).mkdir(parents=True)
        trimesh.creation.box([1, 1 + number / 10, 2]).export(folder / str(number) / "model.off")
