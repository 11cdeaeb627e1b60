"""The options of stage two. Importing this is quick, so that `--help` is."""

from dataclasses import dataclass, replace
from typing import Any, Self

from tbrnet.features.runtime.errors import OptionError, some
from tbrnet.features.runtime.options import Settings, device_option, option, scheduler_option

DEFAULT_DECODER = "bilstm-attention-shortcut"
TABLE_4 = (
    DEFAULT_DECODER,
    "mean",
    "lstm",
    "lstm-reverse",
    "lstm-attention",
    "bilstm",
    "bilstm-attention",
)
SEGMENT_DECODERS = (*TABLE_4, f"{DEFAULT_DECODER}-unbounded", "linear")
SMALL_SET = 2000  # training videos

#: What each preset decides, where the user does not.
DEFAULT_PRESET: dict[str, Any] = {
    "epochs": 30,
    "patience": 10,
    "hidden": 128,
    "width": 256,
    "dropout": 0.5,
    "learning_rate": 2e-3,
    "batch_size": 64,
    "retrain": False,
    "add_probe": True,
}
FOR_SMALL_SETS = {"batch_size": 32, "retrain": True}
FOR_THE_MEAN = {"learning_rate": 1e-2, "dropout": 0.0}  # the LSTMs' recipe would underfit it
FOR_RECORDINGS: dict[str, Any] = {  # a batch holds windows of segments
    "epochs": 30,
    "hidden": 64,
    "width": 128,
    "dropout": 0.3,
    "learning_rate": 5e-3,
    "batch_size": 8,
    "retrain": True,
    "add_probe": True,
}
PRESET_CHANGES: dict[str, dict[str, Any]] = {
    "default": {},
    "tiny": {"epochs": 15, "hidden": 16, "width": 32, "learning_rate": 1e-2, "dropout": 0.1},
    "paper": {
        "epochs": 100,
        "width": 0,
        "learning_rate": 0.01,
        "batch_size": 32,
        "retrain": False,
        "add_probe": False,
    },
}


@dataclass(frozen=True, kw_only=True)
class DecoderTraining(Settings):
    """One decoder, and how it is trained. None leaves the preset's value."""

    title = "The decoder"

    decoder: str = option(
        DEFAULT_DECODER, f"Such as {', '.join(TABLE_4)}, temporal or linear.", metavar="NAME"
    )
    preset: str = option("default", "The recipe.", choices=("default", "paper", "tiny"))
    epochs: int | None = option(None, "At most this many epochs.", within=(1, 100_000))
    patience: int | None = option(
        None, "Stop after this many epochs without gain; 0 never.", within=(0, 100_000)
    )
    hidden: int | None = option(None, "LSTM units for each direction.", within=(1, 65_536))
    width: int | None = option(
        None, "Narrow the features to this width; 0 keeps them whole.", within=(0, 65_536)
    )
    dropout: float | None = option(None, "The share of units dropped.", within=(0, 0.99))
    learning_rate: float | None = option(None, "The first learning rate.", within=(1e-12, 1e12))
    batch_size: int | None = option(None, "Videos for each step.", within=(1, 65_536))
    retrain: bool | None = option(
        None, "After validating, train again with the validation videos. Default on small sets."
    )
    add_probe: bool | None = option(
        None, "Also score each decoder blended with the probe. The paper preset does not."
    )
    use_views: bool = option(True, "Train on the store's augmented views, if it has any.")
    mirror: bool | None = option(None, "Use mirrored views. Only if no class is a direction.")
    layers: str | None = option(
        None, "Read these stored layers or streams, such as motion.", metavar="A+B"
    )
    stores: str | None = option(None, "Of several stores, join these.", metavar="1+2")
    pool_segments: int | None = option(
        None, "Average the store's segments into this many.", within=(1, 4096)
    )

    def resolved(self, training_videos: int, feature_width: int, is_final: bool) -> Self:
        """Fill in what the preset decides."""
        values = dict(DEFAULT_PRESET)
        if training_videos <= SMALL_SET:
            values |= FOR_SMALL_SETS
        if self.decoder == "mean":
            values |= FOR_THE_MEAN
        values |= PRESET_CHANGES[self.preset]
        if self.preset == "paper":
            values["hidden"] = max(1, feature_width // 2)
        values |= self.given()
        if is_final:
            values["retrain"] = True
        return replace(self, **values)

    def for_recordings(self) -> Self:
        """Fill in what the preset decides for a decoder that answers for each segment."""
        if self.decoder not in SEGMENT_DECODERS:
            raise OptionError(
                f"With --annotations, --decoder is one of {some(SEGMENT_DECODERS, 9)}."
            )
        for name, is_wrong in (
            ("--preset paper", self.preset == "paper"),
            ("--width 0", self.width == 0),
            ("--patience", self.patience is not None),
            ("a decoder's --segments", self.pool_segments is not None),
        ):
            if is_wrong:
                raise OptionError(f"{name} is for clips, and does not go with --annotations.")
        return replace(self, **FOR_RECORDINGS | PRESET_CHANGES[self.preset] | self.given())


@dataclass(frozen=True, kw_only=True)
class Running(Settings):
    """How often, and where, decoders train."""

    title = "Hardware"

    seeds: int = option(3, "Train each decoder with this many seeds.", within=(1, 1000))
    device: str = device_option()
    scheduler: str | None = scheduler_option()
