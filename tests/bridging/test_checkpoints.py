"""Every tensor of a checkpoint is used or named, and a repair keeps the file's layout."""

import argparse
import collections
import copy
import datetime
import io
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from bridge.models.names import ModelChoice
from bridge.models.rewriting import checkpoint_with_head
from bridge.models.split import SplitModel
from tests import toys
from tests.bridging.test_models import PHOTO, HeadFirst, assert_same_logits, tiny_vit
from tests.families import as_if_trained


class Config(dict):
    pass


def under(prefix, module):
    return {f"{prefix}.{name}": tensor for name, tensor in module.state_dict().items()}


def with_parts(net, **parts):
    net = copy.deepcopy(net)
    for name, part in parts.items():
        net.set_submodule(name, part)
    return net.state_dict()


def after_a_step(net):
    twin = copy.deepcopy(net)
    optimizer = torch.optim.Adam(twin.parameters())
    twin(torch.ones(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def pruned(net):
    prune.l1_unstructured(net.fc, "weight", 0.3)
    return net.state_dict()


@pytest.fixture
def opened(tmp_path):
    def load(stored, model=toys.classifier, weights=None, preprocess=None, **options):
        torch.save(stored, tmp_path / "w.pt", **options)
        return SplitModel(model, str(tmp_path / "w.pt"), preprocess, ModelChoice(weights=weights))

    return load


EXTRAS = {
    "best": np.float64(0.9),
    "history": collections.defaultdict(list, loss=[np.float32(1)]),
    "recent": collections.deque([1, 2], maxlen=3),
    "states": (np.random.RandomState(0).get_state(), np.random.default_rng(0), torch.ones(3)),
    "args": argparse.Namespace(started=datetime.datetime(2020, 1, 1), sizes={1, 2}),
    "config": Config(MODEL=Config(NAME="tiny")),
}
LAYOUTS = {
    "DataParallel": lambda net: nn.DataParallel(net).state_dict(),
    "Lightning": lambda net: {"state_dict": {"loss.weight": torch.ones(5)} | under("net", net)},
    "compiled, in half precision": lambda net: {
        "model": under("_orig_mod", copy.deepcopy(net).half())
    },
    "a block compiled": lambda net: with_parts(
        net, layer1=nn.ModuleDict({"_orig_mod": net.layer1})
    ),
    "with its optimiser": lambda net: {"any name": net.state_dict(), "opt": after_a_step(net)},
    "with configs and NumPy": lambda net: {"model": net.state_dict(), **EXTRAS},
    "weight averaging": lambda net: AveragedModel(net).state_dict(),
    "beside raw weights": lambda net: under("model", toys.Net(5)) | under("model_ema.module", net),
    "beside a teacher": lambda net: under("teacher", toys.Net(5)) | under("student", net),
    "under a second name": lambda net: under("model", net) | under("embed.0", net.stem),
    "mmengine's average": lambda net: {
        "state_dict": net.state_dict(),
        "ema_state_dict": {"steps": torch.tensor(9)} | under("module", toys.Net(5)),
    },
    "ema-pytorch": lambda net: (
        {"initted": torch.tensor(True), "step": torch.tensor(9)}
        | under("ema.online_model", toys.Net(5))
        | under("ema.ema_model", net)
    ),
    "before averaging began": lambda net: {
        "model": net.state_dict(),
        "swa": AveragedModel(toys.Net(5)).state_dict(),
    },
    "in a list": lambda net: [net.state_dict(), after_a_step(net), 7],
    "pickled whole": lambda net: {"model": net},
    "pruned": pruned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_loads_and_its_repair_differs_only_in_the_head(opened, tmp_path, layout):
    net = toys.Net(5).half().float()
    classifier = opened(LAYOUTS[layout](net))
    assert_same_logits(classifier, net)
    weight, bias = classifier.head_arrays()
    content = checkpoint_with_head(classifier, 2 * weight, 2 * bias, ".pt")
    (tmp_path / "fixed.pt").write_bytes(content)
    again = SplitModel(toys.classifier, str(tmp_path / "fixed.pt"))
    np.testing.assert_allclose(again.head_arrays()[0], 2 * weight, atol=1e-6)
    old, new = zipfile.ZipFile(tmp_path / "w.pt"), zipfile.ZipFile(io.BytesIO(content))
    changed = [name for name in old.namelist() if old.read(name) != new.read(name)]
    assert old.namelist() == new.namelist() and len(changed) == 2 + (layout == "pruned")
    torch.load(tmp_path / "fixed.pt", weights_only=False, mmap=True)
    starts = [i.header_offset + len(i.FileHeader()) for i in new.infolist()]
    assert not any(start % 64 for start in starts)


@pytest.mark.parametrize("options", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": 0}])
def test_other_pickles(opened, options):
    net = toys.Net(5)
    numbers = {"best": np.float64(0.9), "losses": np.arange(6.0).reshape(2, 3).T}
    classifier = opened({"epoch": 3, "model": net.state_dict(), **numbers}, **options)
    assert_same_logits(classifier, net)
    content = checkpoint_with_head(classifier, *(-part for part in classifier.head_arrays()), ".pt")
    fixed = torch.load(io.BytesIO(content), weights_only=False)
    assert fixed["epoch"] == 3 and fixed["model"]["fc.bias"].equal(-net.fc.bias)
    np.testing.assert_equal({name: fixed[name] for name in numbers}, numbers)


def test_an_old_pickle_that_cannot_be_written_again_says_what_can(opened):
    stored = {"model": toys.Net(5).state_dict(), "args": argparse.Namespace(rate=1)}
    classifier = opened(stored, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"before 1\.6.*safetensors"):
        checkpoint_with_head(classifier, *classifier.head_arrays(), ".pt")
    content = checkpoint_with_head(classifier, *classifier.head_arrays(), ".safetensors")
    torch.testing.assert_close(safetensors.torch.load(content), dict(stored["model"]))


def test_safetensors_keep_their_names_and_notes(tmp_path):
    net = toys.Net(5)
    safetensors.torch.save_file(under("model", net), tmp_path / "w.safetensors", {"by": "me"})
    classifier = SplitModel(toys.classifier, str(tmp_path / "w.safetensors"))
    assert_same_logits(classifier, net)
    content = checkpoint_with_head(classifier, *classifier.head_arrays(), ".safetensors")
    assert content == (tmp_path / "w.safetensors").read_bytes()


def test_what_is_left_out_is_named_and_another_copy_can_be_chosen(opened, caplog):
    raw, averaged = toys.Net(5), toys.Net(5)
    stored = {"state_dict": raw.state_dict(), "rng": torch.ones(3)}
    stored["state_dict_ema"] = averaged.state_dict() | {"aux_head.weight": torch.ones(2)}
    assert opened(stored).account.left_out == {
        "another copy of the weights": list(under("state_dict", raw)),
        "the state of the training run": ["rng"],
        "used only in training": ["state_dict_ema.aux_head.weight"],
    }
    assert "'state_dict_ema' is used" in caplog.text and "--weights=state_dict " in caplog.text
    assert_same_logits(opened(stored, weights="state_dict"), raw)
    with pytest.raises(ValueError, match=r"no weights under 'ema'.*state_dict_ema"):
        opened(stored, weights="ema")


HEAD = nn.Linear(5, 2)
REFUSED = {
    r"classifier\.weight.*--weights=body": lambda net: (
        under("body", net) | under("classifier", HEAD)
    ),
    r"head\.weight": lambda net: {"body": net.state_dict(), "head": HEAD.state_dict()},
    r"metric_fc\.weight": lambda net: net.state_dict() | under("metric_fc", HEAD),
    "no place for mean": lambda net: under("model", net) | {"mean": torch.ones(3)},
    r"adapter fc\.lora_A": lambda net: net.state_dict() | {"fc.lora_A": torch.ones(2, 8)},
    r"fc\.1\.weight": lambda net: with_parts(net, fc=nn.Sequential(nn.Tanh(), net.fc)),
    r"missing.*fc\.weight": lambda net: with_parts(net, fc=nn.Identity()),
    "missing.*running_var": lambda net: {
        name: value for name, value in net.state_dict().items() if "running_var" not in name
    },
    "different models.*--weights": lambda net: under("a", net) | under("b", toys.Net(9)),
    "does not fit": lambda _: HeadFirst().state_dict(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_another_model_is_never_explained_in_its_place(opened, cause):
    with pytest.raises(ValueError, match=cause):
        opened(REFUSED[cause](toys.Net(5)))


def test_the_user_can_say_that_a_part_is_all_of_it(opened):
    net = toys.Net(5)
    classifier = opened(under("body", net) | under("projector", HEAD), weights="body")
    assert_same_logits(classifier, net)
    assert list(classifier.account.left_out.values()) == [["projector.weight", "projector.bias"]]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_no_code_runs(opened, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    net = toys.Net(5)
    for zipped in (True, False):
        options = {"_use_new_zipfile_serialization": zipped}
        assert_same_logits(opened({"model": net.state_dict(), "x": Trap()}, **options), net)
    (tmp_path / "cut.pt").write_bytes((tmp_path / "w.pt").read_bytes()[:500])
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Trap()))
    torch.save(Trap(), tmp_path / "code.pt")
    torch.jit.script(HEAD).save(tmp_path / "script.pt")
    causes = {"cut": "damaged", "bare": "damaged", "code": "run code", "script": "TorchScript"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            SplitModel(toys.classifier, str(tmp_path / f"{name}.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("googlenet", {"transform_input": True, "aux_logits": False, "init_weights": False}),
        ("googlenet.NONE", {"init_weights": False}),
        ("squeezenet1_1", {}),
    ],
)
def test_a_checkpoint_is_rebuilt_as_torchvision_fine_tunes_it(opened, name, options):
    batch = torch.stack([toys.preprocess(toys.photo(i, 0)) for i in range(3)])
    model = torchvision.models.get_model(name.removesuffix(".NONE"), num_classes=3, **options)
    tuned = as_if_trained(model.eval(), batch) if "NONE" not in name else model.eval()
    classifier = opened(tuned.state_dict(), f"torchvision:{name}", preprocess=toys.preprocess)
    assert_same_logits(classifier, tuned)
    assert getattr(classifier.module, "transform_input", False) == (name == "googlenet")


def test_what_timms_script_records_is_honoured(opened):
    options = {"in_chans": 1, "num_classes": 2, "global_pool": "max"}
    tuned = timm.create_model("test_resnet", **options)
    args = argparse.Namespace(img_size=48, mean=[0.2], std=[0.4], crop_pct=1.0, gp="max")
    stored = {"state_dict": tuned.state_dict(), "args": args, "class_to_idx": {"b": 1, "z": 0}}
    classifier = opened(stored, "timm:test_resnet")
    expected = (np.asarray(PHOTO.convert("L")) / 255 - 0.2) / 0.4
    np.testing.assert_allclose(classifier.preprocessing(PHOTO), expected[None], atol=1e-5)
    assert_same_logits(classifier, tuned)
    assert classifier.aliases == [["z"], ["b"]]


@pytest.mark.parametrize("protocol", [2, 5])
def test_records_in_numpy_count_as_lists_do(opened, protocol):
    stored = {"state_dict": timm.create_model("test_resnet", num_classes=2).state_dict()}
    stored |= {
        "mean": np.full((3, 1, 1), 0.25),
        "std": [np.float32(0.5)] * 3,
        "img_size": np.int64(48),
    }
    for classes in (np.array(["b", "a"]), np.array(["b", "a"], object)):
        classifier = opened(
            stored | {"classes": classes}, "timm:test_resnet", pickle_protocol=protocol
        )
        assert classifier.aliases == [["b"], ["a"]]
    assert "size=48x48" in classifier.account.preprocessing
    assert "mean=0.25,0.25,0.25 std=0.5,0.5,0.5" in classifier.account.preprocessing


def test_a_recorded_architecture_is_used_or_contradicted(opened):
    tuned = timm.create_model("test_vit", num_classes=2, img_size=32, num_heads=4)
    args = argparse.Namespace(model="test_vit", model_kwargs={"img_size": 32, "num_heads": 4})
    stored = {"state_dict": tuned.state_dict(), "args": args}
    assert opened(stored, "timm:test_vit").module.blocks[0].attn.num_heads == 4
    with pytest.raises(ValueError, match="trained as test_vit, and not as test_vit2"):
        opened(stored, "timm:test_vit2")
    args.model_kwargs["act_layer"] = nn.SiLU
    with pytest.raises(ValueError, match=r"an object as its act_layer.*factory"):
        opened(stored, "timm:test_vit")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda net: setattr(net, "maxpool", nn.Identity()), "maxpool is Identity there"),
        (lambda net: setattr(net.layer1[0], "act1", nn.SiLU()), r"layer1\.0\.act1 is SiLU there"),
        (lambda net: setattr(net.layer2[0].conv1, "dilation", (2, 2)), r"dilation=\(2, 2\) there"),
        (lambda net: setattr(net, "fc", nn.Sequential(nn.Tanh(), net.fc)), "fc.0 is Tanh there"),
    ],
)
def test_a_whole_model_with_other_layers_is_refused(opened, change, cause):
    net = timm.create_model("test_resnet", num_classes=3)
    assert_same_logits(opened(nn.DataParallel(net), "timm:test_resnet"), net)
    change(net)
    with pytest.raises(ValueError, match=cause):
        opened({"model": net}, "timm:test_resnet")


@pytest.mark.parametrize(
    ("name", "place", "head"),
    [
        ("shufflenet_v2_x0_5", "fc", nn.Sequential(nn.Dropout(), nn.Linear(1024, 3))),
        ("mobilenet_v3_small", "classifier", nn.Linear(576, 3)),
        ("mobilenet_v3_small", "classifier", nn.Sequential(nn.Dropout(), nn.Linear(576, 3))),
    ],
)
def test_a_head_of_one_linear_layer_may_stand_anywhere(opened, name, place, head):
    tuned = torchvision.models.get_model(name)
    tuned.set_submodule(place, head)
    # The last maps are one pixel. Batch norms with the variance of a few would magnify rounding.
    photos = [PHOTO, *(toys.photo(seed % 3, seed) for seed in range(63))]
    tuned = as_if_trained(tuned, torch.stack([*map(toys.preprocess, photos)]))
    classifier = opened(tuned.state_dict(), f"torchvision:{name}", preprocess=toys.preprocess)
    batch = toys.preprocess(PHOTO)[None]
    expected = tuned(batch)  # a logit near zero is the difference of larger terms
    margin = 1e-4 * float(expected.abs().max())
    torch.testing.assert_close(classifier.logits(batch).cpu(), expected, rtol=0, atol=margin)


def test_hugging_face_folder_and_checkpoints(opened, tmp_path):
    from transformers import ViTImageProcessor

    base, tuned, name = tiny_vit("abc"), tiny_vit("vwxyz"), f"hf:{tmp_path / 'base'}"
    base.save_pretrained(tmp_path / "base")
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "base")
    classifier = SplitModel(name)
    assert classifier.aliases == [["a"], ["b"], ["c"]]
    assert_same_logits(classifier, base)
    content = checkpoint_with_head(classifier, *classifier.head_arrays(), ".safetensors")
    assert content == (tmp_path / "base/model.safetensors").read_bytes()
    tuned.save_pretrained(tmp_path / "tuned")
    assert_same_logits(SplitModel(name, str(tmp_path / "tuned/model.safetensors")), tuned)
    assert_same_logits(opened({"state_dict": under("model", tuned)}, name), tuned)
    saved = safetensors.torch.load_file(tmp_path / "tuned/model.safetensors")
    with pytest.raises(ValueError, match=r"adapter .*lora_A"):
        opened(saved | {"vit.encoder.layer.0.output.dense.lora_A": torch.ones(2)}, name)
    base.save_pretrained(tmp_path / "base", state_dict=base.state_dict() | under("more", HEAD))
    with pytest.raises(ValueError, match=r"more\.bias"):
        SplitModel(name)
