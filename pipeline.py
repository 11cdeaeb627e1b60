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
from tbrnet.decode.trained import Ensemble, load_ensembles
from tbrnet.decode.workbench import check_decoder, fill, tasks_for
from tbrnet.extract.encoders.catalog import is_name
from tbrnet.extract.job import fill_store
from tbrnet.extract.live import LiveEncoder, by_weights, named_videos
from tbrnet.extract.settings import EncoderTraining, Extraction, Hardware, Reading, Variant
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.survey import sign
from tbrnet.extract.training.splits import encoder_for_each_split
from tbrnet.extract.training.team import join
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
from tbrnet.features.segments import pooling
from tbrnet.features.settings import TEST_ENCODERS, Protocol
from tbrnet.features.store.place import Place
from tbrnet.features.store.store import Store, read_attributes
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
        raise UserError(f"--refit would replace the scores in {out / 'run'}. Add --overwrite.")
    report_files(out / "report.html")
    own_store = out / "features.zarr"
    if not train_encoder:
        encoder, reading = _stage_one_defaults(own_store, encoder, reading, training.preset)
    stage_one = encoder, variant, reading, extraction, hardware

    def check(
        listed: Sequence[Video], past: Sequence[Exposure], store: Store, readers: Readers
    ) -> None:
        if any(exposure.signatures for exposure in past):
            listed = sign(listed, reading, readers, store.videos)
        make_plan(listed, protocol, past)

    def extract() -> list[tuple[Path, Protocol]]:
        fill_store(list_videos(videos), own_store, *stage_one, check, overwrite=overwrite)
        return [(own_store, protocol)]

    def decode() -> Report:
        tasks = [task for store, own in stores for task in tasks_for([store], own)]
        trained = fill(out / "run", tasks, rows_of(training, {}), running, {}, overwrite)
        summary = report(trained, out=out / "report.html")
        listed = (video for task in tasks for video in task.inputs.videos)
        return replace(summary, failed={v.name: v.error for v in listed if v.status == "failed"})

    # Under torchrun, all processes train the encoders, and the leader does the rest.
    with join("cpu" if extraction.scheduler and not train_encoder else hardware.device) as team:
        if train_encoder:
            stores = encoder_for_each_split(
                videos, out, train_encoder, protocol, overwrite, team, *stage_one
            )
        else:
            stores = team.share(extract)
        return team.share(decode)


def _stage_one_defaults(
    store: Path, encoder: Choice | None, reading: Reading, preset: str
) -> tuple[Choice | None, Reading]:
    """Apply the preset to a new store. One that is begun keeps its own settings."""
    if encoder is None and preset == "tiny":
        encoder = "tiny"
    if "header" not in (read_attributes(Place(store)) or {}):
        is_untrained = encoder is None or is_name(encoder)  # others know how they must be fed
        return encoder, reading.for_preset(preset) if is_untrained else reading
    header = Store(store).header
    name = header.recipe["encoder"]
    if encoder is None and name in TEST_ENCODERS and not header.exposures:
        raise UserError(
            f"{store} holds features of the test encoder {name}, which has random weights. For "
            f"real scores, give another folder as OUT. To go on with them, give --encoder {name}."
        )
    return encoder, reading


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
    """Label videos with a run's answer, or its row `decoder`, averaged over splits and seeds.

    `encoders` are the run's own, where they have moved or are your own modules. `timeline` and
    `saliency` write their files into the folder `out`.
    """
    if timeline and saliency:
        raise OptionError("Give --timeline or --saliency, not both.")
    if window_seconds is not None and not (timeline and window_seconds >= 0.04):
        raise OptionError("--window goes with --timeline, and is at least 0.04 seconds.")
    run = run if isinstance(run, Run) else Run(run)
    ensembles = load_ensembles(run, decoder, modules or {})
    listed, manifest = named_videos(videos), run.manifest
    offered = by_weights(encoders, run)
    kinds = ["timeline.csv", "timeline.png"] * timeline + ["saliency.png"] * saliency
    files = _output_files(listed, local_path(out), kinds)
    window = window_seconds or float(np.median([s.clip_seconds or 1 for s in manifest.splits]))
    tallies = [_Tally(video, own) for video, own in zip(listed, files, strict=True)]
    with Readers.feeding(pick_device(hardware.device), hardware.workers) as readers:
        for ensemble in ensembles:
            sources = ensemble.sources.items()
            lives = {n: LiveEncoder(source, run.folder, offered, readers) for n, source in sources}
            voter = _Voter(manifest.classes, ensemble, lives)
            if timeline:
                voter.on_timelines(tallies, window)
            else:
                voter.on_clips(tallies, saliency and ensemble is ensembles[-1])
            del voter, lives  # one set of encoders in memory at a time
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

    classes: list[str]
    model: Ensemble
    lives: dict[int, LiveEncoder]  # by the number of the store

    def on_clips(self, tallies: Sequence[_Tally], explain: bool) -> None:
        results = progress(self._encoded([t.video for t in tallies]), "Predicting", len(tallies))
        for tally, encoded in zip(tallies, results, strict=True):
            with tally.noting_failure():
                with torch.no_grad():
                    scores = self.model(self.model.features(_tensors(encoded))[None])
                tally.total = tally.total + scores
                if explain:
                    self._explain(tally, encoded)

    def on_timelines(self, tallies: Sequence[_Tally], window_seconds: float) -> None:
        for tally in tallies:
            with tally.noting_failure():
                tally.seconds = start, end = next(iter(self.lives.values())).seconds(tally.video)
                count = max(1, round((end - start) / window_seconds))
                edges = np.linspace(start, end, count + 1).tolist()
                cuts = [replace(tally.video, start=a, end=b) for a, b in pairwise(edges)]
                blocks = (self.model.features(_tensors(e)) for e in self._encoded(cuts))
                votes = torch.zeros(count, self.model.selection.segments, len(self.classes))
                slide(progress(blocks, "Timeline", count), self.model, votes.flatten(0, 1))
                if tally.total.ndim:  # other splits' models may have pooled into other segments
                    segments = votes.shape[1], len(tally.total) // count
                    votes = torch.from_numpy(pooling(*segments)) @ votes
                tally.total = tally.total + votes.flatten(0, 1)

    def _encoded(self, videos: Sequence[Video]) -> Iterator[Encoded]:
        for results in zip(*(live.map(videos) for live in self.lives.values()), strict=True):
            yield dict(zip(self.lives, results, strict=True))

    def _explain(self, tally: _Tally, encoded: Encoded) -> None:
        """Draw the saliency of the first encoder that the decoder reads."""
        from tbrnet.extract.saliency import draw_saliency  # matplotlib is slow to import

        label = int(tally.total.argmax())
        tensors = {key: x.requires_grad_() for key, x in _tensors(encoded).items()}
        (votes,) = self.model(self.model.features(tensors)[None])
        against = votes[torch.arange(len(votes)) != label].sum()
        (votes[label].log() - (against + 1e-30).log()).backward()  # log odds never level off
        number, gradients, supports = next(iter(self.lives)), {}, []
        for part in (part for own, part in self.model.selection.parts if own == number):
            x, columns = tensors[number, part.array], slice(part.start, part.start + part.width)
            assert x.grad is not None
            gradients[part.name] = x.grad[:, columns]
            supports.append((x.grad * x.detach())[:, columns].sum(dim=1))
        title = f"{tally.video.name}: {self.classes[label]}"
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
