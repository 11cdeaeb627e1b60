"""The papers' top-1 figures in percent, as (UCF101, HMDB51), to show beside ours."""

from tbrnet.features.store.spec import FeatureSpec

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
# Tables 2 to 5: the spatial branch, the temporal branch and their fusion.
STINP = {
    ("stinp-1", "50,50"): ((84.0, 53.2), (86.0, 62.1), (93.4, 66.7)),
    ("stinp-2", "50,50"): ((83.2, 53.0), (86.0, 62.1), (93.0, 67.1)),
    ("stinp-1", "50,152"): ((89.8, 61.6), (86.4, 60.8), (94.4, 69.6)),
    ("stinp-2", "50,152"): ((87.5, 59.0), (86.6, 60.2), (94.0, 69.0)),
    ("stinp-1", "152,50"): ((86.3, 54.1), (85.0, 61.8), (93.6, 68.7)),
    ("stinp-2", "152,50"): ((85.8, 53.8), (85.0, 61.2), (93.5, 68.5)),
    ("stinp-1", "152,152"): ((85.8, 56.6), (86.1, 60.0), (93.7, 67.8)),
    ("stinp-2", "152,152"): ((86.2, 55.8), (84.5, 58.8), (93.3, 68.0)),
}


def paper_figure(data_set: str, decoder: str, spec: FeatureSpec) -> float | None:
    """`data_set` is empty unless the run covers the whole of one under its official lists."""
    pair = TBRNET_TABLE_4.get(decoder)
    if spec.variant.get("streams") == decoder:
        pair = TBRNET_TABLE_1.get(("res-c3d" if spec.variant.get("shortcuts") else "c3d", decoder))
    elif branches := STINP.get((spec.encoder, spec.variant.get("depths", ""))):
        pair = dict(zip(("spatial", "temporal", "fused"), branches, strict=True)).get(decoder, pair)
    return pair[data_set == "HMDB51"] if pair and data_set else None
