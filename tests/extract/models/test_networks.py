import pytest
import timm
import torch
from torch import nn

import tbrnet
from tbrnet.extract.inference.engine import as_input, blank_segment
from tbrnet.extract.models.base import normalise
from tbrnet.extract.models.frozen import zoom_to_motion
from tbrnet.extract.models.layers import ConvNorm
from tbrnet.extract.models.res_c3d import ResC3D, ResC3DConfig, Stage
from tbrnet.extract.models.stinp import SpaceTime, Stinp, StinpConfig
from tbrnet.extract.settings import Variant
from tbrnet.extract.weights import catalog, hub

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


def test_renaming_parameters_changes_no_hash():
    first, second = tbrnet.Encoder(), tbrnet.Encoder()
    first.query, first.value = second.q_proj, second.v_proj = nn.Linear(2, 3), nn.Linear(2, 3)
    assert first.weights_hash() == second.weights_hash()
    second.v_proj = nn.Linear(2, 3)
    assert first.weights_hash() != second.weights_hash()


def test_seeded_weights_have_no_zero():
    encoder = catalog.build("tiny", Variant())
    assert all(x.all() for name, x in encoder.named_parameters() if "bias" not in name)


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
