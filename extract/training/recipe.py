"""How an encoder is trained: the presets, and what suits the device."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from tbrnet.extract.settings import EncoderTraining
from tbrnet.features.runtime.errors import OptionError

FLIP = 0.55  # TBRNet's share
STORED_NAMES = {"temporal_lr_scale": "bare_share", "update_bn_stats": "train_statistics"}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults fine-tune a whole pretrained network, as on a GPU."""

    epochs: int = 30
    draws: int = 4  # segments from each video in an epoch
    patience: int = 8
    batch_size: int = 32
    accumulate: int = 1
    optimiser: str = "adamw"
    schedule: str = "cosine"  # or the papers': "decay", "plateau"
    learning_rate: float = 4e-5
    temporal_lr_scale: float = 1.0  # of that rate, for convolutions with no batch norm after them
    frozen_stages: int = 0
    train_dense: bool = True  # fc6 and fc7
    update_bn_stats: bool = False  # batch norm's
    dropout: float = 0.5  # before the classifiers
    inner_dropout: float = 0.0  # between fc6 and fc7
    undropped: str = ""  # a classifier that has no dropout
    label_smoothing: float = 0.1
    zoom: float = 0.25  # a crop covers up to this share less of each side
    flip: float = 0.0  # the share of crops that are mirrored
    val_segments: int = 4
    seed: int = 0
    use_labels: bool = True

    def to_json(self) -> dict[str, Any]:
        return {STORED_NAMES.get(name, name): value for name, value in asdict(self).items()}


TBRNET_PAPER = Recipe(
    epochs=100,
    draws=12,
    patience=10,
    optimiser="sgd",
    schedule="decay",
    learning_rate=0.01,
    update_bn_stats=True,
    dropout=0.8,
    inner_dropout=0.8,
    label_smoothing=0.0,
    zoom=0.0,
    val_segments=12,
)
STINP_PAPER = replace(TBRNET_PAPER, schedule="plateau", batch_size=64, undropped="spatial")
TINY = Recipe(epochs=3, batch_size=16, learning_rate=2e-3, dropout=0.0, val_segments=2)
FROM_NOTHING = Recipe(epochs=60, patience=15, learning_rate=1e-3, update_bn_stats=True)
#: By architecture, and by whether it trains on a CPU.
FINE_TUNING = {
    ("res-c3d", False): Recipe(),
    ("res-c3d", True): Recipe(epochs=8, batch_size=16, frozen_stages=3, train_dense=False),
    # At the ResNets' own rate, T soon gives every flow the same features.
    ("stinp", False): Recipe(learning_rate=2e-4, temporal_lr_scale=0.01),
    ("stinp", True): Recipe(
        epochs=6,
        draws=1,
        batch_size=8,
        learning_rate=1e-3,
        temporal_lr_scale=0.01,
        frozen_stages=4,
        val_segments=1,
    ),
}


def recipe_for(
    training: EncoderTraining, architecture: str, is_pretrained: bool, device_type: str
) -> Recipe:
    """Return the preset's recipe, with the user's own settings in place of its values."""
    if training.teacher is None and not training.use_labels:
        raise OptionError("--no-use-labels needs a --teacher.")
    if training.preset == "paper":
        preset = STINP_PAPER if architecture == "stinp" else TBRNET_PAPER
    elif training.preset == "tiny":
        preset = replace(TINY, update_bn_stats=not is_pretrained)
    elif is_pretrained:
        preset = FINE_TUNING[architecture, device_type == "cpu"]
    else:
        preset = FROM_NOTHING
    given = {name: value for name, value in training.given().items() if hasattr(preset, name)}
    if training.mirror or (training.mirror is None and training.preset == "paper"):
        given["flip"] = FLIP
    return replace(preset, **given)
