"""A run's decoders, loaded to label new features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tbrnet.decode.data.inputs import Selection
from tbrnet.decode.data.projection import stored_projection
from tbrnet.decode.models.catalog import Factory, build, decoder_names
from tbrnet.decode.models.familiarity import Familiarity
from tbrnet.decode.models.probe import Probe, blended_logits
from tbrnet.decode.models.temporal import Temporal
from tbrnet.decode.rows import DecoderSpec, familiarity_key, projection_key, temporal_beside
from tbrnet.features.runs.run import (
    PROBE,
    SELECTED,
    TEMPORAL,
    Row,
    Run,
    RunSplit,
    Source,
    trial_path,
)
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.files import digest

MODEL_ROW = "model"

#: Turns (video, segment, width) into (video, class) probabilities.
Classifier = Callable[[Tensor], Tensor]
#: Turns the same into each video's strangeness. Above 1 it is unfamiliar.
Judge = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Ensemble:
    """The models of those splits that read the same features."""

    sources: dict[int, Source]  # by the number of the store
    selection: Selection
    models: list[Classifier]
    judges: list[Judge]  # a run of format 1 has none

    def features(self, arrays: Mapping[tuple[int, str], Tensor]) -> Tensor:
        """Join the layers that the models read, from arrays by store number and name."""
        return self.selection.join(lambda number, name: arrays[number, name])

    def __call__(self, x: Tensor) -> Tensor:
        return torch.stack([model(x) for model in self.models]).sum(dim=0)


def row_named(run: Run, name: str | None) -> Row:
    """Return the row `name`, or the run's answer."""
    if not run.manifest.has_decoders:
        raise UserError(
            f"{run.folder} holds no decoder. If it is an encoder, `extract` with it, then "
            "`train-decoder`, and give that run."
        )
    rows = {row.name: row for row in run.rows}
    if name is not None and name not in rows:
        raise OptionError(f"{run.folder} has no decoder {name!r}, only {', '.join(rows)}.")
    return rows[name or SELECTED]


def model_row(run: Run, row: Row) -> Row:
    """Return the row under which an evaluation scores `row`."""
    keys = [run.row_in(row, split).key(split, run.manifest.seeds) for split in run.manifest.splits]
    return Row(name=MODEL_ROW, decoder=MODEL_ROW, settings={"model": digest(keys)})


def load_ensembles(run: Run, name: str | None, modules: Mapping[str, Factory]) -> list[Ensemble]:
    """Load the row `name`, or the run's answer: a model for each split and seed."""
    asked = row_named(run, name)
    ensembles: dict[str, Ensemble] = {}
    for split in run.manifest.splits:
        row = run.row_in(asked, split)
        if row.decoder not in (*decoder_names(), *modules):
            raise UserError(
                f"{row.name} is your own module. Pass it in `modules` through the Python API, "
                "or choose another with --decoder."
            )
        selection = DecoderSpec.of(row).selection
        sources = {number: split.sources[number] for number, _ in selection.parts}
        key = digest(
            [[source.spec.fingerprint for source in sources.values()], selection.to_json()]
        )
        ensemble = ensembles.setdefault(key, Ensemble(sources, selection, [], []))
        if trial_path(run.folder, familiarity_key(row, split)).exists():
            ensemble.judges.append(_judge(run, row, split))
        ensemble.models.append(
            _load(run, row, split, modules.get(row.decoder), run.sharpness(asked, split))
        )
    return list(ensembles.values())


def _tensors(run: Run, key: str) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in run.weights(key).items()}


def _judge(run: Run, row: Row, split: RunSplit) -> Judge:
    distance = Familiarity(**_tensors(run, familiarity_key(row, split)))
    beside = temporal_beside(row)
    weakest = run.trial(beside, split, 0).chosen["weakest_match"]
    temporal = Temporal.from_arrays(run.weights(beside.key(split, 0)))

    def strangeness(x: Tensor) -> Tensor:
        far = distance(x.mean(dim=1))
        if weakest is None:
            return far
        return far.maximum(2 * (weakest - temporal(x).amax(dim=1)).sigmoid())

    return strangeness


def _load(
    run: Run, row: Row, split: RunSplit, factory: Factory | None, sharpness: float = 1.0
) -> Classifier:
    if row.decoder == PROBE:
        probe = Probe(**_tensors(run, row.key(split, 0)))
        return lambda x: (sharpness * probe(x.mean(dim=1))).softmax(dim=1)
    if row.decoder == TEMPORAL:
        temporal = Temporal.from_arrays(run.weights(row.key(split, 0)))
        return lambda x: (sharpness * temporal(x)).softmax(dim=1)
    shared = run.weights(projection_key(row, split))
    projection = stored_projection(shared)
    spec = DecoderSpec.of(row)
    width = projection(torch.zeros(1, 1, sum(spec.selection.widths))).shape[2]

    def projected_probe(x: Tensor) -> Tensor:
        """Format 1 blends with this: weights on the projected mean, and a last row of biases."""
        weights = torch.tensor(shared["probe"])
        return (projection(x).mean(dim=1) @ weights[:-1] + weights[-1]).softmax(dim=1)

    members: list[tuple[torch.nn.Module, Classifier | None]] = []
    linear = None
    for seed in range(run.manifest.seeds):
        weights = _tensors(run, row.key(split, seed))
        partner: Classifier | None = projected_probe if row.is_blend and "probe" in shared else None
        if row.is_blend and not weights:
            decoder, probe_row = row.halves()
            weights = _tensors(run, decoder.key(split, seed))
            partner = linear = linear or _load(run, probe_row, split, None)
        with torch.random.fork_rng([]):
            network = build(spec.training, width, len(run.manifest.classes), factory)
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"{row.name} is not the module that was trained: {error}") from None
        members.append((network.eval().requires_grad_(False), partner))

    def model(x: Tensor) -> Tensor:
        narrow, answers = projection(x), []
        for network, partner in members:
            logits = network(narrow)
            if partner:
                logits = blended_logits(logits.softmax(dim=1), partner(x))
            answers.append((sharpness * logits).softmax(dim=1))
        return torch.stack(answers).mean(dim=0)

    return model
