"""What made a store's features, and their shape."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import digest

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
    #: All that shapes a feature: weights, sampling, flow, layers, precision.
    recipe: dict[str, Any]
    segments: int
    #: The layers that are joined in `features`, in order, with their widths.
    feature: list[tuple[str, int]]
    #: Further layers, each in an array of its own.
    extra: list[tuple[str, int]] = field(default_factory=list)
    views: int = 0
    dtype: str = "float16"
    #: The encoder's folder, as `Place.refer_to` spells it. None for one known by name.
    encoder_path: str | None = None
    exposures: list[Exposure] = field(default_factory=list)
    #: Hashes of the videos that the warm start was fitted on, and int8 calibrated on.
    fitted_on: list[str] = field(default_factory=list)
    calibrated_on: list[str] = field(default_factory=list)
    keep_fit: bool = False
    #: Of imported features: whether the export had the videos' looks, and their files' hashes.
    imported_looks: bool = False
    imported_files: bool = False

    @property
    def fingerprint(self) -> str:
        return digest(self.recipe)

    @property
    def width(self) -> int:
        return sum(width for _, width in self.feature)

    @property
    def knows_files(self) -> bool:
        return "weights" in self.recipe or self.imported_files or bool(self.exposures)

    @property
    def mirrored_views(self) -> list[bool]:
        """Whether each stored view is a mirror image."""
        return [has_mirrors(self.recipe) and view in MIRRORED for view in range(self.views)]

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
        return asdict(self) | {"fingerprint": self.fingerprint}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        fields = {name: content[name] for name in cls.__dataclass_fields__ if name in content}
        for name in ("feature", "extra"):
            fields[name] = [tuple(layer) for layer in fields[name]]
        fields["exposures"] = [Exposure(**exposure) for exposure in content["exposures"]]
        return cls(**fields)


def has_mirrors(recipe: dict[str, Any]) -> bool:
    """A recipe of format 1 does not say, and its views are mirrored."""
    return bool(recipe.get("views") and recipe.get("mirror", True))


def refuse_other_recipe(held: dict[str, Any], wanted: dict[str, Any], where: object) -> None:
    """Name each setting in `wanted` that differs from what the store's features were made with."""
    differences = [
        f"{name} is {held.get(name)} in the store and {value} here"
        for name, value in wanted.items()
        if held.get(name) != value
    ]
    if differences:
        raise UserError(
            f"{where} holds features that were made otherwise: {'; '.join(differences)}. "
            "Features that differ never share a store: use a new one, or leave the option out."
        )
