"""`import`: any extractor's features into a store, so that they can use all of stage two."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.identity import bytes_hash
from tbrnet.features.dataset.listing import check_labels, from_layout
from tbrnet.features.dataset.tables import MAX_ROWS
from tbrnet.features.dataset.video import PARTS, Video, clean_text
from tbrnet.features.protocol.signatures import PERCEPTUAL_HEIGHT, PERCEPTUAL_WIDTH
from tbrnet.features.runtime.errors import OptionError, UserError, some
from tbrnet.features.runtime.files import digest, local_path, read_manifest
from tbrnet.features.runtime.progress import log, progress
from tbrnet.features.store.export_records import ExportedVideo, ExportManifest, Origin, read_trailer
from tbrnet.features.store.exporting import file_name, manifest_in
from tbrnet.features.store.header import Header
from tbrnet.features.store.segments import pooling
from tbrnet.features.store.spec import FeatureSpec
from tbrnet.features.store.writer import Filled, Writer

IMPORT_SEGMENTS = 12  # where lengths differ
MAX_WIDTH = 262_144
MAX_SEGMENTS = 4096
MAX_VALUES = 1 << 28  # for one video
MAX_MAGNITUDE = 1e15  # sums of squares then fit in float32

FEWEST_OTHERS = 3
#: The gap, and the largest share of the videos that may lie beyond it.
ANY_VALUE = 1000, 0.02
REPEATED_VALUE = 30, 0.25  # a measurement is seldom the very same number twice


@dataclass(frozen=True)
class Item:
    video: Video
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Any]
    perceptual_signature: NDArray[np.uint8] | None = None


def import_features(path: str | Path, store: str | Path, *, segments: int | None = None) -> Filled:
    """Fill a store with any extractor's features.

    Args:
        path: An HDF5 file, or a folder of `.npy` files laid out like a folder of videos. Each
            video's features are (step, width).
        store: A new store's folder, or its `s3://` address.
        segments: Average each video's steps into this many. By default they stay as they are if
            all videos have as many, and otherwise become 12.

    Returns:
        The counts, and the videos that failed.

    Example:
        >>> filled = tbrnet.import_features("i3d_features", "i3d.zarr", segments=16)
    """
    path = local_path(path)
    if segments is not None and not 1 <= segments <= MAX_SEGMENTS:
        raise OptionError(f"--segments is {segments}; give a value from 1 to {MAX_SEGMENTS}.")
    with _opened(path) as (items, origins):
        width, segments, dtype = _layout(items, path, segments)
        _refuse_mixture(items, origins, path)

        def sequence(item: Item) -> NDArray[Any]:
            return _pooled(np.asarray(item.load(), dtype).reshape(-1, width), segments)

        videos = _checked(items, width, segments, dtype)
        check_labels(videos)
        values_hash = digest(sorted(video.flow_content for video in videos))
        spec = FeatureSpec(encoder="imported", imported=values_hash)
        header = Header(spec=spec, segments=segments, feature=[("feature", width)], dtype=dtype)
        header = _with_provenance(header, items, origins)

        by_name = {item.video.name: item for item in items}
        with Writer.open(store) as writer:
            if not writer.is_begun:
                writer.set_header(header)
            elif writer.header.spec != spec:
                raise UserError(f"{store} holds other features. Import into a new store.")
            writer.update(videos)

            def signatures(rows: Sequence[int]) -> dict[str, Sequence[Any]]:
                held = (by_name[writer.videos[row].name].perceptual_signature for row in rows)
                blank = np.zeros(PERCEPTUAL_WIDTH * PERCEPTUAL_HEIGHT, np.uint8)
                if not writer.has_perceptual_signatures:
                    return {}
                return {"look": [blank if x is None else x for x in held]}

            todo = [row for row in writer.rows().values() if writer.videos[row].status == "missing"]
            blocks = writer.blocks("features", np.array(todo, np.intp))
            for block in progress(blocks, "Importing", len(todo), size=len):
                rows = block.tolist()
                values = [sequence(by_name[writer.videos[row].name]) for row in rows]
                writer.put(rows, {"features": values, **signatures(rows)})
            if lost := [r for r in writer.marked_lost.get("look", ()) if writer.videos[r].present]:
                writer.put(lost, signatures(lost))
            return writer.summary(todo)


def _pooled(x: NDArray[Any], segments: int) -> NDArray[Any]:
    return x if len(x) == segments else (pooling(len(x), segments) @ x).astype(x.dtype)


def _checked(items: list[Item], width: int, segments: int, dtype: str) -> list[Video]:
    """Hash each video's values, and fail those that no decoder could learn from."""
    videos, peaks = [], []
    for item in progress(items, "Checking features"):
        steps: NDArray[Any] = np.full(1, np.nan)
        x = steps
        if item.shape[0]:
            steps = np.asarray(item.load(), dtype).reshape(-1, width)
            x = _pooled(steps, segments)
        own, peak = bytes_hash(x.tobytes()), Peak.of(steps)
        video = replace(item.video, content=item.video.content or own, flow_content=own)
        if not abs(peak.value) <= MAX_MAGNITUDE:
            video = replace(video, status="failed", error="it is empty, NaN, or beyond 1e15")
            peak = Peak(0, False)
        videos.append(video)
        peaks.append(peak)
    for index, cause in fillers(peaks).items():
        videos[index] = replace(videos[index], status="failed", error=cause)
    return videos


def _refuse_mixture(items: list[Item], origins: list[Origin], path: Path) -> None:
    if len({origin.fingerprint for origin in origins}) > 1:
        raise UserError(
            f"{path} mixes files from stores that were made otherwise, and features that differ "
            "never share a store. Import each export on its own."
        )
    strangers = [item.video.name for item in items if not item.video.content]
    if strangers and any(origin.provenance for origin in origins):
        raise UserError(
            f"{some(strangers)} were not exported under these names, so tbrnet can't tell "
            "whether their encoder trained on them. Restore the names, and use --labels."
        )


def _with_provenance(header: Header, items: list[Item], origins: list[Origin]) -> Header:
    """Keep what the leak guard needs: what the encoder saw, and what each video looks like."""
    if not origins:
        return header
    provenance = {digest(asdict(e)): e for origin in origins for e in origin.provenance}
    feature = origins[0].feature
    return replace(
        header,
        feature=feature if sum(width for _, width in feature) == header.width else header.feature,
        provenance=list(provenance.values()),
        imported_looks=any(item.perceptual_signature is not None for item in items),
        imported_files=origins[0].knows_files and all(item.video.content for item in items),
    )


def _layout(items: list[Item], path: Path, segments: int | None) -> tuple[int, int, str]:
    """Return the width, the segments and the type, from the files' headers alone."""
    if not items:
        raise UserError(f"{path} holds no features: no .npy file, or no HDF5 data set.")
    if twice := [name for name, n in Counter(i.video.name for i in items).items() if n > 1]:
        raise UserError(f"{path} names a video twice: {some(twice)}. Keep one of each.")
    for item in items:
        name, shape = item.video.name, item.shape
        if item.dtype.kind not in "fiub" or len(shape) not in (1, 2) or not shape[-1]:
            raise UserError(
                f"{name} is {item.dtype} of shape {shape}. Give numbers, (step, width)."
            )
        if shape[-1] > MAX_WIDTH or np.prod(shape, dtype=float) > MAX_VALUES:
            raise UserError(
                f"{name} is {shape}, past the limit of {MAX_WIDTH:,} wide or {MAX_VALUES:,} values."
            )
        if shape[-1] != items[0].shape[-1]:
            raise UserError(
                f"{name} is {shape} and {items[0].video.name} {items[0].shape}. Each must be "
                "(step, width), with one width."
            )
    lengths = {item.shape[0] if len(item.shape) == 2 else 1 for item in items} - {0} or {1}
    is_even = len(lengths) == 1 and max(lengths) <= MAX_SEGMENTS
    segments = segments or (max(lengths) if is_even else IMPORT_SEGMENTS)
    if lengths != {segments}:
        log.info(f"Averaging {min(lengths)} to {max(lengths)} steps into {segments} segments.")
    dtype = np.result_type(
        *{i.dtype if i.dtype.kind == "f" else np.dtype("float32") for i in items}
    )
    return items[0].shape[-1], segments, "float64" if dtype.itemsize > 8 else dtype.name


@contextmanager
def _opened(path: Path) -> Iterator[tuple[list[Item], list[Origin]]]:
    if path.is_dir():
        yield _from_folder(path)
        return
    if not h5py.is_hdf5(path):
        raise UserError(f"{path} is neither an HDF5 file nor a folder of .npy files.")
    ours = manifest_in(path)
    with h5py.File(path) as file:
        items = _from_hdf5(file, path)
        if not ours:
            yield items, []
            return
        origin = Origin.of(ours.header)
        records = {record["name"]: record for record in ours.records.values()}
        for index, item in enumerate(items):
            if record := records.get(item.video.name):
                known = ExportedVideo.from_record(record | {"label": item.video.label}, origin)
                items[index] = replace(
                    item, video=known.video, perceptual_signature=known.perceptual_signature
                )
        yield items, [origin]


def _from_folder(root: Path) -> tuple[list[Item], list[Origin]]:
    files = {
        clean_text(file.relative_to(root).as_posix()): str(file)
        for file in sorted(root.rglob("*.[nN][pP][yY]"))
        if not file.name.startswith(".")
    }
    listed, origins = _manifests_near(root)
    if lost := listed.keys() - files.keys():
        log.warning(f"{root} lacks files that were exported to it: {some(sorted(lost))}.")
    used = {id(known.origin): known.origin for known in listed.values()}
    items = []
    for video in from_layout(files, root):
        try:
            array = np.lib.format.open_memmap(video.path, "r")  # never unpickles
        except (ValueError, EOFError) as error:
            raise UserError(f"{video.path} is not a whole .npy file of numbers: {error}") from None
        load = partial(np.load, video.path, allow_pickle=False)
        item = Item(replace(video, name=video.name[:-4]), array.shape, array.dtype, load)
        known = read_trailer(Path(video.path), array.offset + array.nbytes, origins)
        if known := known or listed.get(video.name):
            used[id(known.origin)] = known.origin
            item = replace(
                item,
                video=_as_placed(known, item.video),
                perceptual_signature=known.perceptual_signature,
            )
        items.append(item)
    return items, list(used.values())


def _manifests_near(root: Path) -> tuple[dict[str, ExportedVideo], dict[str, Origin]]:
    """Return the files below `root` that an export.json lists, and the exports' origins by key."""
    root, listed, origins = root.resolve(), {}, {}
    above = [folder / "export.json" for folder in root.parents]
    for path in [*filter(os.path.isfile, above), *sorted(root.rglob("export.json"))]:
        try:
            manifest = ExportManifest.from_json(read_manifest(path.parent, "export"))
        except UserError:
            if path.parent == root:
                raise
            continue  # another tool's
        origin = Origin.of(manifest.header)
        origins[origin.key] = origin
        for name, record in manifest.records.items():
            if (file := path.parent / name).is_relative_to(root):
                listed[file.relative_to(root).as_posix()] = ExportedVideo.from_record(
                    record, origin
                )
    return listed, origins


def _as_placed(known: ExportedVideo, placed: Video) -> Video:
    """Return an exported video as its file now lies: moving it to another class relabels it."""
    video = known.video
    exported = file_name(video.name).removesuffix(".npy")
    if f"/{exported}".endswith(f"/{placed.name}"):
        return video
    moved: dict[str, Any] = {n: getattr(placed, n) for n in ("label", "part", "subfolder")}
    video = replace(video, **{name: value for name, value in moved.items() if value})
    if known.origin.provenance:  # the guard finds groups in names, so these stay
        return video
    return replace(video, name=placed.name, start=None, end=None)


def _from_hdf5(file: Any, path: Path) -> list[Item]:
    """Read `features` beside `video`, or else one data set for each video."""
    sets: dict[str, Any] = {}
    file.visititems(lambda name, x: sets.update({name: x}) if isinstance(x, h5py.Dataset) else None)
    for name, x in sets.items():
        if x.external or x.is_virtual:
            raise UserError(f"{path}: {name} lies in another file. Copy its values in.")
    if "features" not in sets:
        by_name = {clean_text(name): name for name in sets}
        return [
            Item(video, x.shape or (), x.dtype, partial(x.__getitem__, ()))
            for video in from_layout(by_name, path)
            for x in [sets[video.path]]
        ]
    features = sets["features"]
    if features.ndim < 2 or len(features) > MAX_ROWS or "video" not in sets:
        raise UserError(
            f"{path} needs `features` of (video, step, width) for at most {MAX_ROWS:,} videos, "
            "and their names in `video`."
        )

    def column(name: str) -> list[str]:
        if sets[name].shape != features.shape[:1]:
            raise UserError(f"{path}: {name} is {sets[name].shape}, for {len(features):,} videos.")
        values = sets[name][()].tolist()
        return [
            clean_text(v.decode(errors="surrogateescape") if isinstance(v, bytes) else str(v))
            for v in values
        ]

    names = column("video")
    if len(set(names)) < len(names):
        raise UserError(f"{path} names a video twice.")
    videos = from_layout(dict.fromkeys(names, ""), path)
    for field, name in (
        ("label", "label"),
        ("label", "labels"),
        ("group", "group"),
        ("part", "split"),
    ):
        if name not in sets:
            continue
        for index, value in enumerate(column(name)):
            if field == "part" and value and value.casefold() not in PARTS:
                raise UserError(f"{path}: the split is {value!r}. Write train, val or test.")
            changes: dict[str, Any] = {
                field: PARTS.get(value.casefold(), "") if field == "part" else value
            }
            videos[index] = replace(videos[index], **changes)
    loads = (partial(features.__getitem__, index) for index in range(len(videos)))
    return [
        Item(v, features.shape[1:], features.dtype, load)
        for v, load in zip(videos, loads, strict=True)
    ]


@dataclass(frozen=True)
class Peak:
    """A video's value that lies furthest from zero."""

    value: float
    is_repeated: bool

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        value = values.flat[np.abs(values).argmax()]
        return cls(float(value), bool(np.count_nonzero(values == value) > 1))


def fillers(peaks: Sequence[Peak]) -> dict[int, str]:
    """Return the cause, by index, for videos whose values are no features, such as -9999.

    One such video would set the scale of every column. Honest features can have any scale, and long
    tails, so only a gap counts: a few videos far beyond all of the others.
    """
    order = sorted((i for i, p in enumerate(peaks) if p.value), key=lambda i: -abs(peaks[i].value))
    found, all_repeat = {}, True
    for count, index in enumerate(order[:-FEWEST_OTHERS], start=1):
        all_repeat &= peaks[index].is_repeated
        rest = abs(peaks[order[count]].value)
        limits = [ANY_VALUE, REPEATED_VALUE] if all_repeat else [ANY_VALUE]
        for gap, share in limits:
            if abs(peaks[index].value) > gap * rest and count <= max(1, share * len(order)):
                found = {
                    beyond: f"it holds {peaks[beyond].value:g}, and the other videos nothing "
                    f"beyond ±{rest:.3g}. If that stands for a gap, fill it and import again"
                    for beyond in order[:count]
                }
    return found
