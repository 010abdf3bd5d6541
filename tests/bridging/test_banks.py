import gzip
import json

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments.inputs.annotations import read_annotations, read_validity
from coe_experiments.inputs.banks.attributes import awa_bank, cub_bank, read_certainty
from coe_experiments.inputs.banks.bank import Bank, distinct
from coe_experiments.inputs.banks.conceptnet import conceptnet_bank, read_edges
from coe_experiments.inputs.classes import Classes
from coe_experiments.inputs.lists import read_classes, read_concepts
from coe_experiments.language.endpoint.client import Client
from coe_experiments.language.local.pixels import MEASURED
from coe_experiments.language.vocabulary.words import SPECIALIST_TOPICS, entries
from coe_experiments.pipelines.concepts.generated_bank import proposed_concepts, rated_bank
from coe_experiments.workdir.cache import Cache

from tests import toys
from tests.loopback import completion, data_of, failure, kind_of


def by_stem(texts):
    """Texts are alike exactly when their first four letters are."""
    stems = sorted({text[:4] for text in texts})
    return np.eye(len(stems))[[stems.index(text[:4]) for text in texts]]


def dump(path, *edges):
    lines = [f"/a/x\t/r/{r}\t/c/{a}\t/c/{b}\t{json.dumps({'weight': w})}\n" for r, a, b, w in edges]
    path.write_bytes(gzip.compress("".join(lines).encode()))
    return path


def test_conceptnet_filters(tmp_path):
    path = dump(
        tmp_path / "a.csv.gz",
        ("HasA", "en/sea_lion/n", "en/a_flipper", 5),
        ("AtLocation", "en/theatre", "en/sea_lion", 4),
        ("HasA", "en/sea_lion", "en/flippers", 3),  # too like a stronger one
        ("RelatedTo", "en/sea_lion", "en/sea_lions", 9),  # too like the class
        ("IsA", "en/sea_lion", "en/marine_mammal", 9),  # too long
        ("Antonym", "en/sea_lion", "en/fish", 9),
        ("NotDesires", "en/sea_lion", "en/orca", 9),
        ("Synonym", "en/sea_lion", "fr/otarie", 9),
        *(("RelatedTo", "en/cat", f"en/w{i:02}x", i) for i in range(1, 13)),
    )
    bank = conceptnet_bank(path, ["Sea Lion", "cat"], by_stem)
    assert bank.concepts == ["flipper", "theatre", *(f"w{i:02}x" for i in range(3, 13))]
    bank.write(tmp_path)
    table = read_validity(
        tmp_path / "bank" / "validity.csv",
        Classes.named(["sea lion", "cat"]),
        ["marine mammal", "fish", "w01x"],
    )
    assert table.valid.tolist() == [[True, False, False], [False, False, True]]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="not a whole ConceptNet dump"):
        conceptnet_bank(path, ["cat"], by_stem)


def test_real_conceptnet_rows(data):
    edges = list(read_edges(data / "conceptnet" / "assertions.csv", ["test"]))
    assert len(edges) > 20 and all("/" not in edge.concept for edge in edges)
    assert not {"Antonym", "ExternalURL"} & {edge.relation for edge in edges}


def test_a_dropped_concept_does_not_drop_others():
    angles = {"class": 2.0, "a": 0.0, "b": 0.5, "c": 1.0}

    def embed(texts):
        return np.array([[np.cos(angles[text]), np.sin(angles[text])] for text in texts])

    assert distinct(["a", "b", "c", "a"], ["class"], embed) == ["a", "c"]


@pytest.mark.parametrize(
    ("make", "folder", "name", "least"),
    [(awa_bank, "awa", "awa2", 0), (cub_bank, "cub", "cub", 50)],
)
def test_attribute_banks_are_the_papers(data, tmp_path, make, folder, name, least):
    bank = make(data / folder)
    assert bank.concepts == read_concepts(data / "banks" / f"{name}_annotations.txt")
    bank.write(tmp_path)
    classes = Classes.named(read_classes(data / "banks" / f"{name}.classes.txt"))
    ours = read_validity(tmp_path / "bank" / "validity.csv", classes, bank.concepts)
    theirs = read_validity(
        data / "banks" / f"{name}_annotations.valid.csv", classes, bank.concepts, least
    )
    np.testing.assert_array_equal(ours.valid, theirs.valid)


def test_cub_per_image_files(tmp_path):
    root = tmp_path / "CUB"
    (root / "attributes").mkdir(parents=True)
    files = {
        "../attributes.txt": "1 has_wing_color::blue\n2 has_size::small\n3 has_size::large\n",
        "classes.txt": "1 001.Jay\n2 002.Wren\n3 003.Gull\n",
        "images.txt": "1 001.Jay/a.jpg\n2 002.Wren/b.jpg\n3 003.Gull/c.jpg\n",
        "train_test_split.txt": "1 1\n2 0\n3 1\n",
        "attributes/class_attribute_labels_continuous.txt": "90 10 0\n0 50 0\n0 0 49\n",
        "attributes/image_attribute_labels.txt": "1 1 1 4 2.5\n1 2 0 3 1.0\n2 2 1 2 0  1.509\n",
    }
    for name, text in files.items():
        (root / name).write_text(text)
    bank = cub_bank(root)
    bank.write(tmp_path)
    assert bank.concepts[0] == "wing color is blue"
    assert read_annotations(tmp_path / "bank" / "certainty.csv").rows["001.Jay/a.jpg"] == [
        4,
        -3,
        -1,
    ]
    assert read_annotations(tmp_path / "bank" / "annotations.csv").rows["002.Wren/b.jpg"] == [
        0,
        1,
        0,
    ]
    assert bank.tables["test.csv"] == [["image"], ["002.Wren/b.jpg"]]
    with pytest.raises(ValueError, match="image or attribute"):
        read_certainty(root / "attributes" / "image_attribute_labels.txt", 1, 3)


def test_generated_bank_is_marked_and_resumes(tmp_path, server):
    def answer(body, position):
        data = data_of(body)
        if kind_of(body) == "Proposals":
            return completion(json.dumps({"concepts": [f"{data['class'][::-1]} Bit", "x" * 40]}))
        rows = [
            {"number": c["number"], "rating": 0.9 if data["class"][::-1] in c["concept"] else 0.2}
            for c in data["concepts"]
        ]
        return failure(500) if position == 2 else completion(json.dumps({"ratings": rows}))

    def make():
        client = Client(coe.Endpoint("m", server.url, retries=0), Cache(tmp_path))
        return rated_bank(
            client, ["cat", "dog"], proposed_concepts(client, ["cat", "dog"], by_stem)
        )

    server.fault = answer
    with pytest.raises(coe.BackendError, match="1 of 2 ratings failed"):
        make()
    bank = make()
    bank.write(tmp_path)
    assert bank.concepts == ["god bit", "tac bit"] and len(server.requests) == 5
    assert "model-labelled by m" in (tmp_path / "bank" / "validity.csv").read_text()
    table = read_validity(
        tmp_path / "bank" / "validity.csv", Classes.named(["cat", "dog"]), bank.concepts
    )
    assert table.valid.tolist() == [[False, True], [True, False]]
    run = coe.Run(tmp_path / "other", class_names=["cat", "dog"])
    rated, _ = run.make_bank("llm", endpoint=coe.Endpoint("m", server.url), concepts=["tac tail"])
    assert [row[:3] for row in rated.tables["validity.csv"][1:]] == [
        ["cat", "tac tail", 0.9],
        ["dog", "tac tail", 0],
    ]


def test_formulas_stay_text_in_spreadsheets_and_read_back(tmp_path):
    names = ["=1+1", "-ish", "@home", "'=quoted", "'tis", 'a, "b"']
    (path,) = Bank(names, "test").write(tmp_path)
    assert not any(line[0] in "=+-@" for line in path.read_text().splitlines())
    assert read_concepts(path) == names


def test_an_encoder_at_chance_names_no_concept_node_or_finding(run, photos):
    assert all(name.startswith("pattern ") for name in run.fit(photos).concept_names)
    channels = run.atlas(photos, layers=["layer2"]).describe()
    said = {meaning.atom for channel in channels for meaning in channel.meanings}
    chain = run.explain(photos / "red" / "000.png").chain
    assert set(filter(None, chain.here)) <= set(MEASURED)
    # A channel's name is tested by itself, but is never a specialist's finding.
    findings = {e.text for e in entries() if e.topic in SPECIALIST_TOPICS and e.kind != "scene"}
    assert said & set(MEASURED) and not said & findings


def test_fit_needs_no_concepts(tmp_path, photos, encoder):
    given = {"encoder": encoder, "class_names": toys.CLASSES, "trust_encoder": True}
    fit = coe.Run(tmp_path / "run", toys.classifier, **given).fit(photos)
    assert fit.metrics["exactness"]["exact"] and len(fit.concept_names) == 100
    assert set(fit.concept_names) < {entry.text for entry in entries()} - {"red"}
