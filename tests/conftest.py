import functools
import gc
import hashlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent

# The models are tiny and the tests run side by side, so torch's threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Half of the tests' time would go to optimising programs that then run for a millisecond. CI runs
# the core's tests once more with this variable set to 0, and so as users' programs are compiled.
if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1":
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it has dropped
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile the package again
gc.set_threshold(100_000)  # with torch and JAX loaded, each full collection takes half a second
os.environ["SE_OFFLINE"] = os.environ["SE_AVOID_STATS"] = "true"  # Selenium fetches nothing


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("COE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the research data is absent; set COE_DATA")
    return folder


@pytest.fixture(scope="session")
def cifar(data):
    return dict(np.load(data / "cifar100" / "arrays.npz"))


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Tests and the commands that they start share compilations, outside the home folder."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared / "xla"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session", autouse=True)
def user_cache(tmp_path_factory):
    """Ours goes outside the home folder too, and downloaded models stay where they are."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user"))


@pytest.fixture(scope="session", autouse=True)
def one_siglip():
    """A worker loads and fingerprints the real encoder once, and encodes each picture once."""
    from coe_experiments.workdir import models
    from coe_experiments.workdir.settings import DEFAULT_ENCODER

    load = models.load_encoder

    @functools.cache
    def siglip():
        encoder, known = load(DEFAULT_ENCODER), {}
        encode = encoder.image_tokens

        def image_tokens(batch):
            keys = [hashlib.sha256(np.ascontiguousarray(one)).digest() for one in batch]
            if new := [row for row, key in enumerate(keys) if key not in known]:
                known.update(zip((keys[row] for row in new), encode(batch[new]), strict=True))
            return np.stack([known[key] for key in keys])

        encoder.image_tokens = image_tokens
        return encoder

    models.load_encoder = lambda spec: siglip() if spec == DEFAULT_ENCODER else load(spec)
    models.encoder_keys = functools.cache(models.encoder_keys)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from tests.toys import save_tiny_siglip

    return f"hf:{save_tiny_siglip(tmp_path_factory.mktemp('siglip'))}"


@pytest.fixture
def photos(tmp_path):
    from tests.toys import write_photos

    return write_photos(tmp_path / "photos")


@pytest.fixture
def run(tmp_path, encoder, monkeypatch):
    """A run on toy models, with stand-ins for the two steps that need pretrained text models."""
    import coe_experiments as coe
    from coe_experiments.language import entailment
    from coe_experiments.language.local.captioner import CaptionModel

    from tests import toys

    monkeypatch.setattr(entailment, "pretrained_entailment", lambda _: toys.entailment_of([]))
    monkeypatch.setattr(CaptionModel, "_write", lambda self, picture: "A coloured square.")
    return coe.Run(tmp_path / "run", toys.classifier, encoder=encoder, class_names=toys.CLASSES)


@pytest.fixture
def server(monkeypatch):
    from tests.loopback import KEY, Server

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Server() as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)  # which entitles it to that key
        yield running


@pytest.fixture
def no_bgr_check(monkeypatch):
    """The toy classes are colours, so any other order of them also looks like a model of BGR."""
    from coe_experiments.pipelines.intake import guesses

    best_of = guesses.FirstSample._best_of

    def without_exchange(self, reading, options):
        return best_of(self, reading, [one for one in options if one != guesses._EXCHANGED])

    monkeypatch.setattr(guesses.FirstSample, "_best_of", without_exchange)
