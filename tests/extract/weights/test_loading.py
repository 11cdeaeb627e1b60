import copy
import json
import shutil

import huggingface_hub
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import tbrnet
from tbrnet.extract.inference.engine import as_input, blank_segment
from tbrnet.extract.models.base import named_hash, normalise
from tbrnet.extract.models.res_c3d import ResC3D, ResC3DConfig
from tbrnet.extract.models.stinp import Stinp, StinpConfig
from tbrnet.extract.settings import Variant
from tbrnet.extract.weights import catalog, hub, loading, saved, warm_start
from tbrnet.extract.weights.pretrained import load_resnets


def test_loaded_weights_do_not_hold_their_file(tmp_path):
    save_file({"x": torch.ones(4096)}, tmp_path / "weights")
    loaded = saved.load_tensors(tmp_path / "weights")
    with (tmp_path / "weights").open("r+b") as file:  # a mapping would show this
        file.write(bytes(8192))
    assert loaded["x"].sum() == 4096


def test_the_warm_start_recovers_a_known_kernel():
    x, kernel, bias = torch.randn(20, 4, 1, 9, 9), torch.randn(5, 4, 1, 3, 3), torch.randn(5)
    y = functional.conv3d(x, kernel, bias, padding=(0, 1, 1))
    layer = (
        ResC3D(ResC3DConfig(widths=(4, 5, 1, 1, 1), fc_width=1)).stages[1].units.motion.branch[0]
    )
    with torch.no_grad():
        warm_start._set(
            layer, *warm_start._ridge(*warm_start._sample(x, y, 1500, torch.Generator()))
        )
        for is_training in (False, True):  # batch norm holds the true statistics
            assert (layer.train(is_training)(x) - y).norm() / y.norm() < 0.04


@pytest.mark.parametrize(("depth", "version", "units"), [(18, 1, "all"), (50, 2, "second")])
@pytest.mark.parametrize("time_norm", [False, True])
def test_stinp_starts_as_timms_resnet(tmp_path, monkeypatch, depth, version, units, time_norm):
    resnet = timm.create_model(f"resnet{depth}", num_classes=0, zero_init_last=False).eval()
    for name, x in resnet.named_parameters():
        if "bn" in name:
            x.data.uniform_(0.5, 1) if name.endswith("weight") else x.data.uniform_(-0.1, 0.1)
    save_file(resnet.state_dict(), tmp_path / "weights")
    monkeypatch.setattr(hub, "weights_file", lambda _: tmp_path / "weights")
    encoder = Stinp(
        StinpConfig(version=version, depths=str(depth), units=units, size=32, time_norm=time_norm)
    ).eval()
    load_resnets(encoder)
    rgb, steady = torch.rand(1, 3, 5, 32, 32), torch.randn(1, 2, 1, 32, 32)
    picture = functional.pad(7.5 * torch.tanh(steady[:, :, 0] / 3), (0, 0, 0, 0, 0, 1))  # no blue
    with torch.no_grad():
        layers = encoder(rgb, steady.expand(-1, -1, 14, -1, -1))
        expected = resnet(normalise(rgb)[0].transpose(0, 1)).mean(dim=0), resnet(picture)[0]
    for ours, theirs in zip(layers.values(), expected, strict=True):
        assert (ours[0] - theirs).norm() / theirs.norm() < 1e-5


def test_a_timm_model_from_a_local_folder(shared_videos, tmp_path):
    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    name = f"timm:{tmp_path / 'model'}"
    encoder, own = catalog.build(name, Variant()), model.pretrained_cfg
    assert (encoder.sampling.size, encoder.sampling.crop_share) == (
        own["input_size"][1],
        own["crop_pct"],
    )
    rgb = torch.rand(2, 3, 1, *own["input_size"][1:])
    theirs = model.forward_head(
        model.forward_features(normalise(rgb[:, :, 0], own["mean"], own["std"])), True
    )
    torch.testing.assert_close(encoder(rgb, torch.empty(0))["appearance_pool"], theirs)
    settings = {"variant": Variant(streams="both"), "reading": tbrnet.Reading(segments=1)}
    tbrnet.extract_features(shared_videos / "up", tmp_path / "s", encoder=name, **settings)
    assert list(tbrnet.inspect(tmp_path / "s")["layers"]) == ["appearance_pool", "motion_pool"]


def test_a_local_model_is_known_by_its_weights_and_settings(shared_videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"),
        "model",
        model_config={"label_names": ["ApplyEyeMakeup"]},
        safe_serialization=True,
    )
    store, reading = tmp_path / "s", tbrnet.Reading(segments=1)
    tbrnet.extract_features(shared_videos / "up", store, encoder="timm:model", reading=reading)
    assert tbrnet.inspect(store)["trained"][0].endswith("fine-tuned on UCF101")
    monkeypatch.chdir(shared_videos)
    assert tbrnet.extract_features("left", store).added == 6
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert tbrnet.extract_features("right", store, encoder=f"timm:{moved}").added == 6

    config = json.loads((moved / "config.json").read_text())
    config["pretrained_cfg"]["mean"] = [0, 0, 0]
    (moved / "config.json").write_text(json.dumps(config))
    with pytest.raises(tbrnet.UserError, match="made otherwise: weights"):
        tbrnet.extract_features(".", store, encoder=f"timm:{moved}")


def test_a_timm_checkpoint_with_a_gap_is_refused(tmp_path):
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), tmp_path, safe_serialization=True
    )
    weights = saved.load_tensors(tmp_path / "model.safetensors")
    del weights["bn1.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(tbrnet.UserError, match=r"no weights for bn1\.bias"):
        catalog.build(f"timm:{tmp_path}", Variant())


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Go offline, with a cache of our own into which each call puts a new commit of one model."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    home = tmp_path / "hub/models--timm--test_resnet.r160_in1k"

    def commit(number, card="Trained on ImageNet."):
        folder = home / "snapshots" / (str(number) * 40)
        model = timm.create_model("test_resnet")
        timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
        if card:
            (folder / "README.md").write_text(card)
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs/main").write_text(folder.name)
        return folder

    return commit


@pytest.mark.parametrize("name", ["test_resnet", "hf-hub:timm/test_resnet.r160_in1k"])
def test_a_store_keeps_the_commit_that_it_began_with(publish, shared_videos, tmp_path, name):
    first, store, reading = publish(1), tmp_path / "s", tbrnet.Reading(segments=1)
    tbrnet.extract_features(shared_videos / "up", store, encoder=f"timm:{name}", reading=reading)
    assert list(tbrnet.inspect(store)["recipe"]["revisions"].values()) == [first.name]
    publish(2)
    (first / "README.md").unlink()  # it has been read
    assert tbrnet.extract_features(shared_videos / "left", store).added == 6


def test_offline_a_checkpoint_needs_its_card(publish):
    card = publish(1, card=None) / "README.md"
    with pytest.raises(tbrnet.UserError, match="can't tell whether") as refusal:
        loading.load_encoder("timm:test_resnet", Variant())
    assert str(card) in str(refusal.value)
    card.write_text("Fine-tuned on UCF101.")
    assert loading.load_encoder("timm:test_resnet", Variant()).provenance[0].data_set == "UCF101"


def test_videomae_gets_its_biases_or_is_refused(tmp_path):
    from transformers import VideoMAEConfig, VideoMAEModel

    config = VideoMAEConfig(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)
    VideoMAEModel(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 224}')
    file, at = tmp_path / "model.safetensors", "encoder.layer.0.attention.attention"
    weights = {
        k: x for k, x in saved.load_tensors(file).items() if not k.startswith(at) or "weight" in k
    }
    published = weights | {f"{at}.q_bias": torch.full([24], 2.0), f"{at}.v_bias": torch.ones(24)}
    save_file(published, file, {"format": "pt"})
    encoder = catalog.build(f"hf:{tmp_path}", Variant())
    attention = encoder.model.get_submodule(at)
    assert (attention.query.bias.sum(), attention.value.bias.sum()) == (48, 24)
    by_published_names = {f"model.{name}": x for name, x in published.items()}
    assert named_hash(by_published_names, encoder.fingerprinted) in encoder.named_hashes()
    save_file(weights, tmp_path / "next", {"format": "pt"})
    (tmp_path / "next").replace(file)
    with pytest.raises(tbrnet.UserError, match=r"no weights for .*query\.bias"):
        catalog.build(f"hf:{tmp_path}", Variant())


@pytest.mark.parametrize("family", ["VideoMAE", "VJEPA2"])
def test_transformers_video_models(shared_videos, tmp_path, family):
    import transformers

    small = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    small |= (
        {"num_frames": 4}
        if family == "VideoMAE"
        else {"num_frames": 64, "pred_hidden_size": 24, "pred_num_attention_heads": 2}
    )
    getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(**small)
    ).save_pretrained(tmp_path / "m")
    feeding = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    (tmp_path / "m/preprocessor_config.json").write_text(json.dumps(feeding))
    (tmp_path / "m/README.md").write_text("This is v1.5, fine-tuned on the HMDB-51 data set.")
    reading = tbrnet.Reading(segments=2)
    tbrnet.extract_features(
        shared_videos / "up", tmp_path / "s", encoder=f"hf:{tmp_path / 'm'}", reading=reading
    )
    facts = tbrnet.inspect(tmp_path / "s")
    assert (facts["done"], facts["width"], facts["recipe"]["crop_share"]) == (6, 24, 0.8)
    assert facts["recipe"]["frames"] == {"VideoMAE": 4, "VJEPA2": 16}[family]
    assert facts["trained"][0].endswith("fine-tuned on HMDB51")
    name, file = f"hf:{tmp_path / 'm'}", tmp_path / "m/preprocessor_config.json"
    file.write_text(json.dumps(feeding | {"do_normalize": False}))
    raw = catalog.build(name, Variant())
    assert raw.std == (1, 1, 1) and raw.weights_hash() != facts["recipe"]["weights"]
    file.write_text("{")
    with pytest.raises(tbrnet.UserError, match="Can't load"):
        catalog.build(name, Variant())


@pytest.mark.parametrize(
    ("name", "card", "expected"),
    [
        ("videomae-finetuned-ucf101-subset", "", ("UCF101",)),
        ("model", "---\ndatasets:\n- hmdb51\n---\n", ("HMDB51",)),
        ("model", "Trained on Kinetics-400. It transfers well to UCF101.", ("Kinetics",)),
    ],
)
def test_what_a_checkpoint_says_it_learned(tmp_path, name, card, expected):
    (tmp_path / name).mkdir()
    (tmp_path / name / "README.md").write_text(card)
    assert hub.fine_tuned_on(str(tmp_path / name)) == expected


def test_a_model_that_cannot_be_loaded():
    with pytest.raises(tbrnet.UserError, match="Can't load the pretrained model no_such_net"):
        catalog.build("timm:no_such_net", Variant())


def test_an_encoder_must_give_a_row_for_each_segment(shared_videos, tmp_path):
    class Wrong(tbrnet.Encoder):
        def forward(self, rgb, flow):
            return nn.Flatten(2)(rgb)

    with pytest.raises(tbrnet.UserError, match=r"not \(segment, width\)"):
        tbrnet.extract_features(shared_videos, tmp_path, encoder=Wrong())


@pytest.mark.parametrize(
    ("name", "frames", "size", "width"),
    [("mc3_18", 16, 112, 512), ("s3d", 16, 224, 1024), ("mvit_v2_s", 16, 224, 768)],
)
def test_torchvisions_features_are_its_classifiers_input(monkeypatch, name, frames, size, width):
    whole = torchvision.models.get_model(name).eval()
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: copy.deepcopy(whole))
    encoder = catalog.build(f"torchvision:{name}", Variant())
    assert (encoder.sampling.frames, encoder.sampling.size) == (frames, size)
    assert encoder.trained_on == ("Kinetics",)
    if name == "mvit_v2_s":  # too slow to run here
        assert isinstance(encoder.model.head, torch.nn.Identity)
        return
    rgb = torch.rand(1, 3, frames, size, size)
    own = torchvision.models.get_model_weights(name).DEFAULT.transforms(resize_size=(size, size))
    with torch.no_grad():
        features = encoder(rgb, torch.empty(0))
        last = whole.fc if name == "mc3_18" else lambda x: whole.classifier(x.view(1, -1, 1, 1, 1))
        torch.testing.assert_close(last(features).flatten(1), whole(own(rgb.transpose(1, 2))))
    assert features.shape == (1, width)


def test_a_torchvision_model_that_cannot_be_had(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.models, "get_model", offline)
    with pytest.raises(tbrnet.UserError, match=r"no route\n.*r3d_18-\w+\.pth in .*checkpoints"):
        catalog.build("torchvision:r3d_18", Variant())
    with pytest.raises(tbrnet.OptionError, match="no video model 'resnet18', only mc3_18"):
        catalog.build("torchvision:resnet18", Variant())


def small_backbone(family, folder, monkeypatch):
    """Return the name of a frozen encoder with random weights."""
    if family == "hf":
        sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
        config = transformers.VideoMAEConfig(image_size=32, num_frames=4, **sizes)
        transformers.VideoMAEModel(config).save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text('{"size": 32}')
        return f"hf:{folder}"
    if family == "timm":
        arguments = {"depth": 1, "img_size": 32}
        model = timm.create_model("vit_tiny_patch16_224", **arguments)
        model.pretrained_cfg["input_size"] = (3, 32, 32)
        timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
        return f"timm:{folder}"
    create, build = timm.create_model, torchvision.models.get_model
    changes = {"pretrained": False, "depth": 1}
    monkeypatch.setattr(timm, "create_model", lambda name, **k: create(name, **k | changes))
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, **_: build(name))
    return family


@pytest.mark.parametrize("family", ["hf", "timm", "dinov2", "torchvision:mc3_18"])
def test_a_downloaded_encoder_is_saved_whole(family, tmp_path, monkeypatch):
    source = loading.load_encoder(small_backbone(family, tmp_path / "hub", monkeypatch), Variant())
    saved.save(source, tmp_path / "saved")
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    again = loading.load_encoder(tmp_path / "saved", Variant())
    rgb, flow = as_input(*blank_segment(source.network.sampling))
    inputs = torch.rand_like(rgb), torch.rand_like(flow)
    with torch.no_grad():
        torch.testing.assert_close(again.network(*inputs), source.network(*inputs))
    assert (again.weights, again.provenance) == (source.weights, source.provenance)
