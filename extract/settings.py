"""The options of stage one. Importing this is quick, so that `--help` is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.options import Settings, device_option, option, scheduler_option

DEFAULT_ENCODER = "res-c3d"
ENCODERS = "res-c3d, dinov2, stinp-1, stinp-2, c3d, tiny, timm:NAME, hf:NAME, torchvision:NAME"
FLOWS = ("dis-medium", "dis-fast", "tvl1", "precomputed")
FRAMINGS = ("follow", "squeeze", "centre", "paper")
SPACINGS = ("distinct", "within", "even")
PAPER_READING: dict[str, Any] = {"flow": "tvl1", "framing": "paper", "spacing": "even"}
PRECISIONS = ("float32", "bfloat16", "float16", "int8")
CONNECTIONS = (
    "multiply",
    "add",
    "direct-multiply",
    "direct-add",
    "multiply-to-motion",
    "add-to-motion",
    "multiply-both",
    "none",
)
MAX_SEGMENTS = 256
DEFAULT_STRIDE = 0.64  # seconds: a Res-C3D segment's eight frames, 80 ms apart
# Views after the centre crop, as (x, y, mirrored). A mirror turns "left" into "right", so only
# --mirror gives these.
MIRRORED_VIEWS = [
    (0.5, 0.5, True),
    (0.0, 0.0, False),
    (1.0, 1.0, True),
    (1.0, 0.0, False),
    (0.0, 1.0, True),
    (0.0, 0.0, True),
    (1.0, 1.0, False),
    (1.0, 0.0, True),
    (0.0, 1.0, False),
]
VIEWS = [
    (0.0, 0.0, False),
    (1.0, 1.0, False),
    (1.0, 0.0, False),
    (0.0, 1.0, False),
    (0.0, 0.5, False),
    (1.0, 0.5, False),
    (0.5, 0.0, False),
    (0.5, 1.0, False),
    (0.25, 0.25, False),
]


def parse_region(region: str | None) -> tuple[float, float, float, float]:
    try:
        left, top, right, bottom = map(float, (region or "0,0,1,1").split(","))
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    except ValueError:
        pass
    raise OptionError(
        f"--region is {region!r}. Give left,top,right,bottom as fractions of the upright frame: "
        "0.5,0,1,1 is its right half."
    )


@dataclass(frozen=True, kw_only=True)
class Variant(Settings):
    """Which form of a named encoder. None leaves the encoder's own default."""

    title = "The encoder's form"

    streams: str | None = option(
        None, "Use both streams, or one alone.", choices=("both", "appearance", "motion")
    )
    shortcuts: bool | None = option(None, "Res-C3D, or C3D without them.")
    connection: str | None = option(None, "How Res-C3D's streams meet.", choices=CONNECTIONS)
    depths: str | None = option(
        None, "STINP's spatial and temporal ResNet: 18, 50 or 152.", metavar="50,50"
    )
    units: str | None = option(
        None, "Which of a stage's units STINP changes.", choices=("second", "all")
    )


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    """How videos are sampled. None leaves the store's value, or else the encoder's."""

    title = "Reading videos"

    segments: int | None = option(None, "Segments for each video.", within=(1, MAX_SEGMENTS))
    flow: str | None = option(None, "Where optical flow comes from.", choices=FLOWS)
    flow_bound: float | None = option(
        None, "The pixels that precomputed flow's 255 stands for.", within=(1, 1000)
    )
    fps: float | None = option(None, "Frame rate of folders of frames.", within=(0.001, 10_000))
    region: str | None = option(
        None, "Use this part of the frame, in fractions.", metavar="LEFT,TOP,RIGHT,BOTTOM"
    )
    framing: str | None = option(
        None, "How a frame becomes a square. A new store follows the motion.", choices=FRAMINGS
    )
    spacing: str | None = option(None, "How a segment's frames are spaced.", choices=SPACINGS)
    stride: float | None = option(
        None,
        "Encode whole recordings, a segment every so many seconds.",
        within=(0.01, 600),
        metavar="SECONDS",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.region is not None:
            spelled = ",".join(f"{edge:g}" for edge in parse_region(self.region))
            object.__setattr__(self, "region", spelled)

    def for_preset(self, preset: str) -> Reading:
        """Fill in what a preset decides."""
        return Reading(**PAPER_READING | self.given()) if preset == "paper" else self


@dataclass(frozen=True, kw_only=True)
class Hardware(Settings):
    """Where the work runs. None of it changes a feature."""

    title = "Hardware"

    device: str = device_option()
    workers: int | None = option(None, "Processes that read videos.", within=(1, 1024))


@dataclass(frozen=True, kw_only=True)
class Extraction(Settings):
    """What a store holds. None leaves the store's value."""

    title = "The store"

    precision: str | None = option(None, "A new store gets float32.", choices=PRECISIONS)
    views: int | None = option(None, "Also store this many shifted crops.", within=(0, len(VIEWS)))
    mirror: bool | None = option(None, "Mirror some crops: for classes that a mirror leaves alike.")
    all_layers: bool | None = option(None, "Also store the encoder's other layers.")
    refit: bool = option(False, "Fit the warm start anew and extract again; the old one is kept.")
    keep_fit: bool = option(False, "Keep a warm start that was fitted on few videos.")
    scheduler: str | None = scheduler_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.refit and self.keep_fit:
            raise OptionError("Give --refit or --keep-fit, not both.")

    def stored(self) -> dict[str, Any]:
        """Return those of the given settings that every store's spec has."""
        names = ("precision", "views", "all_layers")
        return {name: value for name, value in self.given().items() if name in names}


@dataclass(frozen=True, kw_only=True)
class EncoderTraining(Settings):
    """How an encoder is trained. None leaves the preset's value."""

    title = "Training the encoder"

    preset: str = option("default", "The recipe.", choices=("default", "paper", "tiny"))
    init: str | Path | None = option(
        None, "Start from imagenet, an encoder's folder, or none.", metavar="NAME|PATH"
    )
    teacher: str | Path | None = option(
        None, "Learn to match this encoder, or this store.", metavar="NAME|PATH"
    )
    use_labels: bool = option(True, "With a teacher: let the labels shape the encoder too.")
    epochs: int | None = option(None, "At most this many epochs.", within=(1, 100_000))
    draws: int | None = option(None, "Segments from each video in an epoch.", within=(1, 4096))
    patience: int | None = option(
        None, "Stop after this many epochs without gain; 0 never.", within=(0, 100_000)
    )
    batch_size: int | None = option(None, "Segments for each step.", within=(1, 65_536))
    accumulate: int | None = option(None, "Split each batch in this many.", within=(1, 65_536))
    learning_rate: float | None = option(None, "The first learning rate.", within=(1e-12, 1e12))
    frozen_stages: int | None = option(None, "Leave this many lower stages.", within=(0, 5))
    mirror: bool | None = option(None, "Mirror some clips. Only if no class is a direction.")
    seed: int = option(0, "Seeds weights, order and augmentation.", within=(0, 2**31))
    cache: str | Path | None = option(None, "Keep decoded videos in this folder.", metavar="FOLDER")
    cache_limit: float = option(20.0, "The cache's size in GB.", within=(0, 1e6))
