"""`load`: a model that is loaded once, and then labels clips as they come."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tbrnet.decode.models.catalog import Factory
from tbrnet.extract.settings import Hardware, Reading
from tbrnet.extract.video.framing import Image
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.model_folder import open_model
from tbrnet.features.runs.run import Run
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import UserError
from tbrnet.prediction.answers import Prediction, Tally
from tbrnet.prediction.decoders import load_ensembles
from tbrnet.prediction.encoders import by_fingerprint
from tbrnet.prediction.predict import named_videos
from tbrnet.prediction.recordings import RecordingModel, timed
from tbrnet.prediction.voter import Voter


class Model:
    """A run or a bundle in memory. Threads may share one.

    Attributes:
        classes: The labels that it can give.
    """

    def __init__(
        self,
        classes: list[str],
        voters: list[Voter],
        readers: Readers,
        segmented: RecordingModel | None = None,
    ) -> None:
        self.classes, self._voters, self._segmented = classes, voters, segmented
        weakref.finalize(self, readers.close)

    def predict(
        self, *clips: str | Path | NDArray[Any], fps: float | None = None
    ) -> list[Prediction]:
        """Label clips.

        Args:
            clips: Each is a path, as `tbrnet.predict` takes them, or an array of RGB bytes shaped
                (frame, height, width, 3).
            fps: The frame rate of arrays, and of folders of frames. By default it is the one that
                the model was trained with: 25, unless `--fps` was given.

        Returns:
            An answer for each video, in order. An array is named by its place, as "clip 0".

        Example:
            >>> (answer,) = model.predict(frames, fps=30)
        """
        Reading(fps=fps)  # checks it
        inputs: list[Video | Image] = []
        tallies = []
        for place, clip in enumerate(clips):
            if isinstance(clip, str | os.PathLike):
                videos = named_videos([clip])
                inputs += videos
            else:
                videos = [Video(name=f"clip {place}")]
                inputs.append(_checked(clip, videos[0].name))
            tallies += [Tally(video) for video in videos]
        if self._segmented:
            if not all(isinstance(video, Video) for video in inputs):
                raise UserError("A model of recordings takes paths, and no arrays.")
            (voter,) = self._voters
            return self._segmented.predict((timed(t.video, voter) for t in tallies), voter.encode)
        for voter in self._voters:
            for tally, encoded in zip(tallies, voter.encode(inputs, fps), strict=True):
                tally.count(voter.decoders, encoded)
        return [tally.answer(self.classes) for tally in tallies]


def _checked(clip: Any, name: str) -> Image:
    wanted = "Give a path, or RGB bytes (uint8) shaped (frame, height, width, 3)."
    try:
        frames = np.asarray(clip)
    except TypeError, ValueError, RuntimeError:
        raise UserError(f"{name} is no array. {wanted}") from None
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise UserError(f"{name} is {frames.dtype} of shape {frames.shape}. {wanted}")
    return frames


def load(
    model: str | Path | Run,
    *,
    decoder: str | None = None,
    encoders: Sequence[Choice] = (),
    hardware: Hardware = Hardware(),
    modules: Mapping[str, Factory] | None = None,
) -> Model:
    """Load a model once, to label many clips one by one.

    Args:
        model: The folder of a bundled model or of a run, or a `Run`.
        decoder: The row to use. By default it is `selected`.
        encoders: Its encoders, where they have moved or are your own.
        hardware: Where it runs.
        modules: Your own decoders, as they were given to `train_decoder` or `ablate`.

    Returns:
        The model, whose `predict` takes paths and arrays.

    Example:
        >>> model = tbrnet.load("model")
        >>> for answer in model.predict("a.mp4", "b.mp4"):
        ...     print(answer.label, answer.unfamiliar)
    """
    run = open_model(model)
    offered = by_fingerprint(encoders, run)
    readers = Readers.feeding(pick_device(hardware.device), hardware.workers)
    if run.manifest.tracks:
        segmented = RecordingModel.load(run, decoder)
        return Model(segmented.labels, [segmented.voter(run, offered, readers)], readers, segmented)
    ensembles = load_ensembles(run, decoder, modules or {})
    voters = [Voter.load(ensemble, run.folder, offered, readers) for ensemble in ensembles]
    return Model(run.manifest.classes, voters, readers)
