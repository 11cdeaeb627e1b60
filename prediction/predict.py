"""`predict`: labelling new videos, with their timelines or saliency."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tbrnet.decode.models.catalog import Factory
from tbrnet.extract.settings import Hardware
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.listing import list_videos, names_several
from tbrnet.features.dataset.recordings import recordings_of
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.ethograms import Ethogram
from tbrnet.features.runs.model_folder import open_model
from tbrnet.features.runs.run import Run
from tbrnet.features.runtime.csv_files import DECIMALS, write_csv
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import OptionError, UserError, VideoError
from tbrnet.features.runtime.files import digest, local_path, refuse_others_file
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.location import is_store
from tbrnet.features.store.segments import pooling
from tbrnet.prediction.answers import FIRST_COLUMNS, Prediction, Tally, as_table
from tbrnet.prediction.decoders import Ensemble, load_ensembles
from tbrnet.prediction.encoders import by_fingerprint
from tbrnet.prediction.recordings import RecordingModel, timed
from tbrnet.prediction.stored import StoredFeatures
from tbrnet.prediction.timeline import votes_over_time
from tbrnet.prediction.voter import Encoded, Voter

TIMELINE_FILES = ["timeline.csv", "timeline.png", "budget.csv", "boris.xlsx"]


def predict(
    run: str | Path | Run,
    *videos: str | Path,
    decoder: str | None = None,
    encoders: Sequence[Choice] = (),
    timeline: bool = False,
    window_seconds: float | None = None,
    overlay: bool = False,
    saliency: bool = False,
    out: str | Path = ".",
    csv: str | Path | None = None,
    hardware: Hardware = Hardware(),
    modules: Mapping[str, Factory] | None = None,
    overwrite: bool = False,
) -> list[Prediction]:
    """Label videos with a run's models, averaged over its splits and seeds.

    Args:
        run: A finished run, or the folder of a run or of a bundled model.
        videos: Each is a video, a folder of frames, a folder of videos, or a list of them. Or
            they are stores whose features were made as the run's were.
        decoder: The row to use. By default it is `selected`.
        encoders: The run's encoders, where they have moved or are your own.
        timeline: Label each video's intervals, and write them as a table and a picture, with
            a time budget and a workbook for BORIS.
        window_seconds: The timeline's window. By default it is as long as a training clip.
        overlay: With a timeline, also write the video with its labels.
        saliency: Draw where and when the model looked.
        out: The folder for those files.
        csv: Also write the answers to this file, as `as_table` gives them.
        hardware: Where the work runs.
        modules: Your own decoders, as they were given to `train_decoder` or `ablate`.
        overwrite: Replace a timeline that was edited, or is of another video of the same name.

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
    if overlay and not timeline:
        raise OptionError("--overlay goes with --timeline.")
    run, kinds = open_model(run), []
    if timeline:
        kinds = [*TIMELINE_FILES, "overlay.mp4"] if overlay else TIMELINE_FILES
    elif saliency:
        kinds = ["saliency.png"]
    if csv is not None:
        _refuse_others_table(local_path(csv))
    is_segmented = bool(run.manifest.tracks)
    if is_segmented and (saliency or window_seconds):
        raise OptionError("--saliency and --window are for a model of clips, not of recordings.")
    stored = None
    if any(map(is_store, videos)):
        if overlay or (kinds and not is_segmented) or not all(map(is_store, videos)):
            raise OptionError("Give the videos themselves for that, or only stores.")
        stored = StoredFeatures(videos)
    listed = stored.videos if stored else named_videos(videos)
    if stored and is_segmented:
        listed = [recording.video for recording in recordings_of(listed)]
    files = _output_files(listed, local_path(out), kinds)
    if timeline:
        from tbrnet.prediction.timeline_files import refuse_to_replace  # slow to import

        listed = listed if stored else identify(listed)
        for video, own in zip(listed, files, strict=True):
            if video.content and not overwrite:
                refuse_to_replace(own, digest(video.identity))

    if is_segmented:
        model = RecordingModel.load(run, decoder)
        labels, answers = model.labels, _annotate(run, model, stored or listed, encoders, hardware)
    else:
        labels, ensembles = run.manifest.classes, load_ensembles(run, decoder, modules or {})
        tallies = [Tally(video, own) for video, own in zip(listed, files, strict=True)]
        usual = statistics.median(split.clip_seconds or 1 for split in run.manifest.splits)
        if stored:
            vote_on_stores(ensembles, stored, tallies)
        for voter in () if stored else voters(run, ensembles, encoders, hardware):
            if timeline:
                for tally in tallies:
                    _vote_on_timeline(voter, tally, window_seconds or usual, len(labels))
            else:
                is_last = voter.decoders is ensembles[-1]
                vote_on_clips(voter, tallies, labels if saliency and is_last else None)
        answers = [tally.answer(labels) for tally in tallies]

    if timeline:
        fps = run.manifest.splits[0].sources[0].spec.sampling.fps
        each = zip(answers, listed, files, strict=True)
        answers = [_with_files(answer, video, own, labels, fps) for answer, video, own in each]
    if csv is not None:
        write_csv(Path(csv), as_table(answers).round(DECIMALS))
    return answers


def _annotate(
    run: Run,
    model: RecordingModel,
    source: StoredFeatures | Sequence[Video],
    encoders: Sequence[Choice],
    hardware: Hardware,
) -> list[Prediction]:
    if isinstance(source, StoredFeatures):
        return model.predict(recordings_of(source.videos), model.from_store(source))
    with Readers.feeding(pick_device(hardware.device), hardware.workers) as readers:
        voter = model.voter(run, by_fingerprint(encoders, run), readers)
        return model.predict((timed(video, voter) for video in source), voter.encode)


def _with_files(
    answer: Prediction, video: Video, files: list[Path], labels: Sequence[str], fps: float
) -> Prediction:
    """Write a timeline's files."""
    from tbrnet.prediction.overlay import write_overlay  # matplotlib and pandas are slow to import
    from tbrnet.prediction.timeline_files import write_timeline

    if answer.error:
        return answer
    end = max(interval.end for interval in answer.intervals)
    ethogram = Ethogram(answer.video, answer.intervals[0].start, end, answer.intervals)
    write_timeline(ethogram, labels, files[: len(TIMELINE_FILES)], digest(video.identity))
    try:
        for path in files[len(TIMELINE_FILES) :]:
            write_overlay(video, ethogram, fps, path)
    except VideoError as error:
        return replace(answer, error=f"it has a timeline, but no overlay: {error}")
    return replace(answer, files=files)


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
        stem = name = Path(video.path or video.file).stem
        while name.casefold() in taken:
            name = f"{stem}-{len(taken) + 1}" if name == stem else f"{name}+"
        taken.add(name.casefold())
        files.append([out / f"{name}.{kind}" for kind in kinds])
        for picture in (path for path in files[-1] if path.suffix == ".png"):
            refuse_others_file(picture)  # the other files have no mark, and go by the picture's
            for path in files[-1]:
                if path.exists() and not picture.exists():
                    raise UserError(f"{path} exists, and tbrnet did not make it. Give --out.")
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
