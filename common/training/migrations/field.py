"""Stored runs of train_nerf.py, and of copies of it."""

from pathlib import Path
from typing import Any

from common.core.config import with_value

OLD_DEFAULTS = {"path_frame": "capture", "max_faces": "1000000"}  # before data.surroundings


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """A resolved config lists every key, so the old defaults in it were not the user's choice."""
    data = config.get("data")
    is_resolved = isinstance(data, dict) and {"demo_views", "demo_size", "max_faces", "colmap_path"} <= data.keys()
    if not is_resolved or "surroundings" in config["data"]:
        return config
    return config | {"data": {key: x for key, x in config["data"].items() if OLD_DEFAULTS.get(key) != str(x)}}


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "space.frame" not in checkpoint["model"]:
        return checkpoint
    config = checkpoint["config"]
    data = config["data"]
    config = with_value(config, "data.masks", data.get("masks", "ignore"))
    config = with_value(config, "data.to_srgb", False)
    began_on_model_0 = checkpoint.get("data_began_without_marks", "data_trained" not in checkpoint)
    pinned = checkpoint["pinned"] | (_colmap_model_0(data) if began_on_model_0 else {})
    pinned["training.exposure_lr_factor"] = 0.0
    if "optimizer" in checkpoint:
        groups = checkpoint["optimizer"]["param_groups"]
        count = sum(len(group["params"]) for group in groups)
        groups = [*groups, {"params": [count]}, {"params": [count + 1]}]  # for the exposures and the warps
        checkpoint = checkpoint | {"optimizer": checkpoint["optimizer"] | {"param_groups": groups}}
    return checkpoint | {"config": config, "pinned": pinned, "cameras": _cameras(checkpoint)}


def _colmap_model_0(data: dict[str, Any]) -> dict[str, str]:
    """The first two releases read it, where today the largest of the numbered models is read."""
    from common.formats.colmap import find_models

    if not data["path"] or data["colmap_path"] or data["format"] not in ("auto", "colmap"):
        return {}
    root = Path(data["path"]).expanduser()
    if data["format"] == "auto" and any((root / f"transforms{end}.json").exists() for end in ("", "_train")):
        return {}
    models = find_models(root)
    is_model_0 = len(models) == 1 and models[0].name == "0" and models[0] != root
    return {"data.colmap_path": str(models[0].relative_to(root))} if is_model_0 else {}


def _cameras(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The first release kept none, and the second no orientation."""
    if "cameras" not in checkpoint:
        return None
    train, others = checkpoint["cameras"]
    orientation = checkpoint.get("orientation", "up")
    return {
        "train": train,
        "others": others,
        "has_alpha": train["has_alpha"],
        "orientation": orientation,
        "turns": [0] * len(train["poses"]),
        "thumbnails": None,
    }
