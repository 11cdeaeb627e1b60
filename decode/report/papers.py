"""The papers' top-1 figures in percent, as (UCF101, HMDB51), to show beside ours."""

from typing import Any

TBRNET_TABLE_4 = {
    "mean": (92.0, 65.2),
    "lstm": (93.5, 69.0),
    "lstm-reverse": (93.3, 68.3),
    "lstm-attention": (94.1, 69.7),
    "bilstm": (94.7, 71.4),
    "bilstm-attention": (95.2, 72.5),
    "bilstm-attention-shortcut": (95.4, 72.8),
}
TBRNET_TABLE_1 = {
    ("c3d", "appearance"): (81.5, 46.2),
    ("c3d", "motion"): (85.9, 53.3),
    ("res-c3d", "appearance"): (82.8, 48.4),
    ("res-c3d", "motion"): (86.1, 57.0),
}
STINP_1_WITH_RESNET_50 = {"spatial": (84.0, 53.2), "temporal": (86.0, 62.1), "fused": (93.4, 66.7)}


def paper_figure(data_set: str, decoder: str, recipe: dict[str, Any]) -> float | None:
    """`data_set` is empty unless the run covers the whole of one under its official lists."""
    pair = TBRNET_TABLE_4.get(decoder)
    if recipe.get("streams") == decoder:
        pair = TBRNET_TABLE_1.get(("res-c3d" if recipe.get("shortcuts") else "c3d", decoder))
    elif recipe["encoder"] == "stinp-1" and recipe.get("depths") in ("50", "50,50"):
        pair = STINP_1_WITH_RESNET_50.get(decoder, pair)
    return pair[data_set == "HMDB51"] if pair and data_set else None
