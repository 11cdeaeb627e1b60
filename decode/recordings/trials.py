"""Training one split's rows on annotated stretches."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tbrnet.decode.recordings.finishing import choose_finish, merit
from tbrnet.decode.recordings.networks import logits_over_time
from tbrnet.decode.recordings.sequences import SegmentProjection, Segments, StoredRecordings
from tbrnet.decode.recordings.tracks import Tracks
from tbrnet.decode.recordings.training import Examples, fit
from tbrnet.decode.rows import DecoderSpec, segments_key
from tbrnet.features.protocol.recording_plan import RecordingSplit, Stretch
from tbrnet.features.runs.run import Arrays, Row, RunSplit, Trial
from tbrnet.features.runs.writer import RunWriter
from tbrnet.features.runtime.devices import map_on_cores


def members_of(row: Row) -> Sequence[Row]:
    """Return the rows whose networks make up `row`. A blend averages their logits."""
    return row.halves() if row.is_blend else [row]


@dataclass(frozen=True)
class Trained:
    network: nn.Module
    amounts: Tensor  # each output's number of training segments
    logits: list[Tensor]  # (segment, output) for each stretch that it is scored on


@dataclass(frozen=True)
class Job:
    row: Row
    seed: int
    is_validating: bool  # it leaves the validation stretches out, and is scored on them

    def key(self, split: RunSplit) -> tuple[str, bool]:
        return self.row.key(split, self.seed), self.is_validating


class SplitTrainer:
    def __init__(
        self,
        writer: RunWriter,
        stored: StoredRecordings,
        split: RecordingSplit,
        described: RunSplit,
        device: str,
    ) -> None:
        self.writer, self.stored, self.device = writer, stored, device
        self.split, self.described = split, described
        self.tracks = Tracks.of(writer.manifest.classes, split.learned)
        self.projected: dict[str, dict[str, Segments]] = {}  # by projection, then recording
        self.layers: dict[str, Tensor] = {}  # each column's, by projection
        self.trained: dict[tuple[str, bool], Trained] = {}  # by the job's key

    def trials(self, row: Row) -> Iterator[tuple[str, Trial, Arrays]]:
        """Yield a row's trials, given that `train` has had it."""
        members, seeds = members_of(row), range(self.writer.manifest.seeds)

        def blended(seed: int, is_validating: bool) -> tuple[list[Tensor], Trained]:
            own = [self.trained[Job(m, seed, is_validating).key(self.described)] for m in members]
            each = zip(*(trained.logits for trained in own), strict=True)
            return [torch.stack(logits).mean(dim=0) for logits in each], own[0]

        logits, first = blended(0, is_validating=True)
        val = self._pairs(members[0], self.split.val)
        finish, agreement = choose_finish(logits, val, first.amounts, self.tracks)
        chosen = asdict(finish) | {"merit": merit(agreement) if agreement else None}
        for seed in seeds:
            logits, first = blended(seed, is_validating=False)
            intervals = []
            for own, (segments, _) in zip(
                logits, self._pairs(members[0], self.split.test), strict=True
            ):
                probabilities = finish.probabilities(own, first.amounts, self.tracks)
                found = self.tracks.intervals(probabilities, segments.edges)
                intervals.append([list(astuple(interval)) for interval in found])
            trial = Trial(
                scores=np.zeros((0, len(self.tracks.behaviours)), np.float32),
                val_top1=agreement.time_right if agreement else None,
                val_loss=None,
                chosen=chosen,
                intervals=intervals,
            )
            weights = {"amounts": first.amounts.numpy(), "tracks": np.array(self.tracks.numbers)}
            if not row.is_blend:
                weights |= {name: x.numpy() for name, x in first.network.state_dict().items()}
            yield row.key(self.described, seed), trial, weights

    def train(self, rows: Sequence[Row]) -> None:
        """Train the networks that `rows` need: each once to validate, and once for each seed."""
        jobs: dict[tuple[str, bool], Job] = {}
        for member in (member for row in rows for member in members_of(row)):
            self._project(member)
            own = [Job(member, seed, False) for seed in range(self.writer.manifest.seeds)]
            jobs |= {job.key(self.described): job for job in (*own, Job(member, 0, True))}
        run = map_on_cores if self.device == "cpu" else map
        self.trained = dict(zip(jobs, run(self._train, jobs.values()), strict=True))

    def _train(self, job: Job) -> Trained:
        settings, split = DecoderSpec.of(job.row).training.for_recordings(), self.split
        learned = split.learned if settings.retrain and not job.is_validating else split.train
        layers = self.layers[segments_key(job.row, self.described)]
        examples = Examples.of(self._pairs(job.row, learned), self.tracks, layers)
        network = fit(settings, job.seed, examples, self.tracks, self.device)
        scored = self._pairs(job.row, split.val if job.is_validating else split.test)
        logits = [logits_over_time(network, segments.features) for segments, _ in scored]
        return Trained(network, examples.targets.sum(dim=0), logits)

    def _pairs(self, row: Row, stretches: Sequence[Stretch]) -> list[tuple[Segments, Stretch]]:
        whole = self.projected[segments_key(row, self.described)]
        return [(whole[s.recording.name].within(s.start, s.end), s) for s in stretches]

    def _project(self, row: Row) -> None:
        key, spec = segments_key(row, self.described), DecoderSpec.of(row)
        if key in self.projected:
            return
        if not self.writer.has(key):  # other trials may rest on a stored one
            sample = self.stored.sample(spec.selection, self.split.learned)
            width = spec.training.for_recordings().width or 0
            fitted = SegmentProjection.fit(sample, spec.selection.widths, width)
            self.writer.put(key, None, fitted.to_arrays())
        projection = SegmentProjection.from_arrays(self.writer.written().weights(key))
        self.layers[key] = projection.layers
        used = {s.recording.name: s.recording for s in (*self.split.learned, *self.split.test)}
        self.projected[key] = {
            name: self.stored.segments(recording, spec.selection, projection)
            for name, recording in used.items()
        }
