import numpy as np
import pytest
import torch
from torch.nn import functional

from tbrnet.extract.inference import fusion, winograd
from tbrnet.extract.inference.calibration import summed_up
from tbrnet.extract.inference.direct import DirectConv
from tbrnet.extract.inference.engine import CPU, Inference, as_input, blank_segment
from tbrnet.extract.inference.int8 import Calibration, Int8Conv, has_fast_int8, rounded
from tbrnet.extract.inference.winograd import WinogradConv, WinogradFunction
from tbrnet.extract.models.base import seed_weights
from tbrnet.extract.models.res_c3d import ResC3D, ResC3DConfig
from tbrnet.extract.models.stinp import Stinp, StinpConfig
from tbrnet.extract.settings import CONNECTIONS, Variant
from tbrnet.extract.weights import catalog


def error(ours, theirs):
    assert ours.isfinite().all()  # `max` would pass over a NaN
    return float((ours - theirs).detach().norm() / theirs.detach().norm())


def unsettled(encoder):
    """Give every batch norm, gate and shortcut values that would show a wrong fold."""
    seed_weights(encoder, 1)
    random = torch.Generator().manual_seed(0)
    for name, x in encoder.state_dict().items():
        if ("norm" in name or "value" in name) and x.is_floating_point():
            x.uniform_(
                *((-0.2, 0.2) if name.endswith(("bias", "mean")) else (0.5, 1)), generator=random
            )
    return encoder.eval()


def compare(encoder, segments=4, device="cpu", **settings):
    random = np.random.default_rng(0)
    rgb, flow = (
        random.integers(low, high, (segments, *x.shape[1:])).astype(x.dtype)
        for x, low, high in zip(blank_segment(encoder.sampling), (0, -30), (256, 30), strict=True)
    )
    before = encoder.weights_hash()
    inference = Inference(
        encoder, encoder.sampling, torch.device(device), all_layers=True, **settings
    )
    fast = inference.layers(rgb, flow)
    with torch.no_grad():
        plain = encoder(*as_input(rgb, flow))
    assert fast.keys() == plain.keys() and encoder.weights_hash() == before
    return max(error(fast[name], plain[name]) for name in plain), inference


def test_the_full_size_fast_path_equals_the_model(device):
    worst, inference = compare(catalog.build("random", Variant()), 1, device)
    assert worst < 1e-4
    assert sum(isinstance(x, WinogradConv) for x in inference.network.modules()) == 14


@pytest.mark.parametrize(
    "variant",
    [{"connection": c} for c in CONNECTIONS]
    + [{"shortcuts": False}, {"streams": "motion"}]
    + [{"padded_shortcuts": True, "widths": (64, 72, 80, 96, 96)}],
)
def test_every_variant_equals_the_model(variant, device):
    config = ResC3DConfig(fc_width=16, size=20, **{"widths": (64, 64, 72, 64, 64)} | variant)
    assert compare(unsettled(ResC3D(config)), device=device)[0] < 1e-4


@pytest.mark.parametrize(("version", "depths", "units"), [(1, "18", "all"), (2, "50", "second")])
@pytest.mark.parametrize("time_norm", [False, True])
def test_stinp_equals_the_model(device, version, depths, units, time_norm):
    config = StinpConfig(version=version, depths=depths, units=units, size=40, time_norm=time_norm)
    assert compare(unsettled(Stinp(config)), device=device)[0] < 1e-4


@pytest.mark.parametrize(("precision", "bound"), [("bfloat16", 0.1), ("float16", 0.01)])
def test_half_precisions_stay_close(device, precision, bound):
    assert (
        1e-5 < compare(catalog.build("tiny", Variant()), 1, device, precision=precision)[0] < bound
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")
@pytest.mark.parametrize("is_onednn", [False, True])
def test_either_librarys_products_equal_the_model(is_onednn, monkeypatch):
    monkeypatch.setattr(winograd, "is_onednn_faster", lambda: is_onednn)
    config = ResC3DConfig(fc_width=16, size=20, widths=(64, 64, 72, 64, 64))
    assert compare(unsettled(ResC3D(config)))[0] < 1e-4


@pytest.mark.parametrize(("channels", "taps"), [(3, 3), (10, 1), (6, 3)])
def test_filling_up_the_channels_changes_nothing(channels, taps):
    x, kernel = torch.randn(2, channels, 4, 7, 7), torch.randn(5, channels, taps, 3, 3)
    bias = torch.randn(5)
    expected = functional.conv3d(x, kernel, bias, padding="same")
    assert error(DirectConv(kernel, bias, 1, multiple=8)(x), expected) < 1e-5


@pytest.mark.parametrize(("frames", "taps"), [(8, 3), (4, 3), (2, 3), (1, 3), (5, 1)])
def test_winograds_gradients_equal_torchs(frames, taps):
    x = torch.randn(9, 8, frames, 21, 18, requires_grad=True)
    kernel = torch.randn(6, 8, taps, 3, 3, requires_grad=True)
    ours, theirs = WinogradFunction.apply(x, kernel), functional.conv3d(x, kernel, padding="same")
    upstream = torch.randn_like(theirs)
    pairs = [[y, *torch.autograd.grad(y, [x, kernel], upstream)] for y in (ours, theirs)]
    assert max(map(error, *pairs, strict=False)) < 1e-5


@pytest.mark.skipif(not has_fast_int8(CPU, False), reason="oneDNN's int8 needs x86")
@pytest.mark.parametrize(("stride", "low"), [(1, 0), (1, -1), (2, -1)])
def test_int8_is_the_same_sum_in_integers_and_in_floats(stride, low, monkeypatch):
    x = torch.empty(2, 64, 4, 9, 9).uniform_(low, 4)
    kernel, bias, results = torch.randn(16, 64, 3, 3, 3), torch.randn(16), []
    scales = torch.linspace(0.5, 1, 64)
    for native in (True, False):
        monkeypatch.setattr(fusion, "has_fast_int8", lambda *_, native=native: native)
        layer = fusion.Folded(kernel, bias, stride)
        layer.calibration = Calibration(2 * low, 8, scales, (low + 4) / 2 / scales / (8 - 2 * low))
        results.append(layer(x))
        assert isinstance(layer.chosen, Int8Conv) and (layer.chosen.floats is None) == native
    assert error(*results) < 1e-5
    exact = functional.conv3d(x, kernel, bias, (1, stride, stride), 1)
    assert 1e-4 < error(results[0], exact) < 0.03


@pytest.mark.parametrize("loud", [1, 300])
def test_int8_keeps_small_changes_on_a_large_mean_beside_a_loud_channel(loud):
    """As in a pretrained ResNet, whose pooled features differ little between videos."""
    loudness = torch.ones(256, 1, 1, 1).index_fill_(0, torch.tensor([0]), loud)
    x = (1 + 0.02 * torch.randn(24, 256, 1, 1, 1) + 0.1 * torch.rand(24, 256, 1, 8, 8)) * loudness
    kernel = torch.randn(64, 256, 1, 1, 1) / loudness
    layer, flat = fusion.Folded(kernel, torch.zeros(64)), x.flatten(2)
    layer.set_precision("int8")
    seen = torch.stack([-flat.amin(dim=2), flat.amax(dim=2), flat.mean(dim=2)], dim=1)
    layer.calibration = Calibration.from_json(summed_up(seen, layer.largest_weights).to_json())
    ours, exact = (y.mean(dim=(2, 3, 4)) for y in (layer(x), functional.conv3d(x, kernel)))
    assert (ours - exact).norm() < 0.15 * (exact - exact.mean(dim=0)).norm()


def test_rounding_keeps_the_sum_of_taps_that_are_each_below_half_a_step():
    kernel = torch.full((1, 1, 3, 3, 3), 0.3)
    kernel[0, 0, 1, 1, 1] = 63
    levels, steps = rounded(kernel)
    assert steps == 1 and torch.equal(levels, levels.round()) and levels.abs().max() <= 63
    assert abs(levels.sum() - (63 + 26 * 0.3)) < 1


def test_a_batch_shrinks_when_memory_runs_out(monkeypatch):
    encoder, real = catalog.build("tiny", Variant()), Inference._forward

    def limited(self, rgb, flow):
        if len(rgb) > 3:
            raise torch.OutOfMemoryError
        return real(self, rgb, flow)

    monkeypatch.setattr(Inference, "_forward", limited)
    worst, inference = compare(encoder, 8)
    assert worst < 1e-4 and inference.batcher.size == 2
