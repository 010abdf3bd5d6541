"""Models whose outputs are independent labels or values, from arrays and from photos."""

import coe_experiments as coe
import numpy as np
import pytest
import torch

from tests import toys
from tests.commands.shell import command
from tests.commands.test_export import dead_links


@pytest.fixture
def arrays(tmp_path):
    """The label "rust" reads only "orange", and "dent" only "bent"."""
    features, head = np.random.default_rng(0).normal(size=(200, 6)), 3 * np.eye(6)[:2]
    names = {"classes": ["rust", "dent"], "concepts": ["orange", "bent", "c", "d", "e", "f"]}
    given = {"features": features, "targets": features, "labels": features[:, :2] > 0}
    np.savez(tmp_path / "a.npz", head_weight=head, **given, **names)
    return tmp_path / "a.npz"


def test_independent_labels_from_arrays_are_no_rivals(arrays, tmp_path):
    command(f"coe fit --arrays={arrays} --workdir={tmp_path}/run --outputs=independent")
    fit = coe.ConceptFit.load(tmp_path / "run" / "model.npz")
    assert [reason.concept for reason in fit.reasons("rust")] == ["orange"]
    assert fit.metrics["outputs"]["train"]["labels_right"] == 1
    assert "Why not" not in (tmp_path / "run" / "report.html").read_text()

    command(f"coe fit --workdir={tmp_path}/run --multi_label=dent")
    fit = coe.ConceptFit.load(tmp_path / "run" / "model.npz")
    assert fit.class_names == ["no dent", "dent"] and fit.reasons("dent")[0].concept == "bent"
    assert fit.metrics["accuracy"]["train"]["model"] == 1


def redness():
    """A model of one value, which is about 140 for a red photo and 80 for another."""
    net, preprocess = toys.classifier()
    head = torch.nn.Linear(8, 1)
    head.load_state_dict({"weight": 10 * net.fc.weight[:1], "bias": 10 * net.fc.bias[:1] + 100})
    net.fc = head
    return net, preprocess


def test_a_regression_is_fitted_and_explained_in_its_own_units(tmp_path, encoder):
    photos = [toys.photo(seed % 3, seed) for seed in range(30)]
    run = coe.Run(tmp_path / "run", redness, encoder=encoder, class_names=["redness"])
    fit = run.fit(photos, toys.CONCEPTS, outputs="values")
    net, preprocess = redness()
    value = net(preprocess(photos[0])[None]).item()
    explanation = run.explain(photos[0])
    assert fit.cbm.outputs == "values" and explanation.logit == pytest.approx(value, abs=1e-2)
    assert explanation.text.startswith(f'It puts "redness" at {value:.0f}, ')
    assert explanation.decomposition.deviation == pytest.approx(value, abs=1e-2)
    coe.write_explanations([explanation], run.workdir)
    assert not dead_links(run.workdir)
    with pytest.raises(ValueError, match="predicts values"):
        run.audit(photos)


def test_one_of_several_labels_is_explained_from_a_photo(tmp_path, encoder):
    given = {"encoder": encoder, "class_names": toys.CLASSES, "outputs": "independent"}
    run = coe.Run(tmp_path / "run", toys.classifier, **given)
    assert run.explain(toys.photo(1, 0)).text.startswith('It finds "green"')
    assert 'does not find "red"' in run.explain(toys.photo(1, 0), label="red").text
