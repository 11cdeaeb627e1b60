"""Without a GPU, the meta device stands in for one, and shows tensors that were left behind."""

import numpy as np
import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tbrnet.decode.models.catalog import NETWORKS, build
from tbrnet.decode.settings import DecoderTraining
from tbrnet.decode.training import evaluate
from tbrnet.extract.inference.engine import Inference, as_input, blank_segment, quantisable
from tbrnet.extract.inference.int8 import Calibration
from tbrnet.extract.models.base import seed_weights
from tbrnet.extract.models.frozen import Dinov2, ImageConfig, ImageModel
from tbrnet.extract.models.res_c3d import ResC3D, ResC3DConfig
from tbrnet.extract.models.stinp import Stinp, StinpConfig
from tbrnet.extract.settings import PRECISIONS, EncoderTraining
from tbrnet.extract.training.learner import Learner
from tbrnet.extract.training.recipe import recipe_for
from tbrnet.extract.video import tvl1

META, aten = torch.device("meta"), torch.ops.aten


class AsOnAGpu(TorchDispatchMode):
    """Refuses to mix devices, which most meta kernels allow. What is copied back is zero."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # inference mode leaves operations such as `to` whole
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if operation is aten._to_copy.default and args[0].is_meta:
            if kwargs.get("device", META) != META:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        elif operation is not aten.copy_.default:
            devices = {x.device for x in tensors if x.ndim or x.is_meta}  # a number may join in
            assert len(devices) < 2, f"{operation} mixes devices"
        return operation(*args, **kwargs)


def seeded(network):
    seed_weights(network, 0)
    return network


def res_c3d():
    return seeded(ResC3D(ResC3DConfig(widths=(8, 64, 64, 8, 8), fc_width=8, size=16)))


def stinp():
    return seeded(Stinp(StinpConfig(depths="18", size=32)))


def dinov2():
    name = "vit_small_patch14_dinov2"
    return Dinov2(timm.create_model(name, depth=1, dynamic_img_size=True), ImageConfig("both"))


def image_model():
    return ImageModel(timm.create_model("test_resnet", num_classes=0), ImageConfig("both"))


def test_a_tensor_that_is_left_behind_is_caught():
    with AsOnAGpu(), torch.inference_mode(), pytest.raises(AssertionError, match="mixes devices"):
        torch.conv1d(torch.empty(1, 2, 3, device=META), torch.ones(2, 2, 1))


@pytest.mark.parametrize(
    ("make", "precision"),
    [(res_c3d, precision) for precision in PRECISIONS]
    + [(make, "float32") for make in (stinp, dinov2, image_model)],
)
def test_inference_stays_on_its_device(make, precision, monkeypatch):
    encoder, calibration = make(), []
    if precision == "int8":
        layers = quantisable(Inference(encoder, encoder.sampling, precision="int8").network)
        ones = [torch.ones_like(layer.largest_weights) for layer in layers]
        calibration = [Calibration(0, 1, x, x / 2).to_json() for x in ones]
    # Meta has no autocast, and its convolutions take any mixture of types.
    monkeypatch.setattr(torch, "autocast", lambda *_: torch.no_grad())
    with AsOnAGpu():
        fast = Inference(
            encoder, encoder.sampling, META, precision=precision, calibration=calibration
        )
        layers = fast.layers(*blank_segment(encoder.sampling))
    assert all(x.is_cpu and x.dtype == torch.float32 for x in layers.values())
    assert all(x.is_cpu for x in encoder.state_dict().values())


@pytest.mark.parametrize(("make", "frozen"), [(res_c3d, 0), (res_c3d, 3), (stinp, 3)])
def test_an_encoders_step_stays_on_its_device(make, frozen):
    network = make()
    recipe = recipe_for(EncoderTraining(frozen_stages=frozen), network.architecture, True, "cuda")
    learner = Learner(network, recipe, classes=3, teacher_width=4)
    learner.place(META)
    labels, targets = torch.zeros(2, dtype=torch.int64), torch.zeros(2, 4)
    with AsOnAGpu():
        inputs = (np.repeat(x, 2, axis=0) for x in blank_segment(network.sampling))
        outputs = learner.train()(*as_input(*inputs, META))
        sum(learner.losses(outputs, labels.to(META), targets.to(META)).values()).backward()
    assert all(head.weight.grad.is_meta for head in learner.heads.values())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_decoder_stays_on_its_device(name):
    settings = DecoderTraining(decoder=name, preset="tiny", dropout=0.5).resolved(20, 6, False)
    decoder, features = build(settings, 6, 3).to(META), torch.zeros(2, 3, 6)
    with AsOnAGpu():
        decoder(features.to(META)).sum().backward()
        assert evaluate(decoder, features, 3, "meta")[0].shape == (2, 3)


def test_tvl1_stays_on_its_device(monkeypatch):
    monkeypatch.setattr(tvl1, "ITERATIONS", 1)
    with AsOnAGpu():
        assert tvl1.tvl1(torch.empty(1, 2, 20, 20, device=META)).is_meta
