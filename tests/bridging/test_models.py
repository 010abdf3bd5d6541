import copy
import json
import threading

import coe_experiments as coe
import numpy as np
import pytest
import timm
import torch
import torchvision
from coe_experiments.inputs.folders import list_photos
from coe_experiments.workdir.settings import DEFAULT_ENCODER
from torch import nn
from torch.nn.utils import prune

import bridge
from bridge.encoders import load_encoder
from bridge.models.split import SplitModel
from bridge.photos.decoding import open_photo
from tests import toys
from tests.inside import model_of

PHOTO = toys.photo(0, 0)


def assert_same_logits(classifier, module):
    batch = torch.tensor(classifier.preprocessing(PHOTO))[None]
    weight, bias = classifier.head_arrays()
    with torch.no_grad():
        expected = module.eval()(batch)
    expected = getattr(expected, "logits", expected)
    found = classifier.features(batch).cpu().numpy() @ weight.T + bias
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_users_model_is_left_alone_and_its_mode_does_not_matter():
    module = toys.classifier()[0].train()
    before = copy.deepcopy(module.state_dict())
    classifier = SplitModel(nn.DataParallel(module), preprocess=toys.preprocess)
    assert module.training and all(p.requires_grad for p in module.parameters())
    torch.testing.assert_close(module.state_dict(), before)
    assert_same_logits(classifier, module)


class HeadFirst(nn.Module):
    def __init__(self, ending=lambda z: z):
        super().__init__()
        self.out, self.hidden, self.unused = nn.Linear(5, 2), nn.Linear(3, 5), nn.Linear(5, 2)
        self.ending = ending

    def forward(self, x):
        return self.ending(self.out(self.hidden(x.mean(dim=(2, 3))).relu()))


@pytest.mark.parametrize(
    "ending", [lambda z: z, lambda z: z.log_softmax(1), lambda z: {"logits": z}, lambda z: (z, 1)]
)
def test_the_head_is_found_by_running_the_model(ending):
    assert SplitModel(HeadFirst(ending), preprocess=toys.preprocess).head.module_name == "out"


def test_a_model_that_is_affine_in_nothing_is_refused():
    with pytest.raises(ValueError, match="must be affine"):
        SplitModel(nn.Sequential(toys.classifier()[0], nn.Tanh()), preprocess=toys.preprocess)


def tiny_vit(labels):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = ViTConfig(
        **sizes, num_hidden_layers=2, image_size=32, patch_size=8, id2label=dict(enumerate(labels))
    )
    return ViTForImageClassification(config).eval()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("timm:resnet10t", lambda: timm.create_model("resnet10t", num_classes=7)),
        ("torchvision:resnet18", lambda: torchvision.models.resnet18(num_classes=7)),
    ],
)
def test_checkpoint_with_its_own_class_count(tmp_path, name, make):
    tuned = make()
    torch.save(tuned.state_dict(), tmp_path / "tuned.pt")
    classifier = SplitModel(name, str(tmp_path / "tuned.pt"))
    assert classifier.aliases == [[]] * 7
    assert_same_logits(classifier, tuned)


def test_what_training_leaves_on_a_module():
    net = toys.Net().eval()
    prune.l1_unstructured(net.stem, "weight", 0.5)
    net.layer1.register_full_backward_hook(lambda *_: None)
    net.lock, net.layer2.batches = threading.Lock(), (batch for batch in [])
    net.history = [net(toys.preprocess(PHOTO)[None]).sum()]
    assert_same_logits(SplitModel(net, preprocess=toys.preprocess), net)
    assert bridge.channel_relevance(net, PHOTO, toys.preprocess)["layer1"].any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_models_that_cannot_run_are_refused_by_name():
    for model, cause in (
        (torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))), "TorchScript"),
        (toys.Net().to("meta"), "meta device"),
        (HeadFirst(lambda z: z.view(1, 2)), "batch of any size"),
        (lambda batch: batch, "KERAS_BACKEND=torch"),
    ):
        with pytest.raises(ValueError, match=cause):
            SplitModel(model, preprocess=toys.preprocess)


@pytest.mark.parametrize("ending", [lambda z: z.squeeze(), lambda z: z.squeeze().softmax(1)])
def test_a_bare_squeeze_keeps_a_batch_of_one(ending):
    model = HeadFirst(ending)
    found = bridge.extract_features(model, [PHOTO] * 3, toys.preprocess, batch_size=2).features
    np.testing.assert_allclose(found[2], found[0], atol=1e-6)


def test_the_view_undoes_normalisation():
    classifier = SplitModel(toys.classifier)
    np.testing.assert_array_equal(
        classifier.preprocessing.view(toys.preprocess(PHOTO).numpy()), PHOTO.resize((32, 32))
    )


def test_an_encoder_loads_without_a_bar_of_its_own(encoder, capfd):
    load_encoder(encoder)
    assert capfd.readouterr() == ("", "")


def test_siglip_embeds_a_batch_as_transformers_does(encoder):
    import transformers

    model, theirs = load_encoder(encoder), transformers.AutoModel.from_pretrained(encoder[3:])
    batch = torch.stack([model.preprocess(PHOTO.rotate(angle)) for angle in (0, 40, 90)])
    torch.testing.assert_close(model.images(batch), theirs.vision_model(batch).pooler_output)


def test_pooling_tokens_is_the_encoders_own_head(encoder):
    model = load_encoder(encoder)
    batch = model.preprocess(PHOTO)[None]
    tokens, weights = model.pooling.tokens(batch)[0], torch.ones(2, 16)
    weights[1, 5:] = 0
    expected = model.images(batch)[0], model.module.vision_model.head(tokens[None, :5])[0]
    torch.testing.assert_close(model.pooling.pool(tokens, weights), torch.stack(expected))


def test_naflex_agrees_with_its_own_processor_and_reads_lower_case(tmp_path, monkeypatch):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    text = sizes | {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    vision = sizes | {"num_patches": 16, "patch_size": 12}
    whole = transformers.Siglip2Model(
        transformers.Siglip2Config(text_config=text, vision_config=vision)
    )
    whole.save_pretrained(tmp_path)
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda _: toys.tiny_tokenizer()
    )
    model = load_encoder(f"hf:{tmp_path}")
    inputs = transformers.Siglip2ImageProcessor(patch_size=12, max_num_patches=16)(
        PHOTO, return_tensors="pt"
    )
    expected = whole.eval().get_image_features(**inputs).pooler_output.detach()
    batch = model.preprocess(PHOTO)[None]
    torch.testing.assert_close(model.images(batch).cpu(), expected, atol=1e-4, rtol=0)
    pooled = model.pooling.pool(model.pooling.tokens(batch)[0], torch.ones(1, 16))
    torch.testing.assert_close(pooled.cpu(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(*model.texts(["Red Fox", "red fox"]))


@pytest.fixture
def tiny_clip(tmp_path, request):
    import open_clip

    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    if getattr(request, "param", None) == "resnet":
        vision = {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4, "patch_size": None}
    text = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}
    (tmp_path / "Tiny.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "Tiny.json")
    model, _, preprocess = open_clip.create_model_and_transforms("Tiny")
    torch.save(model.state_dict(), tmp_path / "tiny.pt")
    return f"open_clip:Tiny:{tmp_path / 'tiny.pt'}", model.eval(), preprocess


def test_open_clip_fits_and_describes_with_its_own_preprocessing(tiny_clip, run, photos):
    spec, model, preprocess = tiny_clip
    encoder = load_encoder(spec)
    with torch.no_grad():
        expected = model.encode_image(preprocess(PHOTO)[None])
    torch.testing.assert_close(encoder.images(encoder.preprocess(PHOTO)[None]).cpu(), expected)
    other = coe.Run(run.workdir, toys.classifier, encoder=spec, class_names=toys.CLASSES)
    assert other.fit(photos, toys.CONCEPTS).metrics["exactness"]["exact"]
    other.atlas()
    entry = other.explain(photos / "red" / "000.png").chain.nodes[0].entry
    assert sum(map(len, entry.kinds)) == len(entry.patch_atoms) > 0


@pytest.mark.parametrize("tiny_clip", ["vit", "resnet"], indirect=True)
def test_an_image_tower_is_a_zero_shot_classifier(tiny_clip, run, photos, encoder):
    import open_clip

    spec, model, preprocess = tiny_clip
    tower = coe.Run(run.workdir, spec, encoder=encoder, class_names=toys.CLASSES)
    photo = photos / "red" / "000.png"
    texts = open_clip.get_tokenizer("Tiny")([f"a photo of a {name}." for name in toys.CLASSES])
    with torch.no_grad():
        expected, _ = model.get_logits(preprocess(open_photo(photo))[None], texts)
    logits = model_of(tower).classifier.logits(tower.features(photo)[1])
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    atlas = tower.atlas(photos)
    assert atlas.summary()["ranking"] == "relevance"
    last = atlas.layers[-1]  # of whose random channels many are never relevant
    assert any(atlas.patches(last.name, channel) for channel in range(last.channels))


def test_openai_weights_get_quick_gelu(monkeypatch):
    import open_clip

    def capture(*arguments, **options):
        raise LookupError(arguments, options["force_quick_gelu"])

    monkeypatch.setattr(open_clip, "create_model_and_transforms", capture)
    with pytest.raises(LookupError, match=r"'ViT-L-14', 'openai'\), True"):
        load_encoder("open_clip:ViT-L-14:openai")
    with pytest.raises(ValueError, match="names no weights"):
        load_encoder("open_clip:ViT-L-14")


@pytest.mark.pretrained
def test_siglip_reproduces_the_published_arrays(data, cifar):
    model = load_encoder(DEFAULT_ENCODER)
    paths = {photo.path.name: photo.path for photo in list_photos(data / "cifar100" / "test")}
    files = [paths[name.split("/")[-1]] for name in cifar["test_files"][:2]]
    images = model.images(torch.stack([model.preprocess(open_photo(path)) for path in files]))
    texts = model.texts(cifar["concepts"][:2].tolist())
    np.testing.assert_allclose(images.cpu(), cifar["test_image_embeddings"][:2], atol=0.02)
    np.testing.assert_allclose(texts.cpu(), cifar["text_embeddings"][:2], atol=0.02)


@pytest.mark.pretrained
def test_resnet_knows_the_demos_coffee():
    from skimage.data import coffee

    classifier = SplitModel("timm:resnet18.a1_in1k")
    batch = torch.tensor(classifier.preprocessing(toys.Image.fromarray(coffee())))[None]
    assert classifier.aliases[classifier.logits(batch).argmax()] == ["espresso", "n07920052"]
