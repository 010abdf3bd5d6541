"""A model runs in full float32 on its own device, and the caller's settings come back."""

import pytest
import torch

import bridge
from bridge.models import execution, hardware
from bridge.models.names import local_path
from tests import toys

BACKENDS = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul


def precisions():
    return [backend.fp32_precision for backend in BACKENDS]


@pytest.mark.parametrize("setting", ["high", "medium", "tf32"])
def test_the_callers_precision_is_off_and_comes_back(setting):
    net, seen, start = toys.Net(), set(), precisions()
    net.stem.register_forward_hook(lambda *_: seen.update(precisions()))
    try:
        if setting == "tf32":
            BACKENDS[0].fp32_precision = setting
        else:
            torch.set_float32_matmul_precision(setting)
        before = precisions()
        bridge.extract_features(net, toys.photo(0, 0), toys.preprocess)
        assert seen and seen <= {"ieee", "none"} and precisions() == before
        assert setting == "tf32" or torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend, precision in zip(BACKENDS, start, strict=True):
            backend.fp32_precision = precision


def test_an_encoders_fingerprint_ignores_the_callers_autocast(encoder):
    from coe_experiments.workdir.fingerprints import encoder_keys

    from bridge.encoders import load_encoder

    expected = encoder_keys(model := load_encoder(encoder))
    with torch.autocast("cpu", torch.bfloat16):
        assert encoder_keys(model) == expected


def test_plain_tensors_move_with_their_module():
    net = toys.Net()
    net.layer1.mean, net.masks = torch.ones(3, dtype=torch.float64), [torch.ones(2, dtype=int)]
    execution.place(net, "meta")
    assert net.layer1.mean.is_meta and net.layer1.mean.dtype == torch.float32
    assert net.masks[0].is_meta and net.masks[0].dtype == torch.int64


def test_the_tasks_of_one_machine_take_a_gpu_each(monkeypatch):
    monkeypatch.setattr(hardware, "_CHOSEN", hardware._Hardware())
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setenv("SLURM_LOCALID", "6")
    assert hardware.device() == torch.device("cuda:2")


def test_a_windows_path_keeps_its_drive():
    assert local_path(r"hf:C:\my\model") == ("hf", r"C:\my\model")
    assert local_path(r"open_clip:RN50:D:\w.pt") == ("open_clip:RN50", r"D:\w.pt")
