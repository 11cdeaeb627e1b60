import logging
import os
import threading

import pytest
import torch

from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.settings import Variant
from tbrnet.extract.weights import catalog
from tbrnet.features.runtime import devices
from tbrnet.features.store.location import StoreLocation

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def warnings_of_auto(monkeypatch):
    """Pretend that there are GPUs, each with its fault or with none."""

    def pick(faults, is_available=True):
        def ones(size, device):
            if fault := faults[torch.device(device).index or 0]:
                raise RuntimeError(f"{fault}\nMore advice")
            return torch.zeros(size)

        said = []
        devices._pass_over.cache_clear()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(logging.getLogger("tbrnet"), "warning", said.append)
        monkeypatch.setattr(devices.shutil, "which", lambda _: bool(faults))
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(faults))
        return str(devices.pick_device("auto")), "".join(said)

    return pick


@pytest.mark.parametrize(
    ("faults", "is_available", "expected"),
    [
        ([""], True, "cuda"),
        ([NO_KERNEL], True, "cpu"),
        ([NO_KERNEL, ""], True, "cuda:1"),
        (["The NVIDIA driver on your system is too old"], False, "cpu"),
        ([], False, "cpu"),
    ],
)
def test_auto_passes_over_a_gpu_and_says_why(warnings_of_auto, faults, is_available, expected):
    device, said = warnings_of_auto(faults, is_available)
    assert device == expected
    assert faults[0] in said if any(faults) else not said


def test_cuda_is_exact_until_the_last_thread_leaves(request):
    backends, matmul = torch.backends, torch.backends.cuda.matmul
    operations = matmul, backends.cudnn.conv, backends.cudnn.rnn
    matmul.fp32_precision = "tf32"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    with devices.EXACT_FLOAT32["cuda"]:
        with devices.EXACT_FLOAT32["cuda"]:
            pass
        assert [x.fp32_precision for x in operations] == ["ieee"] * 3
    assert [x.fp32_precision for x in operations] == ["tf32"] * 3


def test_inference_is_exact_whatever_the_caller_has_set():
    seen, matmul = [], torch.backends.mkldnn.matmul
    encoder = catalog.build("tiny", Variant())
    encoder.register_forward_hook(lambda *_: seen.append(matmul.fp32_precision))
    with torch.backends.flags(fp32_precision="bf16"):
        Inference(encoder, encoder.sampling)
        assert (seen, matmul.fp32_precision) == (["ieee"], "bf16")
    assert matmul.fp32_precision == "none"  # it still follows the wider setting


def test_only_the_calling_thread_uses_an_apple_gpu(monkeypatch):
    encoder = catalog.build("tiny", Variant())
    fast = Inference(encoder, encoder.sampling)
    fast.device = torch.device("mps")
    monkeypatch.setattr(fast, "encode", lambda clips: [threading.get_ident()] * len(clips))
    assert list(fast.map(range(40))) == [threading.get_ident()] * 40


def test_a_folder_on_another_drive_is_referred_to_whole(tmp_path, monkeypatch):
    def across_drives(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    store = StoreLocation(tmp_path / "s")
    with monkeypatch.context() as windows:
        windows.setattr(os.path, "relpath", across_drives)
        reference = store.refer_to(str(tmp_path / "encoder"))
    assert store.follow(reference) == str(tmp_path / "encoder")
