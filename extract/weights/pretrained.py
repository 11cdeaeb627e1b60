"""Loading other people's models from timm and transformers, and what their cards say.

Both libraries are slow to import, so each is imported only when one of its models is asked for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.hooks import RemovableHandle

from tbrnet.extract.models import stinp
from tbrnet.extract.models.base import IMAGENET_MEAN, IMAGENET_STD
from tbrnet.extract.models.frozen import Dinov2, ImageConfig, ImageModel, VideoModel
from tbrnet.extract.models.layers import ConvNorm, Gate
from tbrnet.extract.models.stinp import FLOW_STACK, UNITS, SpaceTime, Stinp
from tbrnet.extract.weights import hub
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.store.spec import Sampling

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
JEPA_FRAMES = 16  # V-JEPA 2 takes any number; its own 64 would repeat a segment's frames
PREPROCESSING = ("video_preprocessor_config.json", "preprocessor_config.json")
FLOW_CONTRAST = 3  # a mean of flow fields is fainter than a photograph


def load_dinov2(config: ImageConfig) -> Dinov2:
    """It learned from no labels, so its card is not read."""
    encoder = Dinov2(_from_timm(DINOV2, dynamic_img_size=True)[0], config)
    encoder.fingerprinted = [encoder.mean, encoder.std, False]
    return encoder


def load_image_model(name: str, config: ImageConfig) -> ImageModel:
    """`name` is a timm model's, or a folder."""
    model, repository = _from_timm(name)
    encoder = ImageModel(model, config)
    local_config = Path(name).is_dir() and hub.settings_of(name, "config.json")
    encoder.fingerprinted = [encoder.mean, encoder.std, local_config]
    encoder.trained_on = hub.fine_tuned_on(
        repository, model.pretrained_cfg.get("label_names") or ()
    )
    return encoder


def _from_timm(name: str, **arguments: Any) -> tuple[Any, str]:
    """Return the model without its classifier, and its repository or folder."""
    import timm

    with hub.fetching(name), _missing_weights() as missing:
        located, repository = f"local-dir:{name}", name
        if not Path(name).is_dir():
            located, repository, arguments["pretrained_cfg_overlay"] = _on_the_hub(name)
        model = timm.create_model(located, pretrained=True, num_classes=0, **arguments)
    hub.refuse_missing(name, sorted(missing))
    hub.pin(repository)
    return model, repository


def _on_the_hub(name: str) -> tuple[str, str, dict[str, str] | None]:
    """Return the name for timm, the repository, and the settings that pin its commit."""
    import timm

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


def load_video_model(name: str) -> VideoModel:
    """`name` is a repository on huggingface.co, or a folder."""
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
    model, report = loaded
    config = model.config
    if not hasattr(config, "num_frames") and not hasattr(config, "frames_per_clip"):
        raise UserError(f"{name} is not a video model. For an image model, use timm:NAME.")
    hub.refuse_missing(name, [k for k in report["missing_keys"] if not k.startswith("pooler.")])
    own = next(filter(None, (hub.settings_of(name, file) for file in PREPROCESSING)), None)
    if own is None:
        raise UserError(f"{name} has no {' or '.join(PREPROCESSING)} to say how to feed it.")
    mean, std = own.get("image_mean", IMAGENET_MEAN), own.get("image_std", IMAGENET_STD)
    if not own.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    size = resized = _side(own.get("size")) or config.image_size
    if own.get("do_center_crop", True):
        size = _side(own.get("crop_size")) or resized
    sampling = Sampling(
        frames=JEPA_FRAMES if hasattr(config, "frames_per_clip") else config.num_frames,
        size=size,
        crop_share=min(1.0, size / resized),
        flow=None,
    )
    encoder = VideoModel(model, sampling, mean, std)
    encoder.fingerprinted = [mean, std, hub.settings_of(name, "config.json")]
    encoder.trained_on = hub.fine_tuned_on(name, list(config.id2label.values()))
    return encoder


def _side(size: Any) -> int:
    """Sizes are written as 224, {"shortest_edge": 224} or {"height": 224, "width": 224}."""
    return int(min(filter(None, size.values())) if isinstance(size, dict) else size or 0)


@torch.no_grad()
def load_resnets(network: Stinp) -> None:
    """Copy ImageNet's ResNets in, and start every T and gate so that it changes nothing."""
    for name in network.names:
        source = load_file(hub.weights_file(f"timm/resnet{network.config.depth(name)}.a1_in1k"))
        if name == "motion":
            # The stack's mean u is seen as red, and its mean v as green. One grey kernel for
            # both would be blind to motion along a diagonal.
            colours = source["conv1.weight"][:, :2] * (FLOW_CONTRAST / FLOW_STACK)
            source["conv1.weight"] = colours.repeat(1, FLOW_STACK, 1, 1)
        for layer, conv, norm in _counterparts(network, name):
            layer.conv.get_parameter("weight").copy_(source[f"{conv}.weight"][:, :, None])
            layer.norm.load_state_dict({k: source[f"{norm}.{k}"] for k in layer.norm.state_dict()})
    for part in network.modules():
        if isinstance(part, SpaceTime) and part.form != "S":
            part.make_idle()
        elif isinstance(part, Gate) and not network.config.literal:
            part.value.zero_()


def _counterparts(network: Stinp, name: str) -> list[tuple[ConvNorm, str, str]]:
    """Pair each of a branch's layers with timm's names for its convolution and norm."""

    def within(module: nn.Module) -> list[ConvNorm]:
        layers = module.named_modules()
        return [x for at, x in layers if isinstance(x, ConvNorm) and not at.endswith("time")]

    pairs = [(within(network.stages[0].get_submodule(name))[0], "conv1", "bn1")]
    for stage, count in enumerate(UNITS[network.config.depth(name)], start=1):
        for index in range(count):
            unit, at = (
                network.stages[stage].get_submodule(f"units.{name}_{index}"),
                f"layer{stage}.{index}",
            )
            assert isinstance(unit, stinp.Unit)
            for number, layer in enumerate(within(unit.branch), start=1):
                pairs.append((layer, f"{at}.conv{number}", f"{at}.bn{number}"))
            for layer in within(unit.shortcut):
                pairs.append((layer, f"{at}.downsample.0", f"{at}.downsample.1"))
    return pairs
