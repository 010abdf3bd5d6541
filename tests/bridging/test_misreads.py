"""No result comes from a model that we know we misread, and what is assumed is shown."""

import dataclasses
import json

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.inputs.banks.bank import Bank
from coe_experiments.pipelines.concepts import fitting
from torch import nn

from tests import toys
from tests.commands.shell import command
from tests.core import problems


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.aux, self.ending = toys.classifier()[0], nn.Linear(8, 3), ending
        self.fc, self.net.fc = self.net.fc, nn.Identity()

    def forward(self, x):
        return self.ending(self, self.net(x))


@pytest.fixture
def open_run(run, encoder):
    options = {"preprocess": toys.preprocess, "encoder": encoder, "class_names": toys.CLASSES}
    return lambda ending, **more: coe.Run(run.workdir, Ending(ending), **options | more)


def two_heads(m, f):
    return {"aux": m.aux(f), "out": m.fc(f)}


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (two_heads, r"aux, out could each be.*--logits"),
        (lambda m, f: (m.aux(f), m.fc(f).tanh()), r"0, 1 could each be.*--logits"),
        (lambda m, f: m.fc(nn.functional.dropout(f, 0.02)), "is random.*dropout"),
        (lambda m, f: nn.functional.dropout(m.fc(f), 0.5), "is random.*dropout"),
        (lambda m, f: m.fc(f - f.mean(dim=0)), "depends on the rest of its batch"),
        (lambda m, f: (m.fc(f) + 3).sigmoid(), r"several at once.*--multi_label"),
    ],
)
def test_a_misread_model_gets_no_result(open_run, photos, ending, cause):
    for method in ("audit", "fit", "atlas"):
        run = open_run(ending)
        with pytest.raises(ValueError, match=cause):
            getattr(run, method)(photos)
    assert not list(run.workdir.glob("*.json"))


def test_the_named_output_is_audited(open_run, photos):
    counts = open_run(two_heads, logits="out").audit(photos).confusion["counts"]
    assert np.trace(counts) >= 20


def test_numbers_that_are_drawn_and_not_used_are_no_fault(open_run, photos):
    assert open_run(lambda m, f: m.fc(f + 0 * torch.rand(1))).extract(photos) == 24


def test_what_is_assumed_is_stored_and_shown(open_run, photos):
    (photos / "red" / "torn.png").write_text("no picture")

    def ending(m, f):
        return (m.fc(f) - 3).sigmoid(), f.sin()

    for _ in range(2):  # the second time, from the cache
        run = open_run(ending)
        explanation = run.explain(photos / "red" / "000.png") if _ else None
        pages = [
            coe.write_audit(run.audit(photos), run.workdir),
            coe.write_report(run.fit(photos, toys.CONCEPTS), run.workdir),
            coe.write_atlas(run.atlas(photos), run.workdir),
        ]
    pages += [coe.write_explanations([explanation], run.workdir), run.workdir / "index.html"]
    stored = [run.workdir / f"{name}.json" for name in ("audit", "metrics", "atlas")]
    for path in [*pages, *stored, pages[3].with_suffix(".json")]:
        for text in ("Output 0 is taken", "no two together", "torn.png cannot be read"):
            assert text in path.read_text("utf-8"), (path, text)


@pytest.mark.usefixtures("no_bgr_check")
def test_a_cached_model_keeps_its_assumptions(run, photos, tmp_path, encoder, monkeypatch):
    from coe_experiments.workdir.models import LazyClassifier

    from bridge.models import catalog

    state = toys.classifier()[0].state_dict()
    torch.save({"model": state, "model_ema": state}, tmp_path / "both.pt")
    monkeypatch.setitem(catalog._BUILDERS, "timm", lambda _, c: catalog._made(toys.classifier, c))
    coe.Run(run.workdir, "timm:toy", checkpoint=tmp_path / "both.pt", encoder=encoder).extract(
        photos
    )
    monkeypatch.setattr(LazyClassifier, "_opened", property(lambda _: pytest.fail("it loaded")))
    assumed = coe.Run(run.workdir).fit(None, toys.CONCEPTS).settings["assumptions"]
    assert any(text.startswith("both.pt holds several sets") for text in assumed)


def test_a_fit_that_moves_the_logits_is_not_kept(tmp_path, monkeypatch):
    solve = fitting.solve_checked

    def shifted(*arguments, **options):
        solution = solve(*arguments, **options)
        model = dataclasses.replace(solution.model, class_bias=solution.model.class_bias + 0.1)
        return solution._replace(model=model)

    monkeypatch.setattr(fitting, "solve_checked", shifted)
    with pytest.raises(ValueError, match=r"differ from the model's.*--preset"):
        coe.Run(tmp_path).fit_arrays(problems.make()._asdict())
    assert not (tmp_path / "model.npz").exists()
    monkeypatch.undo()
    coe.Run(tmp_path).fit_arrays(problems.make()._asdict())
    exactness = json.loads((tmp_path / "metrics.json").read_text())["exactness"]
    assert exactness["exact"] and exactness["residual"] < 1e-5


def test_a_table_of_another_bank_is_refused(run, photos, tmp_path):
    table = {"validity.csv": [["class", "concept"], ["red", "word0"]]}
    concepts, _ = Bank(toys.CONCEPTS[:5], "test", tables=table).write(run.workdir)
    (tmp_path / "other.txt").write_text("\n".join(toys.CONCEPTS))
    run.fit(photos, concepts)
    evaluate = f"coe evaluate --workdir={run.workdir}"
    with pytest.raises(ValueError, match=r"another bank.*--validity"):
        command(f"{evaluate} --concepts={tmp_path}/other.txt")
    run.fit(photos, tmp_path / "other.txt")
    with pytest.raises(ValueError, match=r"another bank.*--validity"):
        command(evaluate)
