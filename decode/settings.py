"""The options of stage two. Importing this is quick, so that `--help` is."""

from dataclasses import dataclass, replace
from typing import Any, Self

from tbrnet.features.options import Settings, option
from tbrnet.features.settings import device_option, scheduler_option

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
DECODERS = (*TABLE_4, f"{DEFAULT_DECODER}-unbounded", "linear")
SMALL_SET = 2000  # training videos


@dataclass(frozen=True, kw_only=True)
class DecoderTraining(Settings):
    """One decoder, and how it is trained. None leaves the preset's value."""

    decoder: str = option(DEFAULT_DECODER, f"One of {', '.join(DECODERS)}.", metavar="NAME")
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
        is_small = training_videos <= SMALL_SET
        preset: dict[str, Any] = {"epochs": 30, "patience": 10, "hidden": 128, "width": 256}
        preset |= {"dropout": 0.5}
        preset |= {"learning_rate": 2e-3, "batch_size": 32 if is_small else 64, "retrain": is_small}
        preset |= {"add_probe": self.preset != "paper"}
        if self.decoder == "mean":  # one linear layer, which the LSTMs' recipe would underfit
            preset |= {"learning_rate": 1e-2, "dropout": 0.0}
        if self.preset == "tiny":
            preset |= {"epochs": 15, "hidden": 16, "width": 32, "learning_rate": 1e-2}
            preset |= {"dropout": 0.1}
        elif self.preset == "paper":
            preset |= {"epochs": 100, "hidden": max(1, feature_width // 2), "width": 0}
            preset |= {"learning_rate": 0.01, "batch_size": 32, "retrain": False}
        preset |= self.given() | ({"retrain": True} if is_final else {})
        return replace(self, **preset)


@dataclass(frozen=True, kw_only=True)
class Running(Settings):
    """How often, and where, decoders train."""

    seeds: int = option(3, "Train each decoder with this many seeds.", within=(1, 1000))
    device: str = device_option()
    scheduler: str | None = scheduler_option()
