"""Annotating new recordings, from their files or from a store."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tbrnet.decode.recordings.annotator import Annotator
from tbrnet.decode.recordings.sequences import Segments
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.windows import windows_of
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.events import BACKGROUND
from tbrnet.features.dataset.recordings import Recording
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.ethograms import Ethogram, time_budget
from tbrnet.features.runs.run import Run
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.runtime.progress import progress
from tbrnet.prediction.answers import Prediction
from tbrnet.prediction.decoders import Ensemble, row_named
from tbrnet.prediction.stored import StoredFeatures
from tbrnet.prediction.voter import Encoded, Voter

type Encode = Callable[[Sequence[Video]], Iterator[Encoded | VideoError]]


@dataclass(frozen=True)
class RecordingModel:
    annotator: Annotator
    layers: Ensemble  # says which features it reads; it has no models of clips

    @classmethod
    def load(cls, run: Run, decoder: str | None) -> Self:
        annotator = Annotator.load(run, row_named(run, decoder))
        sources = {n: run.manifest.splits[0].sources[n] for n, _ in annotator.selection.parts}
        return cls(annotator, Ensemble(sources, annotator.selection, [], []))

    @property
    def labels(self) -> list[str]:
        return [*self.annotator.tracks.behaviours, BACKGROUND]

    def voter(self, run: Run, offered: Mapping[str, Choice], readers: Readers) -> Voter:
        return Voter.load(self.layers, run.folder, dict(offered), readers)

    def from_store(self, stored: StoredFeatures) -> Encode:
        return lambda windows: stored.encode(self.layers, windows)

    def probabilities(self, recording: Recording, encode: Encode) -> tuple[Recording, Segments]:
        """Return the recording with its windows' signatures, and its (segment, behaviour)."""
        if recording.video.status == "failed":
            raise VideoError(recording.video.error)
        signed = []

        def features() -> Iterator[Tensor]:
            windows = progress(recording.windows, recording.name[-40:])
            for window, encoded in zip(windows, encode(recording.windows), strict=True):
                if isinstance(encoded, VideoError):
                    raise encoded
                signed.append(replace(window, signature=window.signature or encoded.signature))
                yield self.layers.features(encoded.arrays)[None]

        with torch.no_grad():
            values = self.annotator(recording, features())
        edges = recording.edges(self.annotator.stride)
        return replace(recording, windows=signed), Segments(values, edges)

    def predict(self, recordings: Iterable[Recording], encode: Encode) -> list[Prediction]:
        """An answer's `scores` are the labels' shares of the time, and its `label` the longest."""
        answers = []
        for recording in recordings:
            try:
                segments = self.probabilities(recording, encode)[1]
            except VideoError as error:
                answers.append(Prediction(recording.name, error=str(error)))
                continue
            intervals = self.annotator.tracks.intervals(segments.features, segments.edges)
            budget = time_budget(Ethogram(recording.name, *recording.span, intervals), self.labels)
            shares = {own[0]: own[2] / 100 for own in sorted(budget, key=lambda own: -own[1])}
            answers.append(Prediction(recording.name, next(iter(shares)), shares, intervals))
        return answers


def timed(video: Video, voter: Voter) -> Recording:
    """Cut a video into windows. One that can't be read comes back as failed."""
    live = voter.first_encoder
    try:
        return Recording(video, windows_of(video, live.seconds(video), live.sampling))
    except VideoError as error:
        return Recording(replace(video, status="failed", error=str(error)), [video])
