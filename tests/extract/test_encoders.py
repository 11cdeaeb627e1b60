import json

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import tbrnet
from tbrnet.extract import sourcing
from tbrnet.extract.encoders import catalog, hub, saved, warm_start
from tbrnet.extract.encoders.base import named_hash, normalise
from tbrnet.extract.encoders.dinov2 import zoom_to_motion
from tbrnet.extract.encoders.layers import ConvNorm
from tbrnet.extract.encoders.res_c3d import ResC3D, ResC3DConfig, Stage
from tbrnet.extract.encoders.stinp import SpaceTime, Stinp, StinpConfig
from tbrnet.extract.inference import as_input, blank_segment
from tbrnet.extract.settings import Variant

PLAIN = (1 + 1e-5) ** 0.5  # undoes a fresh batch norm


def scaling(layer, factor, tap=1):
    """Make a one-channel convolution multiply by `factor`."""
    conv, factor = (layer.conv, factor * PLAIN) if isinstance(layer, ConvNorm) else (layer, factor)
    with torch.no_grad():
        shape = conv.weight.zero_().shape
        conv.weight[0, 0, min(tap, shape[2] - 1), shape[3] // 2, shape[4] // 2] = factor


@pytest.mark.parametrize(
    ("connection", "appearance", "motion"),
    [  # a = 2 and m = 3, and the residual branch F multiplies by 10
        ("multiply", 2 + 10 * (2 * 3), 3 + 30),  # equation 5
        ("add", 2 + 10 * (2 + 3), 33),  # equation 2
        ("direct-multiply", 6 + 60, 33),
        ("direct-add", 5 + 50, 33),
        ("multiply-to-motion", 22, 3 + 60),
        ("add-to-motion", 22, 3 + 50),
        ("multiply-both", 2 + 60, 3 + 60),
        ("none", 22, 33),
    ],
)
def test_the_connections_of_table_2(connection, appearance, motion):
    stage = Stage(ResC3DConfig(widths=(1,) * 5, connection=connection), 1).eval()
    for unit in stage.units.values():
        scaling(unit.branch[0], 10)
    one = torch.ones(1, 1, 2, 2, 2)
    out = stage({"appearance": 2 * one, "motion": 3 * one})
    assert [x.item() for x in out.values()] == pytest.approx([appearance, motion])


def test_res_c3d_has_the_papers_shape():
    with torch.device("meta"):
        encoder = ResC3D(ResC3DConfig()).eval()
        layers = encoder(torch.empty(12, 3, 8, 112, 112), torch.empty(12, 2, 8, 112, 112))
    assert encoder.feature == ("appearance_fc6", "motion_fc7")
    assert [layers[f"motion_{n}"].shape for n in ("conv5", "fc6", "fc7")] == [
        (12, w) for w in (8192, 4096, 4096)
    ]
    assert sum(isinstance(layer, ConvNorm) for layer in encoder.modules()) == 16


def test_the_papers_shortcuts_are_identities():
    unit = catalog.untrained("tiny", Variant(), literal=True).stages[1].units.motion.eval()
    scaling(unit.branch[0], 0)
    x = torch.rand(1, 8, 1, 1, 1)
    assert unit(x, x).flatten().tolist() == x.flatten().tolist() + [0] * 8
    with torch.device("meta"):
        paper, usual = (catalog.untrained("res-c3d", Variant(), flag) for flag in (True, False))
    learned = [
        sum("shortcut" in name and x.requires_grad for name, x in network.named_parameters())
        for network in (paper, usual)
    ]
    assert learned == [0, 8]


@pytest.mark.parametrize("literal", [True, False])
def test_only_the_papers_stinp_has_batch_norm_after_t(literal):
    with torch.device("meta"):
        network = catalog.untrained("stinp-1", Variant(depths="18"), literal)
    partners = [x for name, x in network.named_modules() if name.endswith(".time")]
    assert [isinstance(x, ConvNorm) for x in partners] == [literal] * 8


def test_loaded_weights_do_not_hold_their_file(tmp_path):
    save_file({"x": torch.ones(4096)}, tmp_path / "weights")
    loaded = saved.load_tensors(tmp_path / "weights")
    with (tmp_path / "weights").open("r+b") as file:  # a mapping would show this
        file.write(bytes(8192))
    assert loaded["x"].sum() == 4096


def test_renaming_parameters_changes_no_hash():
    first, second = tbrnet.Encoder(), tbrnet.Encoder()
    first.query, first.value = second.q_proj, second.v_proj = nn.Linear(2, 3), nn.Linear(2, 3)
    assert first.weights_hash() == second.weights_hash()
    second.v_proj = nn.Linear(2, 3)
    assert first.weights_hash() != second.weights_hash()


def test_seeded_weights_have_no_zero():
    encoder = catalog.build("tiny", Variant())
    assert all(x.all() for name, x in encoder.named_parameters() if "bias" not in name)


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


@pytest.mark.parametrize(
    ("form", "expected"),
    [  # x = 1, 2, 3 over time; S doubles; T is ten times the frame before
        ("S+T", [2, 4 + 10, 6 + 20]),  # equation 2
        ("S+T(S)", [2, 4 + 20, 6 + 40]),  # equation 3
        ("T(S)", [0, 20, 40]),  # equation 4
    ],
)
def test_stinps_equations(form, expected):
    layer = SpaceTime(1, 1, 1, form).eval()
    scaling(layer.space, 2)
    scaling(layer.time, 10, tap=0)
    assert layer(torch.tensor([1.0, 2, 3]).view(1, 1, 3, 1, 1)).flatten().tolist() == pytest.approx(
        expected
    )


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
    encoder.load_imagenet()
    rgb, steady = torch.rand(1, 3, 5, 32, 32), torch.randn(1, 2, 1, 32, 32)
    picture = functional.pad(7.5 * torch.tanh(steady[:, :, 0] / 3), (0, 0, 0, 0, 0, 1))  # no blue
    with torch.no_grad():
        layers = encoder(rgb, steady.expand(-1, -1, 14, -1, -1))
        expected = resnet(normalise(rgb)[0].transpose(0, 1)).mean(dim=0), resnet(picture)[0]
    for ours, theirs in zip(layers.values(), expected, strict=True):
        assert (ours[0] - theirs).norm() / theirs.norm() < 1e-5


def test_stinp_with_two_depths_and_its_flow_stacks():
    with torch.device("meta"):
        encoder = Stinp(StinpConfig(depths="50,152", size=32)).eval()
        layers = encoder(torch.empty(2, 3, 5, 32, 32), torch.empty(2, 2, 14, 32, 32))
    assert [x.shape for x in layers.values()] == [(2, 2048)] * 2
    assert (
        sum(name.startswith("motion") for stage in encoder.stages[1:] for name in stage.units) == 50
    )
    flow = (torch.arange(28.0).view(14, 2).T / 100).view(1, 2, 14, 1, 1)
    stacks = encoder.prepare(torch.zeros(1, 3, 5, 1, 1), flow)["motion"]
    torch.testing.assert_close(stacks[0, :, 3, 0, 0], 2.5 * torch.tanh(torch.arange(6.0, 26) / 300))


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
        sourcing.obtain("timm:test_resnet", Variant())
    assert str(card) in str(refusal.value)
    card.write_text("Fine-tuned on UCF101.")
    assert sourcing.obtain("timm:test_resnet", Variant()).exposures[0].data_set == "UCF101"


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


@pytest.fixture
def shallow_dinov2(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda n, **k: create(n, **k | {"pretrained": False, "depth": 1})
    )
    monkeypatch.setattr(hub, "text_of", lambda *_: "")
    return lambda streams=None: catalog.build("dinov2", Variant(streams=streams))


@torch.no_grad()
def test_dinov2_pools_the_tokens_that_move(shallow_dinov2):
    encoder, rgb, flow = (
        shallow_dinov2(),
        torch.rand(2, 3, 1, 224, 224),
        torch.zeros(2, 2, 4, 112, 112),
    )
    flow[0, 0, :, 14:21, 35:42] = 100  # the patch in row 2 and column 5; the other segment is still
    layers, tokens = encoder(rgb, flow), encoder.model.forward_features(normalise(rgb[:, :, 0]))
    assert [x.shape for x in layers.values()] == [(2, 768)] * 2
    mean = tokens[:, 1:].mean(dim=1)
    moving = (2.5 * tokens[0, 1 + 2 * 16 + 5] + 0.256 * mean[0]) / 2.756
    expected = torch.cat([tokens[:, 0], torch.stack([moving, mean[1]])], dim=1)
    torch.testing.assert_close(layers["appearance_pool"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stream", ["appearance", "motion"])
def test_dinov2_with_one_stream(shallow_dinov2, stream):
    encoder = shallow_dinov2(stream)
    layers = encoder(*as_input(*blank_segment(encoder.sampling)))
    assert list(layers) == [f"{stream}_pool"] and layers[f"{stream}_pool"].isfinite().all()


def test_the_zoom_follows_motion_and_stays_inside_the_picture():
    y, x = torch.meshgrid(torch.arange(40.0), torch.arange(40.0), indexing="ij")
    speed = torch.zeros(3, 40, 40)
    speed[0, 14:16, 24:26] = speed[1, :2, :2] = 100
    zoomed = zoom_to_motion(torch.stack([x, y]).expand(3, -1, -1, -1), speed)
    corners = torch.cat([zoomed[..., 0, 0], zoomed[..., -1, -1]], dim=1)
    expected = [[14.75, 4.75, 34.25, 24.25], [0, 0, 19.25, 19.25], [0, 0, 39, 39]]
    torch.testing.assert_close(corners, torch.tensor(expected), atol=0.01, rtol=0)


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
        ("model", "Trained on Kinetics-400. It transfers well to UCF101.", ()),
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
