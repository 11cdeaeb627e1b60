"""A frozen image model from timm, run on frames and on pictures of their flow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tbrnet.extract.encoders import hub
from tbrnet.extract.encoders.base import Encoder, Layers, flow_picture, normalise, stream_names
from tbrnet.extract.video.sampling import Sampling


@dataclass(frozen=True)
class ImageConfig:
    streams: str


def _on_the_hub(name: str) -> tuple[str, str, dict[str, str] | None]:
    """Return the name for timm, the repository, and the settings that pin its commit."""
    source, model = timm.models.parse_model_name(name)
    if source:
        repository, _, asked = model.partition("@")
        if asked:
            hub.pin(repository, asked)
        commit = hub.revision(repository)
        return f"{source}:{repository}@{commit}" if commit else name, repository, None
    known = timm.models.get_pretrained_cfg(name)
    repository = (known and known.hf_hub_id) or name
    commit = hub.revision(repository)
    return name, repository, {"hf_hub_id": f"{repository}@{commit}"} if commit else None


@contextmanager
def _missing_weights() -> Iterator[set[str]]:
    """Collect what a checkpoint lacks. Once timm drops a classifier, it passes over such gaps."""
    missing: set[str] = set()
    hooks: dict[nn.Module, RemovableHandle] = {}

    def watch(parent: nn.Module, *_: object) -> None:
        if parent not in hooks:
            hooks[parent] = parent.register_load_state_dict_post_hook(
                lambda _, keys: missing.update(keys.missing_keys)
            )

    with nn.modules.module.register_module_module_registration_hook(watch):
        yield missing
    for hook in hooks.values():
        hook.remove()


class ImageModel(Encoder):
    """Any timm model with its own preprocessing: the pooled output for one frame a segment."""

    reads_card = True

    def __init__(self, name: str, config: ImageConfig, **arguments: Any) -> None:
        super().__init__()
        self.config, self.names = config, stream_names(config.streams)
        is_local = Path(name).is_dir()
        with hub.fetching(name), _missing_weights() as missing:
            located, repository = f"local-dir:{name}", name
            if not is_local:
                located, repository, overlay = _on_the_hub(name)
                arguments["pretrained_cfg_overlay"] = overlay
            self.model: Any = timm.create_model(
                located, pretrained=True, num_classes=0, **arguments
            )
        hub.refuse_missing(name, sorted(missing))
        hub.pin(repository)
        own: Any = self.model.pretrained_cfg
        self.mean, self.std = own["mean"], own["std"]
        self.sampling = Sampling(
            frames=1,
            size=own["input_size"][-1],
            crop_share=min(1.0, own.get("crop_pct") or Sampling.crop_share),
            flow=Sampling.flow if "motion" in self.names else None,
        )
        self.fingerprinted = [
            self.mean,
            self.std,
            is_local and hub.settings_of(name, "config.json"),
        ]
        if self.reads_card:
            self.trained_on = hub.fine_tuned_on(repository, own.get("label_names") or ())

    def forward(self, rgb: Tensor, flow: Tensor) -> Layers:
        layers = {}
        for name in self.names:
            x = normalise(rgb, self.mean, self.std) if name == "appearance" else flow_picture(flow)
            images = x.transpose(1, 2).flatten(0, 1)
            images = nn.functional.interpolate(images, self.sampling.size, mode="bilinear")
            features = self.model(images)
            layers[f"{name}_pool"] = features.unflatten(0, (len(x), -1)).mean(dim=1)
        return layers
