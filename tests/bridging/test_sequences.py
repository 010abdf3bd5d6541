"""Whatever a work folder has been through, its results are those of a fresh one."""

import json
import shutil

import coe_experiments as coe
import jax
import numpy as np
import pytest
import torch

from tests import toys
from tests.commands.test_export import dead_links

MODEL = "python:tests.toys:classifier"
PHOTO = toys.photo(1, 500)


class Project:
    """A user's folder of inputs, with a work folder among them."""

    def __init__(self, root, encoder, random):
        self.root, self._encoder, self._random, self._copies = root, encoder, random, 0
        toys.write_photos(root / "photos", count=5)
        self.new_checkpoint(), self.new_bank(), self.new_class_names()

    def _draw(self):
        return int(self._random.integers(10, 10**6))

    def new_checkpoint(self):
        net = toys.classifier()[0]
        net.fc.bias.data += torch.tensor(self._random.normal(0, 0.3, 3), dtype=torch.float32)
        torch.save(net.state_dict(), self.root / "tuned.pt")

    def new_photo(self):
        toys.photo(0, self._draw()).save(self.root / "photos" / "red" / "000.png")

    def new_bank(self):
        words = self._random.permutation(toys.CONCEPTS)[:6]
        (self.root / "bank.txt").write_text("\n".join(words))

    def new_class_names(self):
        spell = self._random.choice([str.lower, str.upper, str.title])
        (self.root / "classes.txt").write_text("\n".join(map(spell, toys.CLASSES)))

    def copy(self):
        self._copies += 1
        self.root = shutil.copytree(self.root, self.root.with_name(f"copy{self._copies}"))

    def named_in_full(self, workdir):
        return coe.Run(
            workdir,
            MODEL,
            checkpoint=self.root / "tuned.pt",
            class_names=self.root / "classes.txt",
            encoder=self._encoder,
            batch_size=1,
        )

    def fresh(self, workdir):
        run = self.named_in_full(workdir)
        run.extract(self.root / "photos", self.root / "bank.txt")
        return run


def fitted(run):
    fit = run.fit(classes=["red", "blue"])
    return fit.class_names, fit.concept_names, fit.importance.tolist()


def audited(run):
    audit = run.audit()
    findings = [(one.class_name, one.title, one.added) for one in audit.findings]
    return audit.verdict, audit.photos, audit.confusion, findings


def explained(run):
    """It is brought up to date first, since an explanation only reads the fit and the atlas."""
    fitted(run), run.atlas(layers=["layer2"])
    explanation = run.explain(PHOTO)
    coe.write_explanations([explanation], run.workdir)
    stored = explanation.to_json()
    return [stored[key] for key in ("prediction", "logit", "reasons", "chain")]


def assert_alike(result, expected):
    for ours, fresh in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        assert ours == (pytest.approx(fresh, 1e-6, 1e-6) if isinstance(fresh, float) else fresh)
    assert jax.tree.structure(result) == jax.tree.structure(expected)


COMMANDS = {"fit": fitted, "audit": audited, "explain": explained}
CHANGES = "new_checkpoint", "new_photo", "new_bank", "new_class_names", "copy"


@pytest.mark.parametrize("seed", range(3))
def test_every_result_is_a_fresh_folders_and_every_link_leads_somewhere(
    run, tmp_path, encoder, monkeypatch, seed
):
    # An embedding's last bits depend on its batch, so every photo and text has one to itself.
    monkeypatch.setattr("coe_experiments.workdir.extraction._TEXTS_PER_IMAGE", 1)
    random = np.random.default_rng(seed)
    project = Project(tmp_path / "first", encoder, random)
    project.fresh(project.root / "run")
    steps = [*COMMANDS, *random.choice([*COMMANDS], 2), *CHANGES]
    for number, step in enumerate([*random.permutation(steps), "audit"]):
        if step in CHANGES:
            getattr(project, step)()
            continue
        result = COMMANDS[step](coe.Run(project.root / "run", batch_size=1))
        assert_alike(result, COMMANDS[step](project.fresh(tmp_path / f"fresh{number}")))
        assert dead_links(project.root / "run") == [], step

    # The last audit has seen the inputs as they are, so whatever came from others says so.
    workdir = project.root / "run"
    now = json.loads((workdir / "audit.json").read_text())["made_from"]
    metrics = json.loads((workdir / "metrics.json").read_text())
    then = metrics["settings"]["digests"]
    differs = any(then[name] != now["digests"][name] for name in then.keys() & now["digests"])
    assert (
        differs == ("stale" in metrics) == ("Out of date" in (workdir / "report.html").read_text())
    )
