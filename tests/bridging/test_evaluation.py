import json
from types import SimpleNamespace

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.evaluation import (
    benchmark,
    bottlenecks,
    descriptions,
    entropies,
    judging,
    ratings,
    sweeps,
)
from coe_experiments.evaluation.chain_study import ChainStudy
from coe_experiments.evaluation.simulation import simulation_scores
from coe_experiments.inputs.annotations import Validity
from coe_experiments.inputs.classes import folder_classes
from coe_experiments.inputs.dataset import PhotoSet
from coe_experiments.inputs.labels import distinct_labels, readings
from coe_experiments.reports.experiments import write_results, write_study
from coe_experiments.workdir.cache import Cache
from coe_experiments.workdir.models import LazyEncoder
from coe_experiments.workdir.numbering import Numbering
from coe_experiments.workdir.settings import AtlasOptions
from sklearn.metrics import r2_score
from torch import nn

from bridge.protocols import Layer
from coe_jax.rivals import cbm_zero
from coe_jax.rivals.methods import Images, Task
from tests import toys
from tests.inside import model_of, taken_in


@pytest.fixture(scope="module")
def planted():
    """Four classes, each of which really is ten of the forty concepts."""
    random = np.random.default_rng(0)
    valid = np.arange(40) // 10 == np.arange(4)[:, None]
    labels = np.arange(260) % 4
    embeddings = np.float32(valid[labels] * 1.5 + random.normal(size=(260, 40)))
    images = Images(embeddings, embeddings, labels, None)
    task = Task(images.take(np.s_[:200]), np.eye(40), (np.float32(valid), np.zeros(4)))
    certainty = np.where(valid[labels[200:]], 4, -3)
    return benchmark.Benchmark(
        task, images.take(np.s_[200:]), Validity(valid, np.ones(4, bool)), certainty
    )


def test_every_method_finds_planted_concepts_and_the_control_does_not(planted, tmp_path):
    results = bottlenecks.compare_methods(planted)
    main, trust, local = ({row["Method"]: row for row in table.rows} for table in results.tables)
    for name in ("PCBM", "PCBM-h", "LaBo", "Label-free CBM", "CBM-zero", "coe-jax"):
        assert main[name]["Accuracy"] > 0.9 and main[name]["X-Factuality@10"] > 0.6, name
    control = "coe-jax, shuffled concepts"
    assert main[control]["Predictions kept"] == main["CBM-zero"]["Predictions kept"] == 1
    assert main[control]["X-Factuality@10"] < 0.5
    assert trust[control]["Median test R²"] < 0.05 < trust["coe-jax"]["Median test R²"]
    assert trust[control]["Stability"] < 0.5 < trust["coe-jax"]["Stability"]
    assert float(local["CBM-zero"]["present, definitely"].split()[0]) > 60
    text, page = write_results(results, tmp_path, "evaluation/methods", {})
    assert "| LaBo | " in text and page.read_text().count("image/png") == 2
    assert (
        json.loads((page.parent / "results.json").read_text())["tables"][0]["rows"][1]
        == main["PCBM"]
    )


def test_a_stronger_penalty_costs_r2(planted, tmp_path):
    power, penalty = sweeps.sweep_settings(
        Cache(tmp_path), benchmark.as_fit_data(planted), {}
    ).tables
    assert len(power.rows) == 6
    # The streamed fit is the one that the whole arrays give.
    whole = cbm_zero.search(planted.task, power=3)
    scores = whole.train(planted.task.train).scores(planted.test)
    r2 = r2_score(whole.targets(planted.test), scores, multioutput="raw_values")
    assert power.rows[4]["Median test R²"] == pytest.approx(np.median(r2), abs=2e-3)
    assert penalty.rows[0]["Median test R²"] > penalty.rows[-1]["Median test R²"]


def test_composition_by_hand():
    certainty = np.array([[4] * 5 + [-1] * 5 + [2] * 2, [-3] * 12])
    shares = bottlenecks.composition(np.tile(-np.arange(12), (2, 1)), certainty)
    assert shares["present, definitely"] == shares["not visible"] == "25.0 ± 25.0"
    assert (shares["absent, probably"], shares["present, guessing"]) == ("50.0 ± 50.0", "0.0 ± 0.0")


def test_the_black_box_is_trained_on_the_frozen_encoder(run, photos, tmp_path, encoder):
    toys.write_photos(photos, count=20)
    (tmp_path / "v.csv").write_text("class,concept\nred,word1\n")
    (tmp_path / "test.txt").write_text("red/000\nblue/001.png\ngreen/002\n")
    split = benchmark.split_photos(photos, None, tmp_path / "test.txt")
    reading = readings(folder_classes(split[0]), distinct_labels(split[0]))[0]
    dataset = PhotoSet.labelled(str(photos), *split, reading)
    inputs = benchmark.PhotoBenchmark(dataset, toys.CONCEPTS, tmp_path / "v.csv", mlp_hidden=32)
    model = model_of(coe.Run(run.workdir, encoder=encoder))
    data = benchmark.from_photos(inputs, model.extractor, model.encoder)
    train, (weight, bias) = data.task.train, data.task.head
    assert data.test.features.shape == (3, 32) and len(train.labels) == 57
    assert np.mean((train.features @ weight.T + bias).argmax(1) == train.labels) > 0.9
    other = f"hf:{toys.save_tiny_siglip(tmp_path / 'other', seed=1)}"
    swapped = benchmark.with_encoder(
        data, model.extractor, LazyEncoder(model.loader.cache, other)
    ).task.train
    assert swapped.features is train.features and not np.allclose(
        swapped.embeddings, train.embeddings
    )


def test_simulation_by_hand():
    words = {"a": np.array([1.0, 2, 3, 4]), "b": np.array([1.0, -1, -1, 1]) * 100}
    activations = np.stack([words["a"], words["a"] / words["a"].std() + words["b"] / 100], 1)
    (result,) = simulation_scores(
        {0: {"a": 1}, 1: {"a": 1, "b": 1}}, words, activations, Numbering([Layer("l", 2, 1, 1)])
    )
    assert result == pytest.approx({"correlation": 1, "control": 0.5**0.5}, abs=1e-6)


def test_seven_to_three():
    right = np.arange(100) >= 6
    assert [right[judging.seven_to_three(right, n)].tolist() for n in (10, 50)] == [
        [True] * 7 + [False] * 3,
        [True] * 14 + [False] * 6,
    ]


def test_atoms_predict_what_a_channel_was_built_to_detect(run, photos, tmp_path, encoder):
    def colour_detectors():
        """Channel c of the layer "1" fires where colour c exceeds the other two."""
        convolution = nn.Conv2d(3, 3, 1, bias=False)
        convolution.weight.data = (1.5 * torch.eye(3) - 0.5)[..., None, None]
        head = nn.Linear(3, 3, bias=False)
        head.weight.data = torch.eye(3)
        layers = convolution, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head
        return nn.Sequential(*layers), toys.preprocess

    run = coe.Run(run.workdir, colour_detectors, encoder=encoder, class_names=toys.CLASSES)
    model, probes, *_ = taken_in(run, toys.write_photos(photos, count=16))
    study = ChainStudy(model, probes, AtlasOptions(("1",)), coe.LocalBackend(), None)
    described = entropies.described_sample(study.atlas, None)
    for channel, colour in zip(described, toys.CLASSES, strict=True):
        colours = [meaning.atom for meaning in channel.meanings if meaning.atom in toys.CLASSES]
        assert colours[0] == colour
    test = taken_in(run, toys.write_photos(tmp_path / "test", count=6, start=100)).dataset
    results = study.descriptions(test)
    means = {row["Description"]: row["Mean"] for row in results.tables[0].rows}
    assert means["Atoms"] > 0.5 and means["Atoms: control"] < 0.1


def test_chain_experiments_from_atlas_to_ratings(run, photos, tmp_path, encoder):
    model, probes, *_ = taken_in(run, photos)
    chain_study = ChainStudy(model, probes, AtlasOptions(), coe.LocalBackend(), None)
    atlas = chain_study.atlas
    held_out = toys.write_photos(tmp_path / "test", count=4, start=100)
    for seed in (200, 201):
        toys.photo(2, seed).save(held_out / "red" / f"mislabelled{seed}.png")

    described = entropies.Described.of(atlas, None)
    assert {len(channel.patch_atoms) for channel in described.channels} == {15}
    overall, layers = entropies.compare_entropies({("toy", "relevance"): described}).tables
    assert overall.rows[0]["Padded"] == pytest.approx(np.mean([r["Padded"] for r in layers.rows]))

    cases = chain_study.cases(taken_in(run, held_out).dataset, 6)
    assert [case.prediction == case.label for case in cases] == [True] * 4 + [False] * 2
    scores = judging.judge_results(cases, "local").tables[0].rows[2]
    assert scores["Total"] == pytest.approx(np.mean([case.verdicts["CoE"].total for case in cases]))

    study = ratings.blinded_study(atlas, entropies.described_sample(atlas, None), cases, 5)
    pages = write_study(study, run.workdir)
    assert not any(
        word in page.read_text() for page in pages for word in ("filtering", "Single", "CPE")
    )
    answers = {}
    for name, item in study.key["items"].items():
        if "cpe" in item:
            answers[name] = 2 * (item["cpe"][0] > item["cpe"][1])
        else:
            answers |= {
                f"{name}.{c}": judging.METHODS.index(item["method"]) for c in ratings.CRITERIA
            }
    saved = tmp_path / "ratings.json"
    saved.write_text(
        json.dumps({"format_version": 1, "study": study.key["study"], "answers": answers})
    )
    pairs, texts = ratings.agreement(pages[0].parent / "key.json", [saved, saved]).tables
    assert pairs.rows[0]["Agreement with CPE"] == 1
    assert [row["Total"] for row in texts.rows] == [0, 3, 6]
    saved.write_text('{"study": "another"}')
    with pytest.raises(ValueError, match="not saved from"):
        ratings.agreement(pages[0].parent / "key.json", [saved])


def test_a_sparse_linear_description_finds_the_words_of_either_sign():
    random = np.random.default_rng(0)
    scores = random.normal(size=(200, 30)) + random.normal(size=(200, 1))
    activations = scores[:, :4] @ [[3], [2], [-2], [1]] + random.normal(size=(200, 1))
    images = [SimpleNamespace(probe=SimpleNamespace(image=row)) for row in range(200)]
    survey = SimpleNamespace(require=lambda *_: activations)
    scorer = SimpleNamespace(columns=range(30), of_photos=lambda _: scores)
    words = descriptions.Baselines(SimpleNamespace(images=images), survey, scorer).sparse_linear(0)
    assert {word for word, weight in words.items() if abs(weight) > 0.5} == {0, 1, 2, 3}
