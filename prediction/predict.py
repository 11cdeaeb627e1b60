"""`predict`: labelling new videos, with their timelines or saliency."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tbrnet.decode.models.catalog import Factory
from tbrnet.extract.settings import Hardware
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.listing import list_videos, names_several
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.run import Run
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import OptionError, UserError, VideoError
from tbrnet.features.runtime.files import local_path, refuse_others_file
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.segments import pooling
from tbrnet.prediction.decoders import load_ensembles
from tbrnet.prediction.encoders import by_fingerprint
from tbrnet.prediction.timeline import Interval, intervals_of, votes_over_time, write_timeline
from tbrnet.prediction.voter import Voter


@dataclass(frozen=True)
class Prediction:
    """One video's answer. Where it can't be read, only `video` and `error` are set.

    Attributes:
        video: Its name, as it was given or listed.
        label: The likeliest class.
        scores: Each class's probability, the highest first.
        intervals: A timeline's stretches, each with `start`, `end`, `label` and `score`.
        files: What a timeline or saliency wrote.
        error: Why it can't be read.
    """

    video: str
    label: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    intervals: list[Interval] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    error: str = ""


def predict(
    run: str | Path | Run,
    *videos: str | Path,
    decoder: str | None = None,
    encoders: Sequence[Choice] = (),
    timeline: bool = False,
    window_seconds: float | None = None,
    saliency: bool = False,
    out: str | Path = ".",
    hardware: Hardware = Hardware(),
    modules: Mapping[str, Factory] | None = None,
) -> list[Prediction]:
    """Label videos with a run's models, averaged over its splits and seeds.

    Args:
        run: A finished run, or its folder.
        videos: Each is a video, a folder of frames, a folder of videos, or a list of them.
        decoder: The row to use. By default it is `selected`.
        encoders: The run's encoders, where they have moved or are your own.
        timeline: Label each video's intervals, and write them as a table and a picture.
        window_seconds: The timeline's window. By default it is as long as a training clip.
        saliency: Draw where and when the model looked.
        out: The folder for the files of those two.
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
    run = run if isinstance(run, Run) else Run(run)
    ensembles = load_ensembles(run, decoder, modules or {})
    listed, manifest = named_videos(videos), run.manifest
    offered, kinds = by_fingerprint(encoders, run), []
    if timeline:
        kinds = ["timeline.csv", "timeline.png"]
    elif saliency:
        kinds = ["saliency.png"]
    files = _output_files(listed, local_path(out), kinds)
    window = window_seconds or float(np.median([s.clip_seconds or 1 for s in manifest.splits]))
    tallies = [_Tally(video, own) for video, own in zip(listed, files, strict=True)]
    with Readers.feeding(pick_device(hardware.device), hardware.workers) as readers:
        for ensemble in ensembles:
            voter = Voter.load(ensemble, run.folder, offered, readers)
            if timeline:
                for tally in tallies:
                    _vote_on_timeline(voter, tally, window, len(manifest.classes))
            else:
                is_last = ensemble is ensembles[-1]
                _vote_on_clips(voter, tallies, manifest.classes, saliency and is_last)
            del voter  # one set of encoders in memory at a time
    return [tally.answer(manifest.classes) for tally in tallies]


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


@dataclass
class _Tally:
    """The votes on one video."""

    video: Video
    files: list[Path]
    total: Tensor | None = None  # (moment, class)
    seconds: tuple[float, float] | None = None  # of a timeline
    error: str = ""

    def add(self, votes: Tensor) -> None:
        self.total = votes if self.total is None else self.total + votes

    def answer(self, classes: Sequence[str]) -> Prediction:
        if self.error or self.total is None:
            return Prediction(self.video.name, error=self.error)
        mean = (self.total / self.total.sum(dim=1, keepdim=True)).mean(dim=0).tolist()
        scores = dict(sorted(zip(classes, mean, strict=True), key=lambda pair: -pair[1]))
        intervals = []
        if self.seconds:
            intervals = intervals_of(self.total, *self.seconds, classes)
            write_timeline(intervals, self.video.name, *self.files)
        return Prediction(self.video.name, next(iter(scores)), scores, intervals, self.files)


def _vote_on_clips(
    voter: Voter, tallies: Sequence[_Tally], classes: Sequence[str], saliency: bool
) -> None:
    results = progress(voter.encode([t.video for t in tallies]), "Predicting", len(tallies))
    for tally, encoded in zip(tallies, results, strict=True):
        if isinstance(encoded, VideoError):
            tally.error = str(encoded)
            continue
        with torch.no_grad():
            tally.add(voter.votes(encoded))
        if saliency:
            from tbrnet.prediction.saliency import explain  # matplotlib is slow to import

            assert tally.total is not None
            label = int(tally.total.argmax())
            title = f"{tally.video.name}: {classes[label]}"
            try:
                explain(voter, tally.video, encoded, label, title, *tally.files)
            except VideoError as error:
                tally.error = str(error)


def _vote_on_timeline(voter: Voter, tally: _Tally, window_seconds: float, classes: int) -> None:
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
