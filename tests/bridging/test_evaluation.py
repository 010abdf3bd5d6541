import json

import numpy as np
import pytest

import bridge
from bridge.chain.building import AtlasBuilder, AtlasOptions
from bridge.chain.channels import Layer, Numbering
from bridge.evaluation import benchmark, bottlenecks, channels, judging, ratings
from bridge.evaluation.simulation import simulation_scores
from bridge.inputs.annotations import Validity
from bridge.inputs.folders import list_photos
from coe_jax.rivals.methods import Images, Task
from experiments.reports.evaluation import write_results, write_study
from tests import toys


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
    for name in ("PCBM", "PCBM-h", "LaBo", "Label-free CBM", "CBM-zero"):
        assert main[name]["Accuracy"] > 0.9 and main[name]["X-Factuality@10"] > 0.6, name
    control = "CBM-zero, shuffled concepts"
    assert main[control]["Predictions kept"] == main["CBM-zero"]["Predictions kept"] == 1
    assert main[control]["X-Factuality@10"] < 0.5
    assert trust[control]["Median test R²"] < 0.05 < trust["CBM-zero"]["Median test R²"]
    assert trust[control]["Stability"] < 0.5 < trust["CBM-zero"]["Stability"]
    assert float(local["CBM-zero"]["present, definitely"].split()[0]) > 60
    text, page = write_results(results, tmp_path)
    assert "| LaBo | " in text and page.read_text().count("image/png") == 2
    assert (
        json.loads((tmp_path / "results.json").read_text())["tables"][0]["rows"][1] == main["PCBM"]
    )


def test_a_stronger_penalty_costs_r2(planted):
    power, penalty = bottlenecks.sweep_settings(planted, {}).tables
    assert len(power.rows) == 6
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
    inputs = benchmark.PhotoBenchmark(
        photos, toys.CONCEPTS, tmp_path / "v.csv", test_list=tmp_path / "test.txt", mlp_hidden=32
    )
    data = benchmark.from_photos(run._space, inputs)
    train, (weight, bias) = data.task.train, data.task.head
    assert data.test.features.shape == (3, 32) and len(train.labels) == 57
    assert np.mean((train.features @ weight.T + bias).argmax(1) == train.labels) > 0.9
    other = f"hf:{toys.save_tiny_siglip(tmp_path / 'other', seed=1)}"
    swapped = benchmark.with_encoder(run._space, data, other).task.train
    assert swapped.features is train.features and not np.allclose(
        swapped.embeddings, train.embeddings
    )


def test_simulation_by_hand():
    words = {"a": np.array([1.0, 2, 3, 4]), "b": np.array([1.0, -1, -1, 1]) * 100}
    activations = np.stack([words["a"], words["a"] / words["a"].std() + words["b"] / 100], 1)
    (result,) = simulation_scores(
        {0: {"a": 1}, 1: {"a": 1, "b": 1}}, words, activations, Numbering([Layer("l", 2, 1, 1)])
    )
    assert result == pytest.approx({"correlation": 1, "control": 0.5**0.5})


def test_seven_to_three():
    right = np.arange(100) >= 6
    assert [right[judging.seven_to_three(right, n)].tolist() for n in (10, 50)] == [
        [True] * 7 + [False] * 3,
        [True] * 14 + [False] * 6,
    ]


def test_chain_experiments_from_atlas_to_ratings(run, photos, tmp_path):
    space, builder = run._space, AtlasBuilder(run._space)
    atlas = builder.descriptions(
        builder.build(list_photos(photos), AtlasOptions()), bridge.LocalBackend()
    )
    held_out = toys.write_photos(tmp_path / "test", count=4, start=100)
    for seed in (200, 201):
        toys.photo(2, seed).save(held_out / "red" / f"mislabelled{seed}.png")
    test, scorer = list_photos(held_out), atlas.language.scorer

    overall, layers = channels.compare_entropies({("toy", "relevance"): atlas}, None).tables
    assert overall.rows[0]["Padded"] == pytest.approx(np.mean([r["Padded"] for r in layers.rows]))
    rows = channels.compare_descriptions(atlas, scorer, test, None).tables[0].rows
    assert rows[4]["Mean"] > rows[5]["Mean"] + 0.2

    cases = judging.judged_cases(space, atlas, channels.single_labels(atlas, scorer), test, 6)
    assert [case.prediction == case.label for case in cases] == [True] * 4 + [False] * 2
    scores = judging.judge_results(cases, "local").tables[0].rows[2]
    assert scores["Total"] == pytest.approx(np.mean([case.verdicts["CoE"].total for case in cases]))

    study = ratings.blinded_study(atlas, channels.described_sample(atlas, None), cases, 5)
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
