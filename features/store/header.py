"""What made a store's features, and their shape."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.store.spec import FeatureSpec

MIRRORED = (0, 2, 4, 5, 7)  # which views are mirror images, in a store that has such


@dataclass(frozen=True)
class Part:
    """One layer: a range of columns in one of the store's arrays."""

    name: str
    array: str
    start: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Header:
    spec: FeatureSpec
    segments: int
    #: The layers that are joined in `features`, in order, with their widths.
    feature: list[tuple[str, int]]
    #: Further layers, each in an array of its own.
    extra: list[tuple[str, int]] = field(default_factory=list)
    views: int = 0
    dtype: str = "float16"
    #: The encoder's folder, as `StoreLocation.refer_to` spells it. None for one known by name.
    encoder_path: str | None = None
    provenance: list[TrainingProvenance] = field(default_factory=list)
    #: Hashes of the videos that the warm start was fitted on, and int8 calibrated on.
    fitted_on: list[str] = field(default_factory=list)
    calibrated_on: list[str] = field(default_factory=list)
    keep_fit: bool = False
    #: Of imported features: whether the export had perceptual signatures, and files' hashes.
    imported_looks: bool = False
    imported_files: bool = False

    @property
    def fingerprint(self) -> str:
        return self.spec.fingerprint

    @property
    def width(self) -> int:
        return sum(width for _, width in self.feature)

    @property
    def knows_files(self) -> bool:
        return self.spec.is_extracted or self.imported_files or bool(self.provenance)

    @property
    def mirrored_views(self) -> list[bool]:
        """Whether each stored view is a mirror image."""
        return [self.spec.has_mirrors and view in MIRRORED for view in range(self.views)]

    def parts(self, layers: str | None = None) -> list[Part]:
        """Resolve `a+b`. A stream's name, such as `motion`, means its part of the feature."""
        main, start = [], 0
        for name, width in self.feature:
            main.append(Part(name, "features", start, width))
            start += width
        known = {p.name: p for p in main} | {n: Part(n, n, 0, width) for n, width in self.extra}
        if layers is None:
            return main
        chosen = []
        for name in map(str.strip, layers.split("+")):
            stream = [part for part in main if part.name.startswith(f"{name}_")]
            if name not in known and not stream:
                raise UserError(
                    f"The store has no layer {name!r}, only {', '.join(known)}. "
                    "`extract --all-layers` stores all that an encoder has."
                )
            chosen += [known[name]] if name in known else stream
        return chosen

    def to_json(self) -> dict[str, Any]:
        content = {name: x for name, x in vars(self).items() if name not in ("spec", "provenance")}
        return content | {
            "recipe": self.spec.to_json(),
            "exposures": [asdict(training) for training in self.provenance],
            "fingerprint": self.fingerprint,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        values = {own.name: content[own.name] for own in fields(cls) if own.name in content}
        for name in ("feature", "extra"):
            values[name] = [tuple(layer) for layer in values[name]]
        return cls(
            spec=FeatureSpec.from_json(content["recipe"]),
            provenance=[TrainingProvenance(**training) for training in content["exposures"]],
            **values,
        )
