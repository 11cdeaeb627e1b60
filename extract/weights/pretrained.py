"""Loading other people's models from timm, transformers and torchvision.

These libraries are slow to import, so each is imported only when one of its models is asked for.
"""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tbrnet.extract.models import stinp
from tbrnet.extract.models.base import IMAGENET_MEAN, IMAGENET_STD
from tbrnet.extract.models.frozen import (
    ClipModel,
    Dinov2,
    Frozen,
    ImageConfig,
    ImageModel,
    VideoModel,
)
from tbrnet.extract.models.layers import ConvNorm, Gate
from tbrnet.extract.models.stinp import FLOW_STACK, UNITS, SpaceTime, Stinp
from tbrnet.extract.weights import hub
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.store.encoder_folder import EncoderManifest
from tbrnet.features.store.spec import Sampling

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
JEPA_FRAMES = 16  # V-JEPA 2 takes any number; its own 64 would repeat a segment's frames
#: The frames of a clip and the seconds between them, as torchvision's models were scored.
#: S3D's own 128 frames would be several whole videos.
TORCHVISION_CLIPS = {"mvit": (16, 1 / 7.5), "swin": (32, 1 / 15)}
USUAL_CLIP = (16, 1 / 15)
PREPROCESSING = ("video_preprocessor_config.json", "preprocessor_config.json")
FLOW_CONTRAST = 3  # a mean of flow fields is fainter than a photograph


def load_dinov2(config: ImageConfig) -> Dinov2:
    """It learned from no labels, so its card is not read."""
    encoder = Dinov2(_from_timm(DINOV2, dynamic_img_size=True)[0], config)
    encoder.fingerprinted = [encoder.mean, encoder.std, False]
    encoder.blueprint = _timm_blueprint(encoder, {"dynamic_img_size": True})
    return encoder


def load_image_model(name: str, config: ImageConfig) -> ImageModel:
    """`name` is a timm model's, or a folder."""
    model, repository = _from_timm(name)
    encoder = ImageModel(model, config)
    local_config = Path(name).is_dir() and hub.settings_of(name, "config.json")
    encoder.fingerprinted = [encoder.mean, encoder.std, local_config]
    has_own_config = Path(name).is_dir() or ":" in name
    own = hub.settings_of(repository, "config.json") if has_own_config else {}
    encoder.blueprint = _timm_blueprint(encoder, own.get("model_args", {}))
    encoder.trained_on = hub.fine_tuned_on(
        repository, model.pretrained_cfg.get("label_names") or ()
    )
    return encoder


def _timm_blueprint(encoder: ImageModel, arguments: dict[str, Any]) -> dict[str, Any]:
    own = encoder.model.pretrained_cfg
    kept = ("input_size", "fixed_input_size", "crop_pct", "mean", "std")
    return {
        "name": own["architecture"],
        "arguments": arguments,
        "preprocessing": {name: own[name] for name in kept if name in own},
        "streams": encoder.config.streams,
    }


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
    transformers = _transformers()
    with hub.fetching(name):
        loaded: Any = transformers.AutoModel.from_pretrained(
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
    encoder.blueprint = {"config": json.loads(config.to_json_string(use_diff=False))}
    encoder.trained_on = hub.fine_tuned_on(name, list(config.id2label.values()))
    return encoder


def _side(size: Any) -> int:
    """Sizes are written as 224, {"shortest_edge": 224} or {"height": 224, "width": 224}."""
    return int(min(filter(None, size.values())) if isinstance(size, dict) else size or 0)


def load_torchvision_model(name: str) -> ClipModel:
    """Load a video classifier with its weights from Kinetics-400, and drop its last layer."""
    from torchvision import models

    if name not in (names := models.list_models(models.video)):
        raise OptionError(f"torchvision has no video model {name!r}, only {', '.join(names)}.")
    weights = models.get_model_weights(name)["KINETICS400_V1"]
    try:
        model = models.get_model(name, weights=weights)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(
            f"Can't load torchvision's {name}: {str(error).splitlines()[0]}\nCheck the connection, "
            f"or save {weights.url} in {Path(torch.hub.get_dir(), 'checkpoints')}."
        ) from error
    own = weights.transforms()
    frames, step_seconds = TORCHVISION_CLIPS.get(name[:4], USUAL_CLIP)
    sampling = Sampling(
        frames=frames,
        step_seconds=step_seconds,
        size=own.crop_size[0],
        crop_share=own.crop_size[0] / min(own.resize_size),
        flow=None,
    )
    encoder = ClipModel(_without_classifier(model), sampling, own.mean, own.std)
    encoder.blueprint = {"name": name}
    encoder.trained_on = ("Kinetics",)
    return encoder


def _without_classifier(model: nn.Module) -> nn.Module:
    last = next(layer for layer in ("fc", "head", "classifier") if hasattr(model, layer))
    setattr(model, last, nn.Identity())
    return model


def rebuild(manifest: EncoderManifest, weights: dict[str, Tensor]) -> Frozen:
    """Return a frozen encoder that was saved whole. Nothing is downloaded."""
    blueprint, sampling = manifest.config["blueprint"], manifest.sampling
    mean, std, *_ = fingerprinted = manifest.config["fingerprinted"]
    encoder: Frozen
    if manifest.architecture == VideoModel.architecture:
        transformers = _transformers()
        config = transformers.AutoConfig.for_model(**blueprint["config"])
        kind = transformers.MODEL_MAPPING[type(config)]
        model = kind.from_pretrained(None, config=config, state_dict=weights, dtype="float32")
        encoder = VideoModel(model, sampling, mean, std)
    elif manifest.architecture == ClipModel.architecture:
        from torchvision import models

        model = _without_classifier(models.get_model(blueprint["name"]))
        model.load_state_dict(weights)
        encoder = ClipModel(model, sampling, mean, std)
    else:
        import timm

        model = timm.create_model(
            blueprint["name"],
            num_classes=0,
            pretrained_cfg_overlay=blueprint["preprocessing"],
            **blueprint["arguments"],
        )
        model.load_state_dict(weights)
        kind = {own.architecture: own for own in (ImageModel, Dinov2)}[manifest.architecture]
        encoder = kind(model, ImageConfig(blueprint["streams"]))
    encoder.blueprint, encoder.fingerprinted = blueprint, fingerprinted
    return encoder


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError("hf: encoders need transformers: pip install transformers") from None
    return transformers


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
