"""Small helpers that the scripts share. docs/development.md has a map of the packages.

Modules that have moved keep their released names: importing one gives the very module that now stands in its place.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "common.checkpoint": "common.core.checkpoint",
    "common.config": "common.core.config",
    "common.constants": "common.core.constants",
    "common.cpu": "common.core.cpu",
    "common.errors": "common.core.errors",
    "common.files": "common.core.files",
    "common.loader": "common.core.loader",
    "common.order": "common.core.order",
    "common.ranks": "common.core.ranks",
    "common.schema": "common.core.config",
    "common.signals": "common.core.signals",
    "common.camera_paths": "common.geometry.camera_paths",
    "common.cameras": "common.geometry.cameras",
    "common.mesh_distance": "common.geometry.mesh_distance",
    "common.mesh_sides": "common.geometry.mesh_distance",
    "common.patches": "common.geometry.patches",
    "common.primitives": "common.geometry.primitives",
    "common.voxels": "common.geometry.voxels",
    "common.adamax": "common.nn.optimizers",
    "common.block_diagonal": "common.nn.block_diagonal",
    "common.layers": "common.nn.layers",
    "common.muon": "common.nn.optimizers",
    "common.ode": "common.nn.ode",
    "common.cloud_points": "common.data.cloud_sets",
    "common.cloud_sets": "common.data.cloud_sets",
    "common.demo_scenes": "common.data.demo_scenes",
    "common.demo_shapes": "common.data.demo_shapes",
    "common.photos": "common.data.photos",
    "common.prepared": "common.data.prepared",
    "common.primitive_cache": "common.data.primitive_sets",
    "common.primitive_fitting": "common.data.primitive_fitting",
    "common.primitive_sets": "common.data.primitive_sets",
    "common.splits": "common.data.prepared",
    "common.cloud_judge": "common.evaluation.cloud_metrics",
    "common.cloud_metrics": "common.evaluation.cloud_metrics",
    "common.cloud_pictures": "common.evaluation.cloud_pictures",
    "common.metrics": "common.evaluation.metrics",
    "common.pictures": "common.evaluation.pictures",
    "common.primitive_meshing": "common.evaluation.primitive_meshing",
    "common.primitive_pictures": "common.evaluation.primitive_pictures",
    "common.log": "common.training.log",
    "common.run": "common.training.run",
    "common.run_folder": "common.training.run",
    "common.services": "common.training.log",
    "common.speed": "common.training.speed",
    "common.condition_config": "common.methods.conditions",
    "common.conditions": "common.methods.conditions",
    "common.penalty": "common.methods.penalty",
    "common.plane_sweep": "common.methods.plane_sweep",
    "common.primitive_latents": "common.methods.primitive_latents",
    "common.space_fitting": "common.methods.spaces",
    "common.spaces": "common.methods.spaces",
    "common.formats.mesh_assets": "common.formats.assets",
    "common.formats.mesh_headers": "common.formats.meshes",
    "common.formats.yaml_file": "common.core.config",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])  # an import returns what it finds there


sys.meta_path.insert(0, _MovedModules())  # first, so that a file left by an older installation is not taken instead
