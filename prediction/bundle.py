"""`bundle`: one folder with all that a run needs to predict, and no code."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tbrnet.decode.report.page import notes_on
from tbrnet.decode.report.table import lines_of, markdown_text
from tbrnet.decode.rows import DecoderSpec, keys_of
from tbrnet.extract.models.base import TwoStream
from tbrnet.extract.models.frozen import Frozen
from tbrnet.extract.weights import custom, saved
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.identity import file_hash
from tbrnet.features.protocol.groups import file_key, group_keys
from tbrnet.features.protocol.leaks import DECODERS_SOURCE, TrainingProvenance
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.model_folder import MODEL_MANIFEST, ModelManifest
from tbrnet.features.runs.run import (
    LEARNED,
    TRIALS_FOLDER,
    Manifest,
    Row,
    Run,
    read_arrays,
    trial_path,
)
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import (
    PARTIAL,
    digest,
    local_path,
    locked,
    refuse_foreign,
    write_text,
)
from tbrnet.features.store.encoder_folder import ENCODER_FOLDER
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.store import Store
from tbrnet.prediction.decoders import row_named
from tbrnet.prediction.encoders import by_fingerprint, encoder_of

CARD = "README.md"


def bundle(
    run: str | Path | Run,
    model: str | Path,
    *,
    decoder: str | None = None,
    encoders: Sequence[Choice] = (),
    overwrite: bool = False,
) -> Path:
    """Write a model that predicts offline, without its run and its store.

    An encoder or decoder of your own stays out of it, as code: give that to `load` again.

    Args:
        run: A finished run, or its folder.
        model: A new or empty folder.
        decoder: The row to keep. By default it is `selected`.
        encoders: The run's encoders, where they have moved.
        overwrite: Replace another model in that folder.

    Returns:
        The model's folder.

    Example:
        >>> tbrnet.bundle("out/run", "model")
        >>> tbrnet.predict("model", "new.mp4")
    """
    run, folder = run if isinstance(run, Run) else Run(run), local_path(model)
    row = row_named(run, decoder)
    offered, learned = by_fingerprint(encoders, run), learned_by(run)
    manifest = _cut_down(run, row)
    if folder.is_file():
        raise UserError(f"{folder} is a file. A model is a folder.")
    if not (folder / MODEL_MANIFEST).exists() and folder.exists():
        refuse_foreign(folder, [path.name for path in folder.iterdir()], "model")

    with locked(folder, folder), _staging(folder) as staged:
        (staged / TRIALS_FOLDER).mkdir()
        for split in manifest.splits:
            for key in keys_of(run.row_in(row, split), split, manifest.seeds):
                if (path := trial_path(run.folder, key)).exists():
                    read_arrays(path, "")  # checks it
                    shutil.copyfile(path, trial_path(staged, key))
        manifest = _with_encoders(manifest, run, offered, staged)
        write_text(staged / LEARNED, json.dumps([asdict(training) for training in learned]))
        files = sorted(path for path in staged.rglob("*") if path.is_file())
        hashes = {path.relative_to(staged).as_posix(): file_hash(path) for path in files}
        new = ModelManifest(manifest, hashes)
        new.write(staged)
        write_text(staged / CARD, _card(run, row, manifest))
        _move_in(staged, folder, new, overwrite)
    return folder


def learned_by(run: Run) -> list[TrainingProvenance]:
    """Return the leak guard's records of what a run or a model, or its encoders, learned from."""
    if (recorded := run.learned()) is not None:
        return recorded
    if (run.folder / MODEL_MANIFEST).exists():
        raise UserError(f"{run.folder / LEARNED} is missing. Bundle the model again.")
    # A run of format 1 knows only its test videos, so all else in its stores counts as learned.
    splits, learned = run.manifest.splits, []
    untouched = set.intersection(*(set(split.videos) for split in splits))
    groups = {
        g for s in splits for v, g in zip(s.videos, s.groups, strict=True) if v not in untouched
    }
    for name in dict.fromkeys(source.name for split in splits for source in split.sources):
        store = Store(StoreLocation(run.folder).follow(name))
        used = [v for v in store.videos if v.status == "done" and v.name not in untouched]
        keys = groups.union(*(group_keys(video, Protocol()) for video in used))
        signatures = [[file_key(video), video.signature] for video in used]
        own = TrainingProvenance(source=DECODERS_SOURCE, train=sorted(keys), signatures=signatures)
        learned += [own, *store.header.provenance]
    return learned


def _cut_down(run: Run, row: Row) -> Manifest:
    """Keep what stands for `row` in each split, and no name of a video."""
    splits = run.manifest.splits
    models = [run.row_in(row, split) for split in splits]
    return replace(
        run.manifest,
        rows=list({model.name: model for model in models}.values()),
        splits=[replace(split, videos=[], labels=[], groups=[], annotated=[]) for split in splits],
        selected=[model.name for model in models],
        sharpness=[run.sharpness(row, split) for split in splits],
        notes=[],
        failed={},
    )


def _with_encoders(
    manifest: Manifest, run: Run, offered: dict[str, Choice], staged: Path
) -> Manifest:
    """Save each encoder that is read, and point the manifest at it."""
    folders: dict[str, str] = {}
    splits, rows = [], {row.name: row for row in manifest.rows}
    for split, name in zip(manifest.splits, manifest.selected, strict=True):
        read = {number for number, _ in DecoderSpec.of(rows[name]).selection.parts}
        sources = []
        for number, source in enumerate(split.sources):
            spec = source.spec
            can_be_saved = spec.is_extracted and not spec.encoder.startswith(custom.PREFIX)
            if number in read and can_be_saved and spec.fingerprint not in folders:
                own = f"{ENCODER_FOLDER}-{len(folders) + 1}" if folders else ENCODER_FOLDER
                encoder = encoder_of(source, run.folder, offered)
                if isinstance(encoder.network, TwoStream | Frozen):  # others are built by name
                    encoder.network.sampling = spec.sampling
                    saved.save(encoder, staged / own)
                    folders[spec.fingerprint] = own
            sources.append(replace(source, name="", encoder_path=folders.get(spec.fingerprint)))
        splits.append(replace(split, sources=sources))
    return replace(manifest, splits=splits)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    staged = folder / f".next{PARTIAL}"
    shutil.rmtree(staged, ignore_errors=True)  # left by a kill
    staged.mkdir()
    try:
        yield staged
    finally:
        shutil.rmtree(staged)


def _move_in(staged: Path, folder: Path, new: ModelManifest, overwrite: bool) -> None:
    """Replace the model in `folder`. Files that it does not list are not ours, and stay."""
    old = None
    if (folder / MODEL_MANIFEST).exists():
        try:
            old = ModelManifest.read(folder)
        except UserError:
            if not overwrite:
                raise
    if old and digest([old.run.to_json(), old.files]) == digest([new.run.to_json(), new.files]):
        names = old.damaged(folder)  # so a card that the user has added to stays
    elif old and not overwrite:
        raise UserError(f"{folder} holds another model. Give another folder, or --overwrite.")
    else:
        names = [MODEL_MANIFEST, *new.files, CARD]  # after a kill, the same call does the rest
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (staged / name).replace(folder / name)
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if old and name in old.files and name not in new.files:
            path.unlink()


def _card(run: Run, row: Row, manifest: Manifest) -> str:
    line = lines_of([run])[run.rows.index(row)]
    sources = {s.spec.fingerprint: s for split in manifest.splits for s in split.sources}
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        finalize=lambda value: markdown_text(value) if isinstance(value, str) else value,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template("card.md").render(
        manifest=manifest, line=line, sources=sources.values(), notes=notes_on(run)
    )
