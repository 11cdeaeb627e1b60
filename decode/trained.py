"""A run's decoder, loaded to label new features."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from tbrnet.decode.decoders import Factory, build
from tbrnet.decode.inputs import Selection
from tbrnet.decode.narrowing import Narrowing
from tbrnet.decode.probe import Probe
from tbrnet.decode.settings import DECODERS
from tbrnet.decode.workbench import narrowing_key, settings_of
from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.outputs import digest
from tbrnet.features.runs.run import PROBE, Row, Run, RunSplit, Source

Model = Callable[[Tensor], Tensor]


class Trained:
    """One row of a run: a model for each split and seed."""

    def __init__(self, run: Run, name: str | None, modules: Mapping[str, Factory]) -> None:
        rows = {row.name: row for row in run.manifest.rows}
        if "selection" not in run.manifest.rows[0].settings:
            raise UserError(
                f"{run.folder} is an encoder. `extract` with it, then `train-decoder`, and give "
                "that run."
            )
        if name is not None and name not in rows:
            raise OptionError(f"{run.folder} has no decoder {name!r}, only {', '.join(rows)}.")
        self.run, self.row = run, rows[name] if name else run.best
        if self.row.decoder not in (*DECODERS, *modules):
            raise UserError(
                f"{self.row.name} is your own module. Pass it in `modules` through the Python API, "
                "or choose another with --decoder."
            )
        self.factory = modules.get(self.row.decoder)
        self.selection = Selection.from_json(self.row.settings["selection"])

    def _tensors(self, key: str) -> dict[str, Tensor]:
        return {name: torch.tensor(array) for name, array in self.run.weights(key).items()}

    def _load(self, row: Row, split: RunSplit) -> Model:
        if row.decoder == PROBE:
            probe = Probe(**self._tensors(row.key(split, 0)))
            return lambda x: probe(x.mean(dim=1)).softmax(dim=1)
        shared = self._tensors(narrowing_key(row, split))
        narrowing = Narrowing(shared["centre"], shared.get("matrix"), shared.get("probe"))
        width = narrowing(torch.zeros(1, sum(self.selection.widths))).shape[1]
        networks = []
        for seed in range(self.run.manifest.seeds):
            with torch.random.fork_rng([]):
                network = build(
                    settings_of(row),
                    width,
                    len(self.run.manifest.classes),
                    self.factory,
                    narrowing.probe,
                )
            try:
                network.load_state_dict(self._tensors(row.key(split, seed)))
            except RuntimeError as error:
                raise UserError(f"{row.name} is not the module that was trained: {error}") from None
            networks.append(network.eval().requires_grad_(False))

        def model(x: Tensor) -> Tensor:
            narrow = narrowing(x)
            return torch.stack([network(narrow).softmax(dim=1) for network in networks]).mean(dim=0)

        return model

    def features(self, arrays: Mapping[tuple[int, str], Tensor]) -> Tensor:
        """Join the layers that this row reads, from arrays by store number and name."""
        return self.selection.join(lambda number, name: arrays[number, name])

    def by_sources(self) -> list[tuple[dict[int, Source], Model]]:
        """Group the splits by the encoders that they need. Each model sums its splits' answers."""
        groups: dict[str, tuple[dict[int, Source], list[Model]]] = {}
        for split in self.run.manifest.splits:
            sources = {number: split.sources[number] for number, _ in self.selection.parts}
            key = digest([source.recipe for source in sources.values()])
            groups.setdefault(key, (sources, []))[1].append(self._load(self.row, split))
        return [(sources, partial(_summed, models)) for sources, models in groups.values()]


def _summed(models: list[Model], x: Tensor) -> Tensor:
    return torch.stack([model(x) for model in models]).sum(dim=0)
