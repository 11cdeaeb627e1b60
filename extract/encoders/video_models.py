"""A frozen video model from transformers, such as VideoMAE or V-JEPA 2: its mean token."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tbrnet.extract.encoders import hub
from tbrnet.extract.encoders.base import IMAGENET_MEAN, IMAGENET_STD, Encoder, named_hash, normalise
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.errors import UserError

FRAMES = 16  # for V-JEPA 2, which takes any number; its 64 would repeat a segment's frames
PREPROCESSING = ("video_preprocessor_config.json", "preprocessor_config.json")


class VideoModel(Encoder):
    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            from transformers import AutoModel
        except ImportError:
            raise UserError("hf: encoders need transformers: pip install transformers") from None
        with hub.fetching(name):
            loaded: Any = AutoModel.from_pretrained(
                name,
                revision=hub.revision(name),
                dtype="float32",
                trust_remote_code=False,
                output_loading_info=True,
            )
        hub.pin(name)
        self.model, report = loaded
        config = self.model.config
        if not hasattr(config, "num_frames") and not hasattr(config, "frames_per_clip"):
            raise UserError(f"{name} is not a video model. For an image model, use timm:NAME.")
        hub.refuse_missing(name, [k for k in report["missing_keys"] if not k.startswith("pooler.")])
        own = next(filter(None, (hub.settings_of(name, file) for file in PREPROCESSING)), None)
        if own is None:
            raise UserError(f"{name} has no {' or '.join(PREPROCESSING)} to say how to feed it.")
        if not own.get("do_normalize", True):
            own |= {"image_mean": (0, 0, 0), "image_std": (1, 1, 1)}
        self.mean = own.get("image_mean", IMAGENET_MEAN)
        self.std = own.get("image_std", IMAGENET_STD)
        self.fingerprinted = [self.mean, self.std, hub.settings_of(name, "config.json")]
        resized = _side(own.get("size")) or config.image_size
        size = (_side(own.get("crop_size")) if own.get("do_center_crop", True) else 0) or resized
        frames = FRAMES if hasattr(config, "frames_per_clip") else config.num_frames
        self.sampling = Sampling(
            frames=frames, size=size, crop_share=min(1.0, size / resized), flow=None
        )
        self.trained_on = hub.fine_tuned_on(name, list(config.id2label.values()))
        can_skip = "skip_predictor" in inspect.signature(self.model.forward).parameters
        self.arguments = {"skip_predictor": True} if can_skip else {}

    def named_hashes(self) -> Iterator[str]:
        """An older transformers may have kept the names that the checkpoint has."""
        from transformers.core_model_loading import revert_weight_conversion

        yield from super().named_hashes()
        as_saved = revert_weight_conversion(self.model, self.model.state_dict())
        yield named_hash({f"model.{name}": x for name, x in as_saved.items()}, self.fingerprinted)

    def forward(self, rgb: Tensor, flow: Tensor) -> Tensor:
        frames = normalise(rgb, self.mean, self.std).transpose(1, 2)
        tokens: Tensor = self.model(frames, **self.arguments).last_hidden_state
        return tokens.mean(dim=1)


def _side(size: Any) -> int:
    """Sizes are written as 224, {"shortest_edge": 224} or {"height": 224, "width": 224}."""
    return int(min(filter(None, size.values())) if isinstance(size, dict) else size or 0)
