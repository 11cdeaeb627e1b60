"""`predict`: labelling new videos, with their timelines or saliency."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from tbrnet.decode.models.catalog import Factory
from tbrnet.extract.settings import Hardware
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.listing import list_videos, names_several
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.model_folder import open_model
from tbrnet.features.runs.run import Run
from tbrnet.features.runtime.csv_files import DECIMALS, write_csv
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import OptionError, UserError, VideoError
from tbrnet.features.runtime.files import local_path, refuse_others_file
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.location import is_store
from tbrnet.features.store.segments import pooling
from tbrnet.prediction.answers import FIRST_COLUMNS, Prediction, Tally, as_table
from tbrnet.prediction.decoders import Ensemble, load_ensembles
from tbrnet.prediction.encoders import by_fingerprint
from tbrnet.prediction.stored import StoredFeatures
from tbrnet.prediction.timeline import votes_over_time, write_timeline
from tbrnet.prediction.voter import Encoded, Voter


def predict(
    run: str | Path | Run,
    *videos: str | Path,
    decoder: str | None = None,
    encoders: Sequence[Choice] = (),
    timeline: bool = False,
    window_seconds: float | None = None,
    saliency: bool = False,
    out: str | Path = ".",
    csv: str | Path | None = None,
    hardware: Hardware = Hardware(),
    modules: Mapping[str, Factory] | None = None,
) -> list[Prediction]:
    """Label videos with a run's models, averaged over its splits and seeds.

    Args:
        run: A finished run, or the folder of a run or of a bundled model.
        videos: Each is a video, a folder of frames, a folder of videos, or a list of them. Or
            they are stores whose features were made as the run's were.
        decoder: The row to use. By default it is `selected`.
        encoders: The run's encoders, where they have moved or are your own.
        timeline: Label each video's intervals, and write them as a table and a picture.
        window_seconds: The timeline's window. By default it is as long as a training clip.
        saliency: Draw where and when the model looked.
        out: The folder for the files of those two.
        csv: Also write the answers to this file, as `as_table` gives them.
        hardware: Where the work runs.
        modules: Your own decoders, as they were given to `train_decoder` or `ablate`.

    Returns:
        An answer for each video, in order.

    Example:
        >>> (answer,) = tbrnet.predict("out/run", "new.mp4")
        >>> answer.label, answer.scores[answer.label]
    """
    if timeline and saliency:
        raise OptionError("Give --timeline or --saliency, not both.")
    if window_seconds is not None and not (timeline and window_seconds >= 0.04):
        raise OptionError("--window goes with --timeline, and is at least 0.04 seconds.")
    run, kinds = open_model(run), []
    if timeline:
        kinds = ["timeline.csv", "timeline.png"]
    elif saliency:
        kinds = ["saliency.png"]
    if csv is not None:
        _refuse_others_table(local_path(csv))
    ensembles, classes = load_ensembles(run, decoder, modules or {}), run.manifest.classes
    stored = None
    if any(map(is_store, videos)):
        if kinds or not all(map(is_store, videos)):
            raise OptionError("A store goes with no other videos, --timeline or --saliency.")
        stored = StoredFeatures(videos)
    listed = stored.videos if stored else named_videos(videos)
    files = _output_files(listed, local_path(out), kinds)
    tallies = [Tally(video, own) for video, own in zip(listed, files, strict=True)]

    if stored:
        vote_on_stores(ensembles, stored, tallies)
    elif timeline:
        usual = statistics.median(split.clip_seconds or 1 for split in run.manifest.splits)
        for voter in voters(run, ensembles, encoders, hardware):
            for tally in tallies:
                _vote_on_timeline(voter, tally, window_seconds or usual, len(classes))
    else:
        for voter in voters(run, ensembles, encoders, hardware):
            is_last = voter.decoders is ensembles[-1]
            vote_on_clips(voter, tallies, classes if saliency and is_last else None)

    answers = [tally.answer(classes) for tally in tallies]
    for answer in answers:
        if answer.intervals:
            write_timeline(answer.intervals, answer.video, *answer.files)
    if csv is not None:
        write_csv(Path(csv), as_table(answers).round(DECIMALS))
    return answers


def voters(
    run: Run, ensembles: Sequence[Ensemble], encoders: Sequence[Choice], hardware: Hardware
) -> Iterator[Voter]:
    """Load each ensemble's encoders in turn, so that one set is in memory at a time."""
    offered = by_fingerprint(encoders, run)
    with Readers.feeding(pick_device(hardware.device), hardware.workers) as readers:
        for ensemble in ensembles:
            voter = Voter.load(ensemble, run.folder, offered, readers)
            yield voter
            voter.encoders.clear()


def vote_on_stores(
    ensembles: Sequence[Ensemble], stored: StoredFeatures, tallies: Sequence[Tally]
) -> None:
    for ensemble in ensembles:
        results = stored.encode(ensemble, [tally.video for tally in tallies])
        for tally, encoded in zip(progress(tallies, "Predicting"), results, strict=True):
            tally.count(ensemble, encoded)


def vote_on_clips(
    voter: Voter, tallies: Sequence[Tally], explained_classes: Sequence[str] | None = None
) -> None:
    """Given the classes' names, also draw the saliency of each video's answer."""
    results = progress(voter.encode([t.video for t in tallies]), "Predicting", len(tallies))
    for tally, encoded in zip(tallies, results, strict=True):
        tally.count(voter.decoders, encoded)
        if explained_classes and isinstance(encoded, Encoded):
            from tbrnet.prediction.saliency import explain  # matplotlib is slow to import

            label = int(tally.probabilities().argmax())
            title = f"{tally.video.name}: {explained_classes[label]}"
            try:
                explain(voter, tally.video, encoded, label, title, *tally.files)
            except VideoError as error:
                tally.error = str(error)


def _refuse_others_table(path: Path) -> None:
    """An earlier table of predictions is replaced, but no list of the user's."""
    if path.exists():
        with path.open("rb") as file:
            if not file.readline().startswith(",".join(FIRST_COLUMNS).encode()):
                raise UserError(f"{path} exists, and tbrnet did not make it. Give another --csv.")


def _output_files(videos: Sequence[Video], out: Path, kinds: list[str]) -> list[list[Path]]:
    """Name each video's files, numbering videos of one name, and check that they are ours."""
    files, taken = [], set[str]()
    for video in videos:
        stem = name = Path(video.path).stem
        while name.casefold() in taken:
            name = f"{stem}-{len(taken) + 1}" if name == stem else f"{name}+"
        taken.add(name.casefold())
        files.append([out / f"{name}.{kind}" for kind in kinds])
        if kinds:
            table, picture = files[-1][0], files[-1][-1]
            refuse_others_file(picture)  # a table has no mark of its own, but its picture has
            if table.exists() and not picture.exists():
                raise UserError(f"{table} exists, and tbrnet did not make it. Give --out.")
    return files


def named_videos(paths: Sequence[str | Path]) -> list[Video]:
    """Each path is a video, a folder of frames, a folder of videos, or a list of them."""
    videos = []
    for path in map(Path, paths):
        if names_several(path):
            videos += list_videos(path)
        else:
            videos.append(Video(name=os.fspath(path), path=str(path.absolute())))
    return videos


def _vote_on_timeline(voter: Voter, tally: Tally, window_seconds: float, classes: int) -> None:
    try:
        tally.seconds = voter.first_encoder.seconds(tally.video)
        votes = votes_over_time(voter, tally.video, *tally.seconds, window_seconds, classes)
    except VideoError as error:
        tally.error = str(error)
        return
    if tally.total is not None:  # other splits' models may have pooled into other segments
        windows, segments, _ = votes.shape
        votes = torch.from_numpy(pooling(segments, len(tally.total) // windows)) @ votes
    tally.add(votes.flatten(0, 1))
