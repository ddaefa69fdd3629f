"""Stored configs and checkpoints, brought up to date as they are read.

Runs of train_srt.py from before train_cascade.py hold the keys of both, and the cascade's have `model_type: cascade`.
"""

import copy
from typing import Any

from common.core.errors import require

CASCADE_DATA = ("max_side", "hold_out_every", "eval_border", "crop_size", "occluders", "film_frames", "colmap_path")
CASCADE_ARGS = ("channels", "planes", "candidates")
TRANSFORMER_DATA = (
    *("num_target_views", "num_points", "downsample", "image_size", "demo_scenes"),
    *("kubric_basis", "every_input", "frame_gap", "eval_index"),
)
TRANSFORMER_ARGS = (
    *("dim", "heads", "encoder_blocks", "decoder_blocks", "dropout", "triv", "se3", "so3", "so2", "conv_dim"),
    *("conv_blocks", "query_dim", "render_dim", "pos_start_octave", "patch_size", "camera_distance"),
    *("sweep_depths", "sweep_range"),
)


def _section(values: Any, *names: str) -> dict[str, Any]:
    for name in names:
        values = values.get(name)
        if not isinstance(values, dict):
            return {}
    return values


def _without(values: dict[str, Any], dropped: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    values = copy.deepcopy(values)
    for section, keys in dropped.items():
        for key in keys:
            _section(values, *section.split(".")).pop(key, None)
    return values


def _names_the_cascade(values: dict[str, Any]) -> bool:
    return _section(values, "model").get("model_type") == "cascade"


def transformer_config(values: dict[str, Any]) -> dict[str, Any]:
    has_both = {*CASCADE_ARGS, *TRANSFORMER_ARGS} <= _section(values, "model", "args").keys()
    if not has_both or _names_the_cascade(values):
        return values
    return _without(values, {"data": CASCADE_DATA, "model.args": CASCADE_ARGS})


def cascade_config(values: dict[str, Any]) -> dict[str, Any]:
    if not _names_the_cascade(values):
        return values
    unused = {"data": TRANSFORMER_DATA, "model.args": TRANSFORMER_ARGS, "training": ("max_bad_records",)}
    return _without(values, unused | {"model": ("model_type",)})


def field_config(values: dict[str, Any]) -> dict[str, Any]:
    """A resolved config lists every key. In one from before data.surroundings, these two are only its defaults."""
    data = _section(values, "data")
    if not {"demo_views", "demo_size", "max_faces", "colmap_path"} <= data.keys() or "surroundings" in data:
        return values
    defaults = {"path_frame": "capture", "max_faces": "1000000"}
    return _without(values, {"data": tuple(key for key, default in defaults.items() if str(data.get(key)) == default)})


def refuse_cascade(values: dict[str, Any]) -> None:
    """For a config that no script has taken `model_type: cascade` out of."""
    advice = "run train_cascade.py, with a run's own config.yaml or with configs/cascade_cpu.yaml"
    require(not _names_the_cascade(values), f"the cascade has a script of its own; {advice}")


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    config = checkpoint.get("config", {})
    if _names_the_cascade(config) and checkpoint["script"] == "train_srt":
        checkpoint = checkpoint | {"script": "train_cascade"}
    if "downscale" in (data := _section(config, "data")):  # a field, perhaps from before data.masks
        config = config | {"data": {"masks": "ignore"} | data}
    return checkpoint | {"config": cascade_config(transformer_config(field_config(config)))}
