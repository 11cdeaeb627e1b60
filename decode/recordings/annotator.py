"""A run's segment decoders, loaded to annotate recordings. Splits and seeds are averaged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from tbrnet.decode.data.inputs import Selection
from tbrnet.decode.recordings.finishing import Finish
from tbrnet.decode.recordings.networks import build_network, logits_over_time
from tbrnet.decode.recordings.sequences import SegmentProjection, Segments
from tbrnet.decode.recordings.tracks import Tracks
from tbrnet.decode.recordings.trials import members_of
from tbrnet.decode.rows import DecoderSpec, segments_key
from tbrnet.features.dataset.recordings import Recording
from tbrnet.features.runs.run import Row, Run, RunSplit


@dataclass(frozen=True)
class SegmentModel:
    """One row, split and seed."""

    networks: list[tuple[str, nn.Module]]  # each with the key of its projection
    finish: Finish
    amounts: Tensor
    tracks: Tracks

    def __call__(self, projected: Mapping[str, Segments]) -> Tensor:
        each = [
            logits_over_time(network, projected[key].features) for key, network in self.networks
        ]
        return self.finish.probabilities(torch.stack(each).mean(dim=0), self.amounts, self.tracks)


@dataclass(frozen=True)
class Annotator:
    tracks: Tracks
    stride: float
    projections: dict[str, tuple[Selection, SegmentProjection]]
    models: list[SegmentModel]

    @classmethod
    def load(cls, run: Run, asked: Row) -> Self:
        manifest = run.manifest
        stride = manifest.splits[0].sources[0].spec.sampling.stride
        assert stride
        annotator = cls(Tracks(manifest.classes, manifest.tracks), stride, {}, [])
        for split in manifest.splits:
            row = run.row_in(asked, split)
            for member in members_of(row):
                key = segments_key(member, split)
                projection = SegmentProjection.from_arrays(run.weights(key))
                annotator.projections[key] = DecoderSpec.of(member).selection, projection
            seeds = {row.key(split, seed): seed for seed in range(manifest.seeds)}
            annotator.models.extend(annotator._model(run, row, split, s) for s in seeds.values())
        return annotator

    def _model(self, run: Run, row: Row, split: RunSplit, seed: int) -> SegmentModel:
        own, chosen = run.weights(row.key(split, seed)), run.trial(row, split, seed).chosen
        tracks, networks = Tracks(self.tracks.behaviours, own["tracks"].tolist()), []
        for member in members_of(row):
            key, weights = segments_key(member, split), run.weights(member.key(split, seed))
            settings = DecoderSpec.of(member).training.for_recordings()
            with torch.random.fork_rng([]):
                network = build_network(
                    settings, self.projections[key][1].matrix.shape[1], tracks.outputs
                )
            network.load_state_dict({n: torch.tensor(weights[n]) for n in network.state_dict()})
            networks.append((key, network.eval()))
        finish = Finish(chosen["balance"], chosen["reach"])
        return SegmentModel(networks, finish, torch.tensor(own["amounts"]), tracks)

    @property
    def selection(self) -> Selection:
        """All the layers that any model reads."""
        selections = [selection for selection, _ in self.projections.values()]
        parts = dict.fromkeys(part for selection in selections for part in selection.parts)
        return Selection(tuple(parts), selections[0].segments)

    def __call__(self, recording: Recording, windows: Iterable[Tensor]) -> Tensor:
        """Return (segment, behaviour) probabilities.

        `windows` are batches of (window, segment, width), with the layers of `selection`.
        """
        everything = self.selection
        blocks: dict[str, list[Tensor]] = {key: [] for key in self.projections}
        for x in windows:
            layers = dict(zip(everything.parts, x.split(everything.widths, dim=-1), strict=True))
            for key, (selection, projection) in self.projections.items():
                blocks[key].append(projection(torch.cat([layers[p] for p in selection.parts], -1)))
        projected = {
            key: Segments.of(torch.cat(own), recording, self.stride) for key, own in blocks.items()
        }
        return torch.stack([model(projected) for model in self.models]).mean(dim=0)
