"""Fitting on places, concept maps, and the reasons and evidence that come of them."""

import json

import coe_experiments as coe
import numpy as np
import pytest
import timm
import torch
from coe_experiments.evaluation.controls import run_controls
from coe_experiments.language.vocabulary import embeddings, words
from coe_experiments.pipelines.concepts.fitting import fit_data
from coe_experiments.pipelines.concepts.from_arrays import array_data
from coe_experiments.pipelines.concepts.reasons import Reason, Reasons
from coe_experiments.reports.fit import shown_concepts
from coe_experiments.workdir.settings import FitInputs, FitOptions
from PIL import Image, ImageDraw

from bridge.encoders import hf
from bridge.models.cells import find_cells
from bridge.models.split import SplitModel
from tests import toys
from tests.toys import trained_on

SHAPES = {"red disc": (230, 20, 20), "green disc": (20, 200, 20), "blue disc": (30, 30, 230)}


@pytest.mark.parametrize(
    ("name", "pooled"),
    [
        ("test_resnet", True),
        ("test_convnext", True),
        ("test_efficientnet", True),
        ("test_vit", False),
    ],
)
def test_places_average_to_the_features(name, pooled):
    torch.manual_seed(0)
    classifier = SplitModel(timm.create_model(name, num_classes=3))
    reader = find_cells(classifier)
    assert (reader is not None) == pooled
    if pooled:
        features, places = reader(classifier.sample)
        torch.testing.assert_close(features, classifier.features(classifier.sample))
        torch.testing.assert_close(places.mean(dim=(1, 2)), features, atol=1e-5, rtol=1e-3)
        assert places.shape[1:3] == (5, 5) and places.std(dim=(1, 2)).max() > 0


def test_a_gates_average_is_not_taken_for_the_heads():
    class Gated(toys.Net):
        def forward(self, x):
            y = self.layer2(self.layer1(self.stem(x)))
            return self.fc((y * y.mean(dim=(2, 3), keepdim=True).sigmoid()).amax(dim=(2, 3)))

    assert find_cells(SplitModel(Gated(), preprocess=toys.preprocess)) is None


def test_maps_average_to_the_scores(run, photos):
    fit = run.fit(photos, toys.CONCEPTS)
    maps, (_, (features,)) = (
        run.concept_maps(photos / "red/000.png"),
        run.features(photos / "red/000.png"),
    )
    assert (maps.shape, maps.method, fit.settings["places"]) == ((10, 4, 4), "exact", True)
    np.testing.assert_allclose(maps.mean(axis=(1, 2)), fit.cbm.concepts(features), atol=1e-3)
    np.testing.assert_allclose(
        run.concept_maps(photos / "red/000.png", ["word3"]), maps[3:4], atol=1e-4
    )
    assert fit.metrics["exactness"]["exact"]


def test_a_class_token_models_maps_are_relevance(tmp_path, encoder, photos):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=3)
    run = coe.Run(tmp_path / "run", model, encoder=encoder, class_names=toys.CLASSES)
    fit = run.fit(photos, toys.CONCEPTS[:4])
    maps = run.concept_maps(photos / "red/000.png")
    assert (maps.shape, maps.method, fit.settings["places"]) == ((4, 10, 10), "relevance", False)
    assert abs(np.corrcoef(maps.reshape(4, -1))[0, 1:]).max() < 0.999


def test_a_power_means_whole_photos(run, photos):
    assert run.fit(photos, toys.CONCEPTS).settings["targets"] == "exponential"
    for options in ({"power": 3}, {"preset": "paper"}):
        settings = run.fit(**options).settings
        assert (settings["targets"], settings["grid"]) == ("power", None)
    assert settings["power"] == 5
    with pytest.raises(ValueError, match="not for places"):
        run.fit(places=True)


def sees_colours():
    """The toy net, whose random features hardly show green. Its first three now each fire on one
    colour, and on nothing else. And it pads with a photo's own edge, so no corner stands out.
    """
    net = toys.classifier()[0]
    with torch.no_grad():
        net.stem.weight[:3] = (1.5 * torch.eye(3) - 0.5)[..., None, None] / 9
        for block in (net.layer1, net.layer2):
            block.conv.weight[:3], block.shortcut.weight[:3] = 0, 0
            block.conv.weight[range(3), range(3)] = 1 / 9
    for convolution in (net.stem, net.layer1.conv, net.layer2.conv):
        convolution.padding_mode = "replicate"
    return net


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    """Coloured discs at random places, with the real encoder and no bank."""
    root, random = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    for index in range(36):
        name, (x, y) = toys.CLASSES[index % 3], random.integers(0, 110, 2)
        picture = Image.new("RGB", (224, 224), (int(random.integers(40, 70)),) * 3)
        ImageDraw.Draw(picture).ellipse((x, y, x + 112, y + 112), list(SHAPES.values())[index % 3])
        (root / "photos" / f"kind {index % 3}").mkdir(parents=True, exist_ok=True)
        picture.save(root / "photos" / f"kind {index % 3}" / f"{name}-{x}-{y}.png")
    embedded, texts = [], hf.TransformersEncoder.texts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            hf.TransformersEncoder, "texts", lambda e, t: embedded.extend(t) or texts(e, t)
        )
        model = trained_on(root / "photos", sees_colours())  # whose classes' names say nothing
        run = coe.Run(root / "run", model, preprocess=toys.preprocess, trust_encoder=True)
        return run, run.fit(root / "photos"), root / "photos", embedded


@pytest.mark.pretrained
def test_the_built_in_bank_is_true_of_the_photos(discs):
    run, fit, photos, embedded = discs
    assert len(embedded) < 20  # the vocabulary came with the package
    misses = []
    for index, colour in enumerate(toys.CLASSES):
        reasons = [reason.concept for reason in fit.reasons(index) if reason.value > 0]
        others = set(toys.CLASSES) - {colour}
        assert any(colour in text for text in reasons)
        assert not others & {word for text in reasons for word in text.split()}
        word = next(text for text in reasons if colour in text)
        evidence = fit.evidence(word)
        assert evidence.reliable and evidence.interval[0] > 0.5
        assert np.mean([colour in example.name for example in evidence.highest]) >= 0.75
        assert not any(colour in example.name for example in evidence.lowest)
        for best in evidence.highest:
            x, y = (int(part) + 56 for part in best.name[:-4].split("-")[1:])
            peak = np.array(np.unravel_index(best.map.argmax(), best.map.shape)) * 56 + 14
            misses.append(np.hypot(*(peak - (y, x))))
    # A disc's radius is 56 pixels, and a cell of the toy model sees 52 to each side.
    assert max(misses) < 56 + 52 and np.median(misses) < 65
    coe.write_report(fit, run.workdir)
    pages = [page.read_text() for page in run.workdir.glob("site/concept-*.html")]
    assert [page.count('class="shot"') for page in pages] == [6] * len(shown_concepts(fit))
    explanation = run.explain(next(photos.glob("*/blue*")), chain=False)
    assert "blue" in explanation.text and explanation.reasons.terms[0].seen


@pytest.mark.pretrained
def test_a_word_that_is_not_in_the_photos_is_no_reason(discs):
    run, _, photos, _ = discs
    fit = run.fit(photos, [*SHAPES, "strawberry jam sandwich", "tree frog", "blue whale"])
    assert [[r.concept for r in fit.reasons(k) if r.value > 0] for k in range(3)] == [
        [s] for s in SHAPES
    ]


def test_the_vocabulary_and_its_embeddings_agree():
    texts = [entry.text for entry in words.entries()]
    assert len(set(texts)) == len(texts) >= 3000
    assert embeddings._shipped().shape == (len(texts), 768)


def clustered():
    """Four classes with three concepts each, and four concepts that are noise."""
    random = np.random.default_rng(0)
    labels = np.arange(800) % 4
    features = np.kron(np.eye(4), np.ones(3))[labels] * 3 + random.normal(size=(800, 12))
    targets = np.hstack([features, random.normal(size=(800, 4))])
    return {
        "features": features,
        "targets": (targets - targets.mean(axis=0)) / targets.std(axis=0),
        "labels": labels,
        "head_weight": np.kron(np.eye(4), [3, 1.5, 1]),
    }


def test_reasons_add_up_and_name_absences_only_of_the_rival(tmp_path):
    arrays = clustered()
    fit = coe.Run(tmp_path).fit_arrays(arrays)
    assert fit.reliable.tolist() == [True] * 12 + [False] * 4
    assert np.count_nonzero(fit.summary.weight, axis=1).max() <= 10
    assert [reason.concept for reason in fit.reasons(2)][:3] == [
        "concept 6",
        "concept 7",
        "concept 8",
    ]
    for features in arrays["features"][:20]:
        logits = arrays["head_weight"] @ features
        best, last = logits.argmax(), logits.argmin()
        for against, margin in ((None, logits.max() - logits.mean()), (last, np.ptp(logits))):
            why = fit.why(features, against=against)
            total = sum(term.value for term in why.terms) + why.rest + why.offset + why.remainder
            assert total == pytest.approx(margin, abs=1e-3) == why.margin
            assert why.probability == pytest.approx(
                1 / np.exp(logits - logits[best]).sum(), abs=1e-4
            )
            rival = np.argsort(logits)[-2] if against is None else against
            absent = [int(term.concept.split()[1]) // 3 for term in why.terms if term.absent]
            assert set(absent) <= {rival}
    stored = coe.ConceptFit.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(stored.summary.weight, fit.summary.weight)
    assert stored.evidence("concept 0") == fit.evidence("concept 0")
    assert not fit.without("concept 6").summary.weight[:, 6].any()


def test_a_sparse_fit_reports_its_cost(tmp_path):
    fit = coe.Run(tmp_path).fit_arrays(clustered(), concepts_per_class=1)
    cost = json.loads((tmp_path / "metrics.json").read_text())["sparsity_cost"]
    assert np.count_nonzero(fit.cbm.class_weight) == 4 and fit.metrics["exactness"]["exact"]
    assert cost["r2"] < cost["dense_r2"]


def test_sentences_claim_no_more_than_the_terms():
    def text(*terms):
        return Reasons("wolf", 0.9, None, None, 4, list(terms), 0, 0, 0).text

    assert text(Reason("fur", 3)) == 'It says "wolf" (90%) mainly for "fur".'
    assert "most of the reason is unnamed" in text(Reason("fur", 1))
    unseen = text(Reason("snow", 3, seen=False))
    assert "no reason" in unseen and 'as if to "snow"' in unseen


def test_the_controls_tell_the_summary_from_a_description():
    data = array_data(clustered(), FitInputs())
    (table,) = run_controls(data, lambda changed: fit_data(changed, FitOptions())).tables
    kept, cues, within, _ = (
        (row["Summary"], row["Description of the photos"]) for row in table.rows
    )
    assert kept[0] < 0.6 and cues[0] >= 0.75 and cues[1] == 0 and within[0] > within[1]
