"""Nothing is computed twice, and nothing stale is served."""

import errno
import os
from collections import Counter

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.pipelines.concepts import fitting
from coe_experiments.workdir import extraction
from coe_experiments.workdir.cache import Cache

from bridge.encoders import base, hf
from bridge.models.split import SplitModel
from bridge.relevance.tracer import TorchTracer
from tests import toys
from tests.inside import model_of


@pytest.fixture
def work(monkeypatch):
    """Counts model loads, and the rows that go through each expensive step."""
    counts = Counter()

    def count(owner, name, label, rows=True):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            counts[label] += len(arguments[1]) if rows else 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(SplitModel, "__init__", "loads", rows=False)
    count(base.Encoder, "__init__", "loads", rows=False)
    count(fitting, "fit_data", "fits", rows=False)
    count(SplitModel, "read", "features")
    count(TorchTracer, "trace", "traces")
    for name in ("images", "texts"):
        count(hf.TransformersEncoder, name, name)
    count(hf.TokenPooling, "tokens", "tokens")
    return counts


@pytest.fixture
def named(run, tmp_path, encoder):
    """Opens the work folder afresh, with a model that goes by name and checkpoint."""
    import timm

    def save(seed):
        torch.manual_seed(seed)
        torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "w.pt")

    def reopen(**options):
        return coe.Run(
            run.workdir,
            "timm:test_resnet",
            checkpoint=tmp_path / "w.pt",
            preprocess="crop=1",  # so that no other is tried
            **{"encoder": encoder} | options,
        )

    save(0)
    reopen.save = save
    return reopen


def test_a_repeat_loads_and_computes_nothing(named, photos, work):
    (photos / "red" / "broken.jpg").write_bytes(b"oops")
    first = named().fit(photos, toys.CONCEPTS)
    explained = named().explain(photos / "red" / "000.png", judge=True)
    work.clear()
    again = coe.Run(named().workdir)
    assert again.fit().metrics == first.metrics
    assert again.explain(photos / "red" / "000.png", judge=True).to_json() == explained.to_json()
    assert not work


def test_only_new_photos_and_concepts_are_computed(run, photos, work):
    run.fit(photos, toys.CONCEPTS)
    run.atlas(photos)
    toys.write_photos(photos, count=1, start=50)
    (photos / "red" / "000.png").rename(photos / "red" / "renamed.png")
    work.clear()
    run.fit(photos, [*toys.CONCEPTS, "new"])
    assert work == {"features": 3, "tokens": 3, "texts": 1, "fits": 1}
    run.atlas(photos)
    assert work["traces"] == 3


def test_an_edited_photo_is_noticed_even_with_its_old_size_and_date(run, photos):
    path = photos / "red" / "edit.bmp"
    toys.photo(0, 70).save(path)
    before, status = run.features(path)[1], path.stat()
    toys.photo(2, 70).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.allclose(run.features(path)[1], before)


def test_changed_weights_encoder_or_setting_refit(named, photos, work, tmp_path):
    named().fit(photos, toys.CONCEPTS, power=5)
    once = work["features"]  # the 24 photos, and our own few that find the model's cells
    named().fit(power=3)
    assert (work["fits"], work["features"]) == (2, once) and once < 48
    named.save(1)
    with pytest.raises(ValueError, match="belongs to another model"):
        named().explain(photos / "red" / "000.png", chain=False)
    twice = 2 * once + 2  # that refusal came after trying the model on two pictures
    named().fit(power=3)
    # Loading an encoder tries it on one picture of our own.
    assert (work["fits"], work["features"], work["images"]) == (3, twice, 25)
    named(encoder=f"hf:{toys.save_tiny_siglip(tmp_path / 'other', seed=1)}").fit(power=3)
    assert (work["fits"], work["features"], work["images"]) == (4, twice, 50)


def test_changed_code_or_preprocessing_is_noticed(tmp_path, photos):
    module = toys.classifier()[0]

    def features(preprocess=toys.preprocess):
        return coe.Run(tmp_path / "run", module, preprocess=preprocess).features(photos)[1]

    original = features()
    assert not np.allclose(features(lambda image: toys.preprocess(image).flip(2)), original)
    module.stem.stride = (1, 1)
    assert not np.allclose(features(), original)


def test_shards_add_up_to_the_whole(run, photos, work):
    assert [run.extract(photos, toys.CONCEPTS, shard=(i, 5)) for i in range(5)] == [5, 5, 5, 5, 4]
    assert sum(run.survey(photos, shard=(i, 2)) for i in range(2)) == 24
    work.clear()
    run.fit()
    run.atlas()
    assert work == {"fits": 1, "texts": 4}  # which tell whether the shipped words fit the encoder


def test_a_full_disk_keeps_the_last_result(run, photos, monkeypatch):
    first = run.fit(photos, toys.CONCEPTS)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", full)
        run.fit(power=2)
    assert run.load_fit().metrics == first.metrics
    assert not list(run.workdir.rglob("*.partial"))


def test_store_sees_other_writers_and_survives_a_damaged_chunk(tmp_path):
    one, other = (Cache(tmp_path).arrays("rows") for _ in range(2))
    one.add(["a", "b", "c"], {"rows": np.arange(3)})
    other.add(["c", "d"], {"rows": np.array([2, 3])})
    (tmp_path / "cache/v1/rows/0.safetensors").write_bytes(b"cut")
    assert one.missing("abcde") == ["e"]
    assert one.read(["d", "a", "c", "a"], "rows").tolist() == [3, 0, 2, 0]


def test_a_photo_is_decoded_once_for_both_models(run, photos, monkeypatch):
    opened, original = [], extraction.open_photo
    monkeypatch.setattr(extraction, "open_photo", lambda *a: opened.append(a[0]) or original(*a))
    models = model_of(run).cached
    keys = models.extractor.identify(sorted(photos.glob("*/*.png")))
    stores = models.extractor.features_and_embeddings(models.classifier, models.encoder, keys)
    assert not any(store.missing(keys) for store in stores)
    assert sorted(Counter(opened).values()) == [1] * 23 + [2]  # one is tried before the models load
