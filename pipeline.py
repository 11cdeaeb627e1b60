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
from tbrnet.features.devices import pick_device, reader_count
from tbrnet.features.errors import OptionError, UserError, VideoError
from tbrnet.features.outputs import refuse_others_file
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
    if "://" in str(out):
        raise OptionError("OUT is a local folder. For an s3:// store: extract, then train-decoder.")
    out = Path(out)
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
    files = _output_files(listed, Path(out), kinds)
    window = window_seconds or float(np.median([s.clip_seconds or 1 for s in manifest.splits]))
    totals: dict[int, Tensor] = {}
    spans: dict[int, tuple[float, float]] = {}
    errors: dict[int, str] = {}
    device = pick_device(hardware.device)
    with Readers(reader_count(hardware.workers, device), str(device)) as readers:
        passes = trained.by_sources()
        for number, (sources, model) in enumerate(passes, start=1):
            lives = {
                n: LiveEncoder(s, trained.run.folder, offered, readers) for n, s in sources.items()
            }
            whole = () if timeline else progress(_encoded(lives, listed), "Predicting", len(listed))
            for index, encoded in enumerate(whole):
                with _noting(errors, index):
                    with torch.no_grad():
                        scores = model(trained.features(_tensors(encoded))[None])
                    totals[index] = totals.get(index, 0) + scores
                    if saliency and number == len(passes):
                        label = int(totals[index].argmax())
                        _explain(
                            trained, model, lives, encoded, listed[index], label, files[index][0]
                        )
            for index, video in enumerate(listed) if timeline else ():
                with _noting(errors, index):
                    spans[index] = start, end = next(iter(lives.values())).seconds(video)
                    edges = np.linspace(
                        start, end, max(1, round((end - start) / window)) + 1
                    ).tolist()
                    cuts = [replace(video, start=a, end=b) for a, b in pairwise(edges)]
                    blocks = (trained.features(_tensors(e)) for e in _encoded(lives, cuts))
                    shape = (len(cuts) * trained.selection.segments, len(manifest.classes))
                    total = totals.setdefault(index, torch.zeros(shape))
                    slide(progress(blocks, "Timeline", len(cuts)), model, total)
            del lives

    def answer(index: int, video: Video) -> Prediction:
        if index in errors:
            return Prediction(video.name, error=errors[index])
        mean = (totals[index] / totals[index].sum(dim=1, keepdim=True)).mean(dim=0).tolist()
        scores = dict(sorted(zip(manifest.classes, mean, strict=True), key=lambda pair: -pair[1]))
        intervals = intervals_of(totals[index], *spans[index], manifest.classes) if timeline else []
        if timeline:
            write_timeline(intervals, video.name, *files[index])
        return Prediction(video.name, next(iter(scores)), scores, intervals, files[index])

    return [answer(index, video) for index, video in enumerate(listed)]


Encoded = dict[int, Extracted | VideoError]  # by the number of the store


def _encoded(lives: dict[int, LiveEncoder], videos: Sequence[Video]) -> Iterator[Encoded]:
    for results in zip(*(live.map(videos) for live in lives.values()), strict=True):
        yield dict(zip(lives, results, strict=True))


def _tensors(encoded: Encoded) -> dict[tuple[int, str], Tensor]:
    tensors: dict[tuple[int, str], Tensor] = {}
    for number, result in encoded.items():
        if isinstance(result, VideoError):
            raise result
        tensors |= {
            (number, name): torch.from_numpy(x).float() for name, x in result.arrays.items()
        }
    return tensors


@contextmanager
def _noting(errors: dict[int, str], index: int) -> Iterator[None]:
    try:
        yield
    except VideoError as error:
        errors[index] = str(error)


def _explain(
    trained: Trained,
    model: Model,
    lives: dict[int, LiveEncoder],
    encoded: Encoded,
    video: Video,
    label: int,
    path: Path,
) -> None:
    """Draw the saliency of the first encoder that the decoder reads."""
    from tbrnet.extract.saliency import draw_saliency  # matplotlib is slow to import

    tensors = {key: x.requires_grad_() for key, x in _tensors(encoded).items()}
    features = trained.features(tensors)
    model(features[None])[0, label].logit(1e-7).backward()
    number, gradients, support = next(iter(lives)), {}, []
    for part in (part for own, part in trained.selection.parts if own == number):
        x, columns = tensors[number, part.array], slice(part.start, part.start + part.width)
        assert x.grad is not None
        gradients[part.name] = x.grad[:, columns]
        support.append((x.grad * x.detach())[:, columns].sum(dim=1))
    title = f"{video.name}: {trained.run.manifest.classes[label]}"
    draw_saliency(lives[number], video, gradients, torch.stack(support).sum(dim=0), title, path)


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
