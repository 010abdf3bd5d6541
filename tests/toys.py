"""Small models and photos, made on the spot."""

import numpy as np
import torch
from coe_experiments.language.entailment import Entailment
from PIL import Image
from torch import nn

CLASSES = ["red", "green", "blue"]
CONCEPTS = [f"word{i}" for i in range(10)]


def preprocess(image):
    pixels = np.asarray(image.resize((32, 32)), np.float32) / 255
    return torch.from_numpy(pixels).permute(2, 0, 1) * 2 - 1


class Block(nn.Module):
    """A residual block of no library's class, with in-place operations."""

    def __init__(self, width, out):
        super().__init__()
        self.conv = nn.Conv2d(width, out, 3, 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(out)
        self.shortcut = nn.Conv2d(width, out, 1, 2, bias=False)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += self.shortcut(x)
        return y.relu_()


class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, 2, 1, bias=False)
        self.layer1, self.layer2 = Block(4, 6), Block(6, 8)
        self.fc = nn.Linear(8, classes)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.stem(x).relu())).mean(dim=(2, 3)))


def photo(label, seed):
    random = np.random.default_rng([label, seed])
    pixels = random.integers(0, 110, (12, 12, 3))
    top, left = random.integers(0, 5, 2)
    pixels[top : top + 7, left : left + 7, label] += random.integers(90, 145)
    return Image.fromarray(pixels.astype(np.uint8)).resize((48, 48))


def write_photos(folder, count=8, start=0):
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for seed in range(start, start + count):
            photo(label, seed).save(folder / name / f"{seed:03}.png")
    return folder


def classifier():
    """A `Net` whose head is solved to tell the three colours apart, and its preprocessing."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        net = Net().eval()
        batch = torch.stack([preprocess(photo(i % 3, 1000 + i)) for i in range(60)])
        head, net.fc = net.fc, nn.Identity()
        features = net(batch).double()
        centred, wanted = features - features.mean(0), torch.eye(3).repeat(20, 1).double() * 6 - 2
        weight = torch.linalg.solve(centred.T @ centred + 1e-4 * torch.eye(8), centred.T @ wanted)
        head.weight.copy_(weight.T.round(decimals=2))
        head.bias.copy_(-(features.mean(0) @ weight).round(decimals=2))
        net.fc = head
    return net, preprocess


def tiny_tokenizer():
    import string

    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    letters = ["[PAD]", "[UNK]", *string.ascii_lowercase, *string.digits, " "]
    model = models.BPE({letter: i for i, letter in enumerate(letters)}, [], unk_token="[UNK]")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), pad_token="[PAD]")


def save_tiny_siglip(folder, seed=0):
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

    torch.manual_seed(seed)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = {**sizes, "vocab_size": 40, "max_position_embeddings": 24}
    text |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = SiglipConfig(
        text_config=text, vision_config={**sizes, "image_size": 32, "patch_size": 8}
    )
    SiglipModel(config).save_pretrained(folder)
    SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def entailment_of(pairs):
    """Shortlists everything, and finds exactly the given (premise, hypothesis) pairs."""
    return Entailment(
        lambda texts: np.ones((len(texts), 1)), lambda asked: [pair in pairs for pair in asked]
    )


def trained_on(folder, net=None):
    """The toy `Net` with a head that is trained on these class folders."""
    from sklearn.linear_model import LogisticRegression

    import bridge

    net = net or classifier()[0]
    found = bridge.extract_features(net, folder, preprocess)
    mean, spread = found.features.mean(0), found.features.std(0) + 1e-3
    labels = [name.split("/")[0] for name in found.names]
    head = LogisticRegression().fit((found.features - mean) / spread, labels)
    weight = torch.tensor(head.coef_ / spread, dtype=torch.float32)
    net.fc = nn.Linear(*weight.T.shape)
    net.fc.load_state_dict(
        {"weight": weight, "bias": torch.tensor(head.intercept_) - weight @ torch.tensor(mean)}
    )
    return net
