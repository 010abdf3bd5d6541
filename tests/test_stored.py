"""Files as released versions wrote them. Add samples for a new version; never rewrite these."""

import json
import re
import shutil
import zipfile
from types import SimpleNamespace

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments import write_report
from coe_experiments.cues.checks import read_cue
from coe_experiments.evaluation.comparison import comparison
from coe_experiments.evaluation.ratings import agreement
from coe_experiments.evaluation.results import Results, ResultTable
from coe_experiments.inputs.annotations import validity_entries
from coe_experiments.inputs.banks.bank import Bank
from coe_experiments.inputs.lists import read_concepts
from coe_experiments.language.endpoint.client import Client
from coe_experiments.pipelines.chain.stored import StoredAtlas
from coe_experiments.pipelines.concepts.named import Decomposition
from coe_experiments.pipelines.folder import WorkFolder
from coe_experiments.reports.experiments import write_results
from coe_experiments.reports.site import update_site
from coe_experiments.workdir.cache import Cache
from coe_experiments.workdir.files import path_key
from coe_experiments.workdir.hashing import digest
from coe_experiments.workdir.models import LazyEncoder
from coe_experiments.workdir.settings import AtlasOptions

import bridge
import coe_jax
from tests import toys
from tests.commands.test_export import check_export, dead_links
from tests.conftest import ROOT

V1, V2, V3 = (ROOT / "tests" / "stored" / name for name in ("v1", "v2", "v3"))


def stored(name):
    return json.loads((V1 / name).read_text("utf-8"))


def test_model_and_metrics(tmp_path):
    fit = coe.Run(V1).load_fit()
    assert (fit.class_names, fit.concept_names[3]) == (["red", "green", "blue"], "word3")
    assert fit.metrics == stored("metrics.json")
    assert coe_jax.load(V1 / "model.npz").exactness(np.eye(8)).relative_difference < 1e-4
    assert "word3" in write_report(fit, tmp_path).read_text("utf-8")


def test_settings():
    remembered = WorkFolder(V1).remembered()
    assert remembered.concepts == ("word0", "word1", "word2", "word3")
    assert remembered.class_names == ("red", "green", "blue")
    assert remembered.atlas == AtlasOptions(layers=("layer2",))


def test_atlas():
    index = StoredAtlas.load(V1 / "atlas.json").index
    assert [(layer.name, layer.channels) for layer in index.layers] == [("layer2", 8)]
    assert len(index.top) == 8 and index.images[0].name == "blue/000.png"


def test_explanation():
    parts = Decomposition.from_json(stored("explanation.json")["decomposition"])
    total = sum(term.value for term in parts.terms) + parts.rest + parts.offset
    assert total == pytest.approx(parts.deviation, abs=1e-4)


def test_cache_keys_and_rows():
    texts, replies = Cache(V1).arrays("texts", "encoder"), Cache(V1).records("replies", "m", None)
    assert not texts.missing([digest("fur")])
    assert texts.read([digest("fur")], "rows").tolist() == [[1, 2, 3]]
    assert replies.get(digest("request", np.arange(3, dtype="u1"))) == '{"caption": "A cat."}'


def test_results_are_still_written_as_they_were(tmp_path):
    old = stored("results.json")
    old["tables"][0]["name"] = "comparison"
    tables = [ResultTable(**table) for table in old["tables"]]
    write_results(Results(old["title"], tables, []), tmp_path, "fits", {})
    assert old.items() <= json.loads((tmp_path / "fits" / "results.json").read_text()).items()


def test_bank_and_ratings():
    assert read_concepts(V1 / "bank" / "concepts.csv") == ["fur", "=tail"]
    assert list(validity_entries(V1 / "bank" / "validity.csv")) == [("red", "=tail", 0.9)]
    pairs, texts = agreement(V1 / "key.json", [V1 / "ratings.json"]).tables
    assert (pairs.rows[0]["Agreement with CPE"], texts.rows[0]["Total"]) == (1, 5)


@pytest.mark.parametrize(
    ("name", "read"),
    [("run.json", lambda path: WorkFolder(path.parent)), ("atlas.json", StoredAtlas.load)],
)
def test_a_later_version_is_refused_by_name(tmp_path, name, read):
    (tmp_path / name).write_text(json.dumps({**stored(name), "format_version": 99}))
    with pytest.raises(ValueError, match=f"{name} has format version 99"):
        read(tmp_path / name)


@pytest.fixture
def released(tmp_path, run):
    """Work folders that the releases wrote, as if they had written them here."""
    root, written_at = tmp_path / "released", "/data/example"
    for version in (V1, V2, V3):
        zipfile.ZipFile(version / "workdirs.zip").extractall(root)
    for path in [*root.glob("*/run.json"), *root.glob("*/atlas.json")]:
        if path.parent.name != "third":  # whose ledger would take that for an edit
            path.write_text(path.read_text().replace(written_at, str(root)))
    for name in ("encoder", "five"):  # a named model's record is filed under its path
        files = path_key(Cache(tmp_path), str(root / name))
        old, new = (digest(f"hf:{folder}/{name}", files) for folder in (written_at, root))
        for record in root.glob(f"*/cache/v1/models/{old}.json"):
            record.rename(record.with_stem(new))
    return root


def test_a_released_folder_opens_whole_and_pays_for_nothing_again(released, monkeypatch):
    expected = json.loads((released / "expected.json").read_text())
    monkeypatch.setattr(Client, "_send", lambda *_: pytest.fail("a paid reply was asked for again"))
    loaded = LazyEncoder.loaded
    monkeypatch.setattr(LazyEncoder, "loaded", property(lambda _: pytest.fail("it was loaded")))
    run = coe.Run(released / "run")
    assert run.load_fit().class_names == ["red", "blue"]
    endpoint = coe.Endpoint("m", expected["url"])
    described = run.atlas(backend=endpoint).described()
    assert [channel.patch_atoms for channel in described] == expected["endpoint"]["atoms"]
    # A narrative is asked for with other facts today. Descriptions and captions are not.
    monkeypatch.setattr(LazyEncoder, "loaded", loaded)  # it names the nodes in this photo
    steps = SimpleNamespace(name="own", narrate=lambda *_: "", choose=lambda _, n: [None] * len(n))
    backend = coe.CustomBackend(filter=steps, narrator=steps, base=endpoint)
    chain = run.explain(released / "photos/red/000.png", backend=backend, circuit="paper").chain
    old = expected["endpoint"]["chain"]
    assert chain.caption == old["caption"]
    assert chain.ablation._asdict() == pytest.approx(old["ablation"], abs=1e-4)
    for node, old_node in zip(chain.to_json()["nodes"], old["nodes"], strict=True):
        for key in ("layer", "channel", "weight", "cpe", "meanings"):
            assert node[key] == pytest.approx(old_node[key], abs=1e-5)
    assert "Out of date" not in (run.workdir / "report.html").read_text()

    # The replies themselves are found too, not only the atoms that were read from them.
    for atoms in run.workdir.glob("cache/v1/atoms-*"):
        shutil.rmtree(atoms)
    described = run.atlas(backend=endpoint).describe()
    assert [channel.patch_atoms for channel in described] == expected["endpoint"]["atoms"]

    refit = run.fit()
    assert (refit.settings["preset"], refit.class_names) == ("paper", ["red", "blue"])


@pytest.mark.parametrize("name", ["lettered", "reordered"])
def test_misnamed_classes_are_put_right_on_opening(released, name):
    labels = ["rose", "daisy", "tulip", "iris", "lily"]
    path = released / name / "model.npz"
    wrong = coe.ConceptFit.load(path)
    assert wrong.class_names != labels
    for _ in range(2):
        fit = coe.Run(released / name).load_fit()
        assert fit.class_names == coe.ConceptFit.load(path).class_names == labels
    np.testing.assert_array_equal(fit.importance, wrong.importance)
    old, new = (one.examples[0]["decomposition"]["class_name"] for one in (wrong, fit))
    assert labels.index(new) == wrong.class_names.index(old)
    explanation = coe.Run(released / name).explain(released / "flowers/iris/0.png", chain=False)
    assert explanation.prediction == labels[explanation_output(released)]
    assert explanation.label == "iris"


def explanation_output(released):
    found = bridge.extract_features(f"hf:{released / 'five'}", released / "flowers/iris/0.png")
    return (found.features[0] @ found.head_weight.T + found.head_bias).argmax()


@pytest.mark.usefixtures("no_bgr_check")
def test_classes_that_an_atlas_renamed_get_their_names_back(released):
    explanation = coe.Run(released / "renamed").explain(released / "photos/green/000.png")
    assert explanation.prediction == explanation.label == "green"


@pytest.mark.parametrize("name", ["run", "whole", "third"])
def test_a_released_folder_is_recognised_as_ours_and_exports(released, tmp_path, name):
    workdir = released / name
    before = {path for path in workdir.rglob("*") if path.is_file()}
    coe.export_site(workdir, tmp_path / "report.zip")
    assert "report.html" in check_export(tmp_path / "report.zip", "/data/example")
    assert {path for path in workdir.rglob("*") if path.is_file()} == before
    run = coe.Run(workdir)
    write_report(run.fit(None, ["a", "b", "c", "d"]), workdir)
    assert not [
        *workdir.glob("earlier"),
        *workdir.glob("site/**/earlier"),
        *workdir.rglob("*.damaged"),
    ]
    assert not list(workdir.glob("site/concept-word*"))


def pictures_in(page):
    return set(re.findall(r'<img src="(data:image/jpeg[^"]+)', page.read_text("utf-8")))


@pytest.mark.parametrize("name", ["run", "whole", "third"])
def test_a_released_site_is_drawn_anew_with_all_that_it_showed(released, name):
    workdir = released / name
    shutil.rmtree(released / "photos")  # so that the pictures can come only from the folder
    pages = [*workdir.glob("*.html"), *workdir.glob("[ef]*/**/*.html")]
    explained = {page: pictures_in(page) for page in workdir.glob("explanations/0*.html")}
    shots = (workdir / "report.html").read_text("utf-8").count('class="shot"')
    results = {path: path.read_bytes() for path in [*workdir.glob("*.json"), workdir / "model.npz"]}
    for _ in range(2):
        update_site(workdir)
        assert dead_links(workdir) == []
        assert not any("Out of date" in page.read_text("utf-8") for page in pages)
        for page, before in explained.items():
            # Pages of format version 2 and 3 also embed a smaller copy of the photo itself.
            assert before and len(before - pictures_in(page)) <= (name != "run")
        assert (workdir / "report.html").read_text("utf-8").count('class="shot"') >= shots
    assert results == {path: path.read_bytes() for path in results}
    if name != "run":
        (script,) = workdir.glob("site/patches-*/0.js")
        assert script.read_text().count("site/pictures/") == sum(
            map(len, StoredAtlas.load(workdir / "atlas.json").index.top)
        )


def test_the_third_release_keeps_its_settings_and_its_sweep(released):
    run = coe.Run(released / "third")
    assert run.folder.remembered().test_images == str(released / "years")
    assert run.load_fit().metrics == json.loads((run.workdir / "metrics.json").read_text())
    assert len(run.load_atlas().described()) == 8
    rows = comparison(run.workdir)[0].tables[0].rows
    assert [(row["seed"], row["status"]) for row in rows] == [(0, "done"), (1, "done")]

    # Its results record no digests, and still fall out of date.
    coe.Run(run.workdir, class_names=["Red", "Green", "Blue"]).extract()
    for name in ("audit.json", "metrics.json", "atlas.json", "explanations/000-4b3320b7.json"):
        assert "class names" in json.loads((run.workdir / name).read_text())["stale"]


def test_a_released_bank_may_have_been_edited(released):
    bank = released / "whole" / "bank"
    (bank / "concepts.csv").write_text("concept\nmy own\n")
    Bank(["new"], "test").write(released / "whole")
    assert read_concepts(bank / "earlier" / "concepts.csv") == ["my own"]
    assert (bank / "earlier" / "validity.csv").exists()


def test_a_released_atlas_opens_as_it_was_until_it_is_described_again(released, monkeypatch):
    expected = json.loads((released / "whole.json").read_text())
    monkeypatch.setattr(Client, "_send", lambda *_: pytest.fail("a paid reply was asked for again"))
    run = coe.Run(released / "whole")
    for atlas in (run.load_atlas(), run.atlas(), run.load_atlas()):
        assert [[c.patch_atoms, c.name, c.cpe] for c in atlas.described()] == expected["local"]
    assert "An earlier release chose" in coe.write_atlas(atlas, run.workdir).read_text("utf-8")

    assert (
        len(atlas.describe()) == len(expected["local"]) and atlas.summary()["describer"] == "local"
    )
    kept = json.loads((run.workdir / "earlier" / "atlas.json").read_text())["channels"]
    assert [[c["patch_atoms"], c["name"], c["cpe"]] for c in kept] == expected["local"]
    paid = run.atlas(backend=coe.Endpoint("m", expected["url"])).describe()
    assert [channel.patch_atoms for channel in paid] == expected["paid"]


def test_a_released_audit_opens_whole_and_no_repair_takes_its_word(released):
    workdir = released / "whole"
    old = json.loads((workdir / "audit.json").read_text())
    audit = coe.Audit.load(workdir / "audit.json")
    assert (audit.verdict, audit.outcome, audit.errors) == (
        old["verdict"],
        "suspect",
        old["errors"],
    )
    for finding, stored in zip(audit.findings, old["findings"], strict=True):
        assert (finding.name, finding.edit) == (stored["name"], stored["edit"])
    assert "An earlier release judged this" in coe.write_audit(audit, workdir).read_text("utf-8")


def test_a_released_audit_that_was_clear_with_undecided_findings_is_for_review(tmp_path):
    old, audit = json.loads((V3 / "audit.json").read_text()), coe.Audit.load(V3 / "audit.json")
    assert (old["outcome"], audit.outcome) == ("clear", "review")
    for finding, stored in zip(audit.findings, old["findings"], strict=True):
        assert stored.items() <= json.loads(json.dumps(finding.to_json())).items()
        assert read_cue(finding.edit).donors == stored["edit"]["donors"]
    assert "yours to judge" in coe.write_audit(audit, tmp_path).read_text("utf-8")


def test_released_decisions_are_applied_or_kept(run, tmp_path):
    audit = run.audit(toys.write_photos(tmp_path / "photos", 20), decisions=V3 / "decisions.json")
    assert {finding.class_name for finding in audit.suspects} == {"blue"}
    assert all(
        one.fair == (one.class_name != "blue") for one in audit.findings if one.fair is not None
    )
    for kept in audit.other_decisions:
        assert kept["class"] in toys.CLASSES and ("boxes" in kept or not kept["masks"])
