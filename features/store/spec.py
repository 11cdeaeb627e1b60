"""All that shapes a stored feature. Features whose specs differ never share a store."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import digest

FLOW_CROP = 112  # flow is computed at no larger a size, and is given in pixels of this size
# What a stored sampling means where it is silent. Leaving these out keeps format 1's fingerprints.
UNSTATED: dict[str, Any] = {"spacing": "within", "framing": "centre", "stride": None}
VARIANT_NAMES = ("streams", "shortcuts", "connection", "depths", "units")
TEST_ENCODERS = ("tiny", "random")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The frames and the flow that an encoder needs.

    Args:
        segments: Equal parts of a video, each of which gets a feature.
        frames: Frames in each segment.
        step_seconds: The most time between two of them, and the time that a flow field spans.
        size: The side of the encoder's square, in pixels.
        crop_share: The square's share of the window in which shifted crops move.
        flow: As `--flow`, or None for an encoder that reads none.
        flow_stack: Flow fields that start at each frame.
        flow_bound: The pixels that a precomputed flow image's 255 stands for.
        fps: The frame rate of folders of frames.
        region: "left,top,right,bottom" as fractions of the frame, or None for all of it.
        spacing: As `--spacing`.
        framing: As `--framing`.
        stride: As `--stride`. Only the user sets it: an encoder's own is ignored.

    Example:
        >>> stills = tbrnet.Sampling(segments=8, frames=1, size=224, flow=None)
    """

    segments: int = 12
    frames: int = 8
    step_seconds: float = 0.08
    size: int = 112
    crop_share: float = 0.875
    flow: str | None = "dis-medium"
    flow_stack: int = 1
    flow_bound: float = 20.0
    fps: float = 25.0
    region: str | None = None
    spacing: str = "distinct"
    framing: str = "follow"
    stride: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: x for name, x in asdict(self).items() if (name, x) not in UNSTATED.items()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Read what `to_json` gave. Other entries, such as the rest of a spec, are ignored."""
        stated = {own.name: content[own.name] for own in fields(cls) if own.name in content}
        return cls(**UNSTATED | stated)

    @property
    def is_whole(self) -> bool:
        """Whether all of the picture is fitted into the square."""
        return self.framing in ("follow", "squeeze")

    @property
    def flow_size(self) -> int:
        return min(self.size, FLOW_CROP)

    @property
    def flows(self) -> int:
        """The flow fields in a segment."""
        return self.frames + self.flow_stack - 1 if self.flow else 0


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    """What made some features. Exactly one of `weights`, `imported` and `init` is set."""

    encoder: str
    #: The hash of the encoder's weights. Empty while a warm start is not fitted.
    weights: str | None = None
    #: The hash of the values, for features that were imported.
    imported: str | None = None
    #: What an encoder started from and learned to match, for the scores of its own classifiers.
    init: str | None = None
    teacher: str | None = None

    variant: Mapping[str, Any] = field(default_factory=dict)  # by the names of `Variant`
    sampling: Sampling = field(default_factory=Sampling)
    precision: str = "float32"
    views: int = 0
    mirror: bool | None = None  # format 1 does not say
    all_layers: bool = False
    calibration: tuple[list[Any], ...] = ()  # for each convolution that runs in int8
    revisions: Mapping[str, str] = field(default_factory=dict)  # the hub's commits, by repository
    code: str | None = None  # the hash of a user's own encoder's code

    @property
    def fingerprint(self) -> str:
        return digest(self.to_json())

    @property
    def is_extracted(self) -> bool:
        return self.weights is not None

    @property
    def has_mirrors(self) -> bool:
        """Whether some views are mirror images, as they always are in format 1."""
        return self.views > 0 and self.mirror is not False

    def settings(self) -> dict[str, Any]:
        """Return every value under the name of its option, those that go unstated too."""
        return self.to_json() | asdict(self.sampling) | {"mirror": self.has_mirrors}

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. The fingerprint rests on it, so it must never change."""
        content: dict[str, Any] = {"encoder": self.encoder}
        if self.imported is not None:
            return content | {"features": self.imported}
        if self.init is not None:
            content |= {"init": self.init, "teacher": self.teacher}
        else:
            for name in ("weights", "precision", "views", "all_layers"):
                content[name] = getattr(self, name)
        content |= {**self.variant, **self.sampling.to_json()}
        if self.mirror is not None:
            content["mirror"] = self.mirror
        for name in ("revisions", "code", "calibration"):
            if value := getattr(self, name):
                content[name] = value
        return content

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        if "features" in content:
            return cls(encoder=content["encoder"], imported=content["features"])
        values = {own.name: content[own.name] for own in fields(cls) if own.name in content}
        values["calibration"] = tuple(content.get("calibration", ()))
        values["variant"] = {name: content[name] for name in VARIANT_NAMES if name in content}
        return cls(**values, sampling=Sampling.from_json(content))


def refuse_other_kind(store: object, spec: FeatureSpec, protocol: Protocol) -> None:
    """Annotations go with a store of recordings, and labels with a store of clips."""
    if protocol.annotations and not spec.sampling.stride:
        raise UserError(
            f"{store} holds clips, and --annotations needs whole recordings. Extract them into a "
            "new store with --stride 0.64."
        )
    if spec.sampling.stride and not protocol.annotations:
        raise UserError(f"{store} holds whole recordings. Give their --annotations.")
