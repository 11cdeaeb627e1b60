"""A frozen image model from timm, run on frames and on pictures of their flow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from torch import Tensor, nn

from tbrnet.extract.encoders import hub
from tbrnet.extract.encoders.base import Encoder, Layers, flow_picture, normalise, stream_names
from tbrnet.extract.video.sampling import Sampling


@dataclass(frozen=True)
class ImageConfig:
    streams: str


class ImageModel(Encoder):
    """Any timm model with its own preprocessing: the pooled output for one frame a segment."""

    def __init__(self, name: str, config: ImageConfig, **arguments: Any) -> None:
        super().__init__()
        self.config, self.names = config, stream_names(config.streams)
        is_local = Path(name).is_dir()
        with hub.fetching(name):
            located = f"local-dir:{name}" if is_local else name
            self.model: Any = timm.create_model(
                located, pretrained=True, num_classes=0, **arguments
            )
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
        card = name if is_local else own.get("hf_hub_id") or name
        self.trained_on = hub.fine_tuned_on(card, own.get("label_names") or ())

    def forward(self, rgb: Tensor, flow: Tensor) -> Layers:
        layers = {}
        for name in self.names:
            x = normalise(rgb, self.mean, self.std) if name == "appearance" else flow_picture(flow)
            images = x.transpose(1, 2).flatten(0, 1)
            images = nn.functional.interpolate(images, self.sampling.size, mode="bilinear")
            features = self.model(images)
            layers[f"{name}_pool"] = features.unflatten(0, (len(x), -1)).mean(dim=1)
        return layers
