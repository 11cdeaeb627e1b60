"""The calls that join both stages: `run`, and `predict` with its timeline and saliency."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tbrnet.decode.decoders import Factory
from tbrnet.decode.report.page import Report, report, report_files
from tbrnet.decode.settings import DecoderTraining, Running
from tbrnet.decode.sweeps import rows_of
from tbrnet.decode.timeline import Interval, intervals_of, slide, write_timeline
from tbrnet.decode.trained import Model, Trained
from tbrnet.decode.workbench import check_decoder, fill, tasks_for
from tbrnet.extract.job import fill_store
from tbrnet.extract.live import LiveEncoder, by_weights, named_videos
from tbrnet.extract.settings import EncoderTraining, Extraction, Hardware, Reading, Variant
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.survey import read_looks
from tbrnet.extract.training.splits import encoder_for_each_split
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.plan import make_plan
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import pick_device
from tbrnet.features.errors import OptionError, UserError, VideoError
from tbrnet.features.outputs import local_path, refuse_others_file
from tbrnet.features.progress import progress
from tbrnet.features.runs.run import Run
from tbrnet.features.runs.writer import check_destination
from tbrnet.features.settings import Protocol
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Extracted


def run(
    videos: str | Path,
    out: str | Path,
    *,
    encoder: Choice | None = None,
    variant: Variant = Variant(),
    reading: Reading = Reading(),
    extraction: Extraction = Extraction(),
    hardware: Hardware = Hardware(),
    protocol: Protocol = Protocol(),
    training: DecoderTraining = DecoderTraining(),
    running: Running = Running(),
    train_encoder: EncoderTraining | None = None,
    overwrite: bool = False,
) -> Report:
    """Extract, train a decoder and report, into `out`. A repeated call resumes.

    With `train_encoder`, each split gets its own encoder and store.
    """
    out = local_path(out)
    check_decoder(training.decoder, {})
    check_destination(out / "run")
    if extraction.refit and (out / "run" / "run.json").exists() and not overwrite:
        raise UserError(f"--refit would take away the encoder of {out / 'run'}. Add --overwrite.")
    report_files(out / "report.html")
    if encoder is None and training.preset == "tiny" and not train_encoder:
        encoder = "tiny"
    stage_one = encoder, variant, reading, extraction, hardware

    def check(
        listed: Sequence[Video], past: Sequence[Exposure], store: Store, readers: Readers
    ) -> None:
        make_plan(listed, protocol, past, lambda own: read_looks(own, reading, readers, store))

    if train_encoder:
        stores = encoder_for_each_split(videos, out, train_encoder, protocol, overwrite, *stage_one)
    else:
        stores = [(out / "features.zarr", protocol)]
        fill_store(list_videos(videos), stores[0][0], *stage_one, check)
    tasks = [task for store, own in stores for task in tasks_for([store], own)]
    trained = fill(out / "run", tasks, rows_of(training, {}), running, {}, overwrite)
    summary = report(trained, out=out / "report.html")
    failed = {v.name: v.error for task in tasks for v in task.inputs.videos if v.status == "failed"}
    return replace(summary, failed=failed)


@dataclass(frozen=True)
class Prediction:
    """One video's answer. Where it can't be read, only `video` and `error` are set."""

    video: str
    label: str = ""
    scores: dict[str, float] = field(default_factory=dict)  # probabilities, the highest first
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
    """Label videos with one of a run's decoders, averaged over its splits and seeds.

    `encoders` are the run's own, where they have moved or are your own modules. `timeline` and
    `saliency` write their files into the folder `out`.
    """
    if timeline and saliency:
        raise OptionError("Give --timeline or --saliency, not both.")
    if window_seconds is not None and not (timeline and window_seconds >= 0.04):
        raise OptionError("--window goes with --timeline, and is at least 0.04 seconds.")
    trained = Trained(run if isinstance(run, Run) else Run(run), decoder, modules or {})
    listed, manifest = named_videos(videos), trained.run.manifest
    offered = by_weights(encoders, trained.run)
    kinds = ["timeline.csv", "timeline.png"] * timeline + ["saliency.png"] * saliency
    files = _output_files(listed, local_path(out), kinds)
    window = window_seconds or float(np.median([s.clip_seconds or 1 for s in manifest.splits]))
    tallies = [_Tally(video, own) for video, own in zip(listed, files, strict=True)]
    with Readers.feeding(pick_device(hardware.device), hardware.workers) as readers:
        passes = trained.by_sources()
        for number, (sources, model) in enumerate(passes, start=1):
            folder = trained.run.folder
            lives = {n: LiveEncoder(s, folder, offered, readers) for n, s in sources.items()}
            if timeline:
                _Voter(trained, model, lives).on_timelines(tallies, window)
            else:
                _Voter(trained, model, lives).on_clips(tallies, saliency and number == len(passes))
            del lives  # one set of encoders in memory at a time
    return [tally.answer(manifest.classes) for tally in tallies]


@dataclass
class _Tally:
    """The votes on one video."""

    video: Video
    files: list[Path]
    total: Tensor = field(default_factory=lambda: torch.zeros(()))  # (moment, class)
    seconds: tuple[float, float] | None = None  # of a timeline
    error: str = ""

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except VideoError as error:
            self.error = str(error)

    def answer(self, classes: Sequence[str]) -> Prediction:
        if self.error:
            return Prediction(self.video.name, error=self.error)
        mean = (self.total / self.total.sum(dim=1, keepdim=True)).mean(dim=0).tolist()
        scores = dict(sorted(zip(classes, mean, strict=True), key=lambda pair: -pair[1]))
        intervals = []
        if self.seconds:
            intervals = intervals_of(self.total, *self.seconds, classes)
            write_timeline(intervals, self.video.name, *self.files)
        return Prediction(self.video.name, next(iter(scores)), scores, intervals, self.files)


Encoded = dict[int, Extracted | VideoError]  # by the number of the store


@dataclass(frozen=True)
class _Voter:
    """Encoders, and the splits' decoders that read their features."""

    trained: Trained
    model: Model
    lives: dict[int, LiveEncoder]  # by the number of the store

    def on_clips(self, tallies: Sequence[_Tally], explain: bool) -> None:
        results = progress(self._encoded([t.video for t in tallies]), "Predicting", len(tallies))
        for tally, encoded in zip(tallies, results, strict=True):
            with tally.noting_failure():
                with torch.no_grad():
                    scores = self.model(self.trained.features(_tensors(encoded))[None])
                tally.total = tally.total + scores
                if explain:
                    self._explain(tally, encoded)

    def on_timelines(self, tallies: Sequence[_Tally], window_seconds: float) -> None:
        trained = self.trained
        for tally in tallies:
            with tally.noting_failure():
                tally.seconds = start, end = next(iter(self.lives.values())).seconds(tally.video)
                count = max(1, round((end - start) / window_seconds))
                edges = np.linspace(start, end, count + 1).tolist()
                cuts = [replace(tally.video, start=a, end=b) for a, b in pairwise(edges)]
                blocks = (trained.features(_tensors(e)) for e in self._encoded(cuts))
                shape = count * trained.selection.segments, len(trained.run.manifest.classes)
                tally.total = tally.total + torch.zeros(shape)
                slide(progress(blocks, "Timeline", count), self.model, tally.total)

    def _encoded(self, videos: Sequence[Video]) -> Iterator[Encoded]:
        for results in zip(*(live.map(videos) for live in self.lives.values()), strict=True):
            yield dict(zip(self.lives, results, strict=True))

    def _explain(self, tally: _Tally, encoded: Encoded) -> None:
        """Draw the saliency of the first encoder that the decoder reads."""
        from tbrnet.extract.saliency import draw_saliency  # matplotlib is slow to import

        trained, label = self.trained, int(tally.total.argmax())
        tensors = {key: x.requires_grad_() for key, x in _tensors(encoded).items()}
        (votes,) = self.model(trained.features(tensors)[None])
        against = votes[torch.arange(len(votes)) != label].sum()
        (votes[label].log() - (against + 1e-30).log()).backward()  # log odds never level off
        number, gradients, supports = next(iter(self.lives)), {}, []
        for part in (part for own, part in trained.selection.parts if own == number):
            x, columns = tensors[number, part.array], slice(part.start, part.start + part.width)
            assert x.grad is not None
            gradients[part.name] = x.grad[:, columns]
            supports.append((x.grad * x.detach())[:, columns].sum(dim=1))
        title = f"{tally.video.name}: {trained.run.manifest.classes[label]}"
        support = torch.stack(supports).sum(dim=0)
        draw_saliency(self.lives[number], tally.video, gradients, support, title, *tally.files)


def _tensors(encoded: Encoded) -> dict[tuple[int, str], Tensor]:
    tensors: dict[tuple[int, str], Tensor] = {}
    for number, result in encoded.items():
        if isinstance(result, VideoError):
            raise result
        tensors |= {
            (number, name): torch.from_numpy(x).float() for name, x in result.arrays.items()
        }
    return tensors


def _output_files(videos: Sequence[Video], out: Path, kinds: list[str]) -> list[list[Path]]:
    """Name each video's files, numbering videos of one name, and check that they are ours."""
    files, taken = [], set[str]()
    for video in videos:
        stem = name = Path(video.path).stem
        while name.casefold() in taken:
            name = f"{stem}-{len(taken) + 1}" if name == stem else f"{name}+"
        taken.add(name.casefold())
        files.append([out / f"{name}.{kind}" for kind in kinds])
        for path in files[-1][-1:]:  # a table has no mark of its own, but its picture has
            refuse_others_file(path)
            if not path.exists() and files[-1][0].exists():
                raise UserError(f"{files[-1][0]} exists, and tbrnet did not make it. Give --out.")
    return files
