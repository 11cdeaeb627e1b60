"""What an encoder learned from, and the refusal to score on any of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.groups import FILE, NAMED, file_key, named_key, regex_group
from tbrnet.features.protocol.stretches import CUT, Timeline, cut_key
from tbrnet.features.runtime.errors import LeakError, some

DECODERS_SOURCE = "its decoders"  # a model's own training, beside its encoders'


@dataclass(frozen=True, kw_only=True)
class TrainingProvenance:
    """One training in a model's past. The lists hold keys, as `group_keys` makes them."""

    source: str
    split: int | None = None  # None: it trained on everything
    train: list[str] = field(default_factory=list)
    val: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # names that its split left out
    #: Each video's key and signature, by which its copies are known. Format 1 has none.
    signatures: list[list[str]] = field(default_factory=list)
    group_by: str | None = None
    group_prefix: str = ""
    data_set: str = ""  # a public checkpoint that was fine-tuned on this, on unknown videos

    def summary(self) -> str:
        if self.data_set:
            return f"{self.source}, fine-tuned on {self.data_set}"
        part = "all its videos" if self.split is None else f"split {self.split}"
        return f"{self.source}, trained on {part}"


def own_training(
    provenance: Sequence[TrainingProvenance], keys: Sequence[set[str]]
) -> TrainingProvenance | None:
    """Return the latest training that used some of the very videos that have these keys."""
    files = {key for own in keys for key in own if key.startswith((FILE, CUT))}
    for training in reversed(provenance):
        recordings = {FILE + content for content in Timeline(training.train).spans}
        if not files.isdisjoint([*training.train, *recordings]):
            return training
    return None


def inherited_key(video: Video, training: TrainingProvenance | None) -> set[str]:
    """An encoder's `--group-by` still holds for its own data set when nobody repeats it."""
    if training and training.group_by and (name := regex_group(video, training.group_by)):
        return {named_key(name, training.group_prefix)}
    return set()


def seen_keys(
    videos: Sequence[Video], keys: Sequence[set[str]], training: TrainingProvenance
) -> list[set[str]]:
    """Return for each video those of its `keys` that `training` learned from."""
    seen, public = {*training.train, *training.val}, f"{training.data_set}:"
    times, hits = Timeline(seen), []
    for video, own in zip(videos, keys, strict=True):
        hit = {key for key in own | {file_key(video)} if key in seen or key.startswith(public)}
        hits.append(hit | {cut_key(video)} if times.overlaps(video) else hit)
    return hits


def how_seen(hits: Sequence[set[str]]) -> tuple[str, str]:
    """Return words for how videos with these `seen_keys` were used, and any hint for a remedy."""
    same_files = all(any(key.startswith((FILE, CUT)) for key in hit) for hit in hits if hit)
    how = "were used, as they are or as copies," if same_files else "are of groups that were used"
    shared = set[str]().union(*hits)
    if not all(key.startswith(NAMED) for key in shared):
        return how, ""
    groups = some(sorted(key.removeprefix(NAMED) for key in shared))
    return how, (
        f"\nNo file is shared, only group names ({groups}). If these are other people or "
        "places with the same names, tell them apart with --group-prefix NAME."
    )


def refuse_seen(
    split: int,
    videos: Sequence[Video],
    keys: Sequence[set[str]],
    provenance: Sequence[TrainingProvenance],
) -> None:
    """Refuse test videos, given with their `keys`, that an encoder in the chain has seen."""
    for training in provenance:
        hits = seen_keys(videos, keys, training)
        leaked = [video.name for video, hit in zip(videos, hits, strict=True) if hit]
        if not leaked:
            continue
        how, hint = how_seen(hits)
        remedy = f"Use an encoder trained for split {split}: `run --train-encoder` makes one each."
        if training.data_set:
            remedy = f"Use a checkpoint that was not fine-tuned on {training.data_set}."
        elif training.split is None:
            remedy = "Score other videos, or train with --final, which gives no score."
        elif training.split != split:
            remedy = f"Score --split {training.split} of the encoder's own lists. Or: {remedy}"
        raise LeakError(
            f"{len(leaked):,} of split {split}'s test videos ({some(leaked)}) {how} to train or "
            f"validate this encoder or one that it learned from ({training.summary()}), so their "
            f"score would be too high.\n{remedy}{hint}"
        )


def refuse_learned(
    videos: Sequence[Video], keys: Sequence[set[str]], learned: Sequence[TrainingProvenance]
) -> None:
    """Refuse to evaluate a finished model on videos that it, or its encoder, learned from."""
    for training in learned:
        hits = seen_keys(videos, keys, training)
        if leaked := [video.name for video, hit in zip(videos, hits, strict=True) if hit]:
            how, hint = how_seen(hits)
            whose = "" if training.source == DECODERS_SOURCE else f" ({training.summary()})"
            raise LeakError(
                f"{len(leaked):,} of these videos ({some(leaked)}) {how} to train or validate "
                f"this model{whose}, so their score would be too high.\nLeave them out, or give "
                f"the --splits and the --split that it was trained with.{hint}"
            )
