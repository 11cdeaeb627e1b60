"""The work that all decoders of one split share: the probe, and the projected features."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tbrnet.decode.data.inputs import Inputs, Selection
from tbrnet.decode.data.projection import (
    SAMPLE_VALUES,
    SAMPLE_VIDEOS,
    AnyProjection,
    CentredProjection,
    Projection,
    fit_projection,
)
from tbrnet.decode.data.table import Table
from tbrnet.decode.data.terms import TERMS, Terms
from tbrnet.decode.models import probe
from tbrnet.decode.models.familiarity import Familiarity, weakest_match
from tbrnet.decode.models.probe import Probe, quality
from tbrnet.decode.models.temporal import Temporal, Tuning, fit_temporal
from tbrnet.decode.settings import SMALL_SET
from tbrnet.features.protocol.folds import Indices
from tbrnet.features.protocol.labels import can_mirror
from tbrnet.features.protocol.plan import Plan, Split
from tbrnet.features.runs.run import Arrays, Trial
from tbrnet.features.runtime.progress import progress

MOST_SAMPLED = 768  # videos on which the temporal decoder is tuned
SAMPLED_VALUES = 13_000_000  # of their means
LOWERED = 0.3  # the weight tried for each layer, against 1
FEWEST_GROUPS = 5  # to validate that on: one person's videos favour a stream by chance
STANDARD_ERRORS = 2.5  # by which the groups' mean loss must fall


@dataclass(frozen=True)
class Examples:
    features: Tensor  # (video, view, segment, width); view 0 is the centre crop
    labels: Tensor


@dataclass(frozen=True)
class ProjectedSplit:
    projection: AnyProjection
    train: Examples
    held_out: Examples  # the validation videos, unless they are trained on
    test: Tensor  # (video, segment, width)


class Preparation:
    """One split and one selection of layers. Each piece is computed when it is first needed."""

    def __init__(self, inputs: Inputs, selection: Selection, plan: Plan, split: Split) -> None:
        self.inputs, self.selection, self.plan, self.split = inputs, selection, plan, split
        self.classes, self.widths = len(plan.classes), selection.widths
        self.files = ExitStack()
        self.temporals: dict[bool, tuple[Temporal, Tuning]] = {}
        self.retrained: dict[tuple[float, ...], Probe] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.files.close()

    def _blocks(self, videos: Indices, what: str, views: Sequence[int] = ()) -> Iterator[Tensor]:
        names = [self.plan.videos[index].name for index in videos]
        blocks = self.inputs.blocks(self.selection, names, views)
        return progress(blocks, f"Split {self.split.number}: {what}", len(names), size=len)

    def _labels(self, videos: Indices) -> Tensor:
        return torch.from_numpy(self.plan.labels[videos])

    def _labelled_blocks(self, videos: Indices, what: str) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        for x in self._blocks(videos, what):
            yield x, self._labels(videos[done : done + len(x)])
            done += len(x)

    def _trained_on(self, with_val: bool) -> Indices:
        return np.concatenate([self.split.train, self.split.val]) if with_val else self.split.train

    def _sampled(self, count: int) -> Indices:
        """Return the places, among `count` videos, of those that tune the temporal decoder."""
        size = min(MOST_SAMPLED, max(2, SAMPLED_VALUES // sum(self.widths)))
        return np.sort(np.random.default_rng(0).permutation(count)[:size])

    @cached_property
    def tables(self) -> list[Table]:
        """The training and the validation videos' means."""
        return [
            self.files.enter_context(
                closing(Table((x.mean(dim=1) for x in self._blocks(p, "means")), self._labels(p)))
            )
            for p in (self.split.train, self.split.val)
        ]

    @cached_property
    def tuned(self) -> tuple[Probe, float]:
        train, val = self.tables
        return probe.tune(train, val, self.classes, self.widths)

    @cached_property
    def balanced(self) -> tuple[Probe, list[float]]:
        """Weigh the streams: lower a layer where that clearly helps on the validation videos."""
        (best, penalty), balance = self.tuned, [1.0] * len(self.widths)
        train, val = self.tables
        groups = np.unique(self.plan.units[self.split.val], return_inverse=True)[1]
        if len(balance) == 1 or len(set(groups)) < FEWEST_GROUPS:
            return best, balance
        for index in range(len(balance)):
            trial = [LOWERED if i == index else weight for i, weight in enumerate(balance)]
            fitted = probe.fit([train], self.classes, self.widths, penalty, trial, best, 15)
            gains = np.bincount(groups, (best.losses(val) - fitted.losses(val)).numpy())
            if gains.mean() > STANDARD_ERRORS * gains.std(ddof=1) / len(gains) ** 0.5:
                best, balance = fitted, trial
        return best, balance

    def _with_val(self, start: Probe, balance: list[float]) -> Probe:
        """Fit a probe again, with the validation videos added."""
        if (key := tuple(balance)) not in self.retrained:
            settings = self.classes, self.widths, self.tuned[1], balance
            self.retrained[key] = probe.fit(self.tables, *settings, start)
        return self.retrained[key]

    def probe_trial(self, retrain: bool) -> tuple[Trial, Arrays]:
        fitted, penalty = self.tuned
        val = self.tables[1]
        top1, loss = fitted.validate(val) if len(val.labels) else (None, None)
        validated = torch.cat([torch.empty(0, self.classes), *(fitted(x) for x, _ in val)])
        fitted = self._with_val(fitted, [1.0] * len(self.widths)) if retrain else fitted
        logits = [fitted(x.mean(dim=1)) for x in self._blocks(self.split.test, "probe")]
        scores = torch.cat([torch.empty(0, self.classes), *logits]).softmax(dim=1).numpy()
        trial = Trial(
            scores=scores,
            val_scores=validated.softmax(dim=1).numpy(),
            val_top1=top1,
            val_loss=loss,
            chosen={"penalty": penalty},
        )
        return trial, {name: tensor.numpy() for name, tensor in vars(fitted).items()}

    def temporal(self, with_val: bool) -> tuple[Temporal, Tuning]:
        if with_val not in self.temporals:
            videos = self._trained_on(with_val)
            places = self._sampled(len(videos))
            sample, rest = videos[places], np.delete(videos, places)
            terms, blocks = Terms.fit(self._blocks(sample, "terms"), self.widths)
            self.temporals[with_val] = fit_temporal(
                terms,
                blocks,
                self._labels(sample),
                self.plan.units[sample],
                self._labelled_blocks(rest, "temporal"),
                self.classes,
            )
        return self.temporals[with_val]

    def temporal_trial(self, retrain: bool) -> tuple[Trial, Arrays]:
        def logits(fitted: Temporal, videos: Indices) -> Tensor:
            parts = [fitted(x) for x in self._blocks(videos, "temporal")]
            return torch.cat([torch.empty(0, self.classes), *parts])

        val = self.split.val
        validated = logits(self.temporal(with_val=False)[0], val)
        top1, loss = quality(validated, self._labels(val)) if len(val) else (None, None)
        with_val = retrain and len(val) > 0
        fitted, tuning = self.temporal(with_val)
        count = len(self._trained_on(with_val))
        sampled = self._sampled(count)
        names = [f"{part.name} {term}" for _, part in self.selection.parts for term in TERMS]
        is_calibrated = tuning.loss is not None and len(sampled) == count
        unseen = tuning.logits if is_calibrated and tuning.logits is not None else validated
        chosen = {
            "mix": list(zip(names, tuning.mix.tolist(), strict=True)),
            "penalty": tuning.penalty,
            "loss": tuning.loss,
            "is_calibrated": is_calibrated,
            "weakest_match": weakest_match(unseen),
        }
        trial = Trial(
            scores=logits(fitted, self.split.test).softmax(dim=1).numpy(),
            val_scores=validated.softmax(dim=1).numpy(),
            val_top1=top1,
            val_loss=loss,
            left_out_scores=None if tuning.logits is None else tuning.logits.softmax(dim=1).numpy(),
            left_out_videos=sampled,
            chosen=chosen,
        )
        return trial, fitted.to_arrays()

    def familiarity(self) -> Familiarity:
        train, val = self.tables
        return Familiarity.fit(train, val, self.widths)

    def projected(
        self,
        width: int,
        views: Sequence[int],
        *,
        with_val: bool,
        with_test: bool,
        given: AnyProjection | None = None,
    ) -> ProjectedSplit:
        """`with_val` moves the validation videos into the training part."""
        train, val = self.split.train, self.split.val
        if with_val:
            train, val = np.concatenate([train, val]), val[:0]
        fitted: AnyProjection = given or Projection(torch.zeros(0), None)
        if width and given is None:
            fitted = self._projection(width, with_val)
        return ProjectedSplit(
            fitted,
            Examples(self._project(fitted, train, views), self._labels(train)),
            Examples(self._project(fitted, val), self._labels(val)),
            self._project(fitted, self.split.test[: None if with_test else 0])[:, 0],
        )

    def _projection(self, width: int, with_val: bool) -> AnyProjection:
        videos, (guide, balance) = self._trained_on(with_val), self.balanced
        guide = self._with_val(guide, balance) if with_val else guide
        if len(self.split.train) > SMALL_SET:
            sample = self._sample(videos)
            return fit_projection(sample, guide.centre, guide.weights, self.widths, balance, width)
        most = max(2, SAMPLE_VALUES // (self.selection.segments * sum(self.widths)))
        sampled = np.sort(np.random.default_rng(0).permutation(videos)[:most])
        x = torch.cat(list(self._blocks(sampled, "components")))
        mix = self.temporal(with_val)[1].mix.view(-1, len(TERMS))
        return CentredProjection.fit(x, (guide.centre, guide.weights), self.widths, mix, width)

    def _sample(self, videos: Indices) -> Tensor:
        """Return a few segments each of many videos."""
        random, segments = np.random.default_rng(0), self.selection.segments
        rows = max(1, SAMPLE_VALUES // sum(self.widths))
        videos = np.sort(random.permutation(videos)[: min(SAMPLE_VIDEOS, rows)])
        each = min(segments, rows // len(videos))
        sample, done = torch.empty(len(videos), each, sum(self.widths)), 0
        for x in self._blocks(videos, "components"):
            chosen = torch.from_numpy(random.random((len(x), segments)).argsort()[:, :each])
            sample[done : done + len(x)] = x[torch.arange(len(x))[:, None], chosen]
            done += len(x)
        return sample.flatten(0, 1)

    def _project(self, fitted: AnyProjection, videos: Indices, views: Sequence[int] = ()) -> Tensor:
        width = fitted(torch.zeros(1, 1, sum(self.widths))).shape[2]
        out = torch.empty(len(videos), 1 + len(views), self.selection.segments, width)
        targets = [(out[:, 0], list[int]())]
        if views:
            targets.append((out[:, 1:], list(views)))
        for target, own in targets:
            done = 0
            for x in self._blocks(videos, "projection", own):
                target[done : done + len(x)] = fitted(x)
                done += len(x)
        mirrored = self.inputs.mirrored_views(self.selection)
        for place, view in enumerate(views, start=1):
            if mirrored[view]:
                fixed = [not can_mirror(self.plan.videos[index].label) for index in videos]
                out[fixed, place] = out[fixed, 0]
        return out
