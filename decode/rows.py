"""From a decoder's settings to the rows of a run, and back."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from tbrnet.decode.data.inputs import Inputs, Selection
from tbrnet.decode.models.catalog import Factory
from tbrnet.decode.settings import FOR_RECORDINGS, DecoderTraining
from tbrnet.features.protocol.plan import Split
from tbrnet.features.runs.run import BASELINES, BLEND, PROBE_SETTINGS, TEMPORAL, Row, RunSplit
from tbrnet.features.runtime.definitions import code_digest
from tbrnet.features.runtime.files import digest
from tbrnet.features.runtime.progress import log

PROJECTION_SETTINGS = ("retrain", "selection", "width")
#: These are stored as the row's decoder, its selection of layers, and the views that it draws.
FOLDED_IN = ("decoder", "layers", "stores", "pool_segments", "use_views", "mirror")


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """What a row's stored settings say."""

    training: DecoderTraining  # resolved
    selection: Selection
    views: int  # augmented views that it trains on

    @classmethod
    def of(cls, row: Row) -> Self:
        names = {setting.name for setting in fields(DecoderTraining)}
        given = {name: value for name, value in row.settings.items() if name in names}
        return cls(
            training=DecoderTraining(decoder=row.decoder, **given),
            selection=Selection.from_json(row.settings["selection"]),
            views=row.settings.get("views", 0),
        )


def projection_key(row: Row, split: RunSplit) -> str:
    """Name the projection, which all rows with the same inputs and width share."""
    return digest([split.key, {name: row.settings[name] for name in PROJECTION_SETTINGS}])


def familiarity_key(row: Row, split: RunSplit) -> str:
    """Name what tells unfamiliar clips, which all rows with the same inputs share."""
    return digest([split.key, "familiarity", row.settings["selection"]])


def temporal_beside(row: Row) -> Row:
    """Return the temporal decoder that reads the same features as `row`."""
    settings = {name: row.settings[name] for name in PROBE_SETTINGS}
    return Row(name=TEMPORAL, decoder=TEMPORAL, settings=settings)


def segments_key(row: Row, split: RunSplit) -> str:
    """Name the projection of a recording's segments. The probe has the default width."""
    width = row.settings.get("width", FOR_RECORDINGS["width"])
    return digest([split.key, "segments", row.settings["selection"], width])


def keys_of(row: Row, split: RunSplit, seeds: int) -> set[str]:
    """Name the files that a row may need to predict."""
    keys = {familiarity_key(row, split), temporal_beside(row).key(split, 0)}
    parts = [row, *row.halves()] if row.is_blend else [row]
    for own in parts:
        keys |= {segments_key(own, split), *(own.key(split, seed) for seed in range(seeds))}
    if row.decoder not in BASELINES:
        keys.add(projection_key(row, split))
    return keys


def rows_for(
    name: str, settings: DecoderTraining, inputs: Inputs, split: Split, factory: Factory | None
) -> list[Row]:
    """Return a decoder's row, and then its blend with the probe if that is wanted."""
    selection = Selection.of(inputs.stores, settings)
    settings = settings.resolved(len(split.train), sum(selection.widths), not len(split.test))
    if settings.decoder in BASELINES:
        return stored_rows(name, settings, selection, {})
    values: dict[str, Any] = {}
    mirror = settings.mirror
    if settings.use_views and any(inputs.mirrored_views(selection)):
        if mirror is None:  # format 1 mirrored its views unasked
            mirror = any(store.header.spec.mirror for store in inputs.stores)
        if not mirror:
            log.info(
                "The store's mirrored views are left out. If no class is a direction: --mirror."
            )
        values["mirror"] = mirror
    values["views"] = len(inputs.views(selection, bool(mirror))) if settings.use_views else 0
    if factory is not None:
        values["code"] = code_digest(factory)
    elif settings.preset == "paper":
        values["dropout_on"] = "states"
    return stored_rows(name, settings, selection, values)


def stored_rows(
    name: str, settings: DecoderTraining, selection: Selection, further: dict[str, Any]
) -> list[Row]:
    """Return the row of resolved `settings`, and then any blend."""
    values = asdict(settings) | {"selection": selection.to_json()}
    if settings.decoder in BASELINES:
        values = {key: values[key] for key in PROBE_SETTINGS}
        return [Row(name=name, decoder=settings.decoder, settings=values)]
    values = {key: value for key, value in values.items() if key not in FOLDED_IN} | further
    alone = Row(name=name, decoder=settings.decoder, settings=values | {"add_probe": False})
    blend = Row(name=name + BLEND, decoder=settings.decoder, settings=values)
    return [alone, blend] if settings.add_probe else [alone]
