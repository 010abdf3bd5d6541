"""A model's identity is its weights and settings, whatever the processor's rounding."""

import coe_experiments as coe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from coe_experiments.workdir import fingerprints
from torch import nn

from bridge.models.names import ModelChoice
from tests import toys
from tests.inside import model_of


class Counting(nn.Module):
    """The toy model, with a buffer that counts its passes and one that is never read."""

    def __init__(self, rounding=0.0, temperature=1.0):
        super().__init__()
        self.net, self.rounding, self.temperature = toys.classifier()[0], rounding, temperature
        self.register_buffer("passes", torch.zeros(()))
        self.register_buffer("best_loss", torch.zeros(()))

    def forward(self, x):
        self.passes += 1
        return self.net(x * (1 + self.rounding)) / self.temperature


def keys(folder, model):
    classifier = model_of(coe.Run(folder, model, preprocess=toys.preprocess)).classifier
    return classifier.fingerprint, classifier.backbone_key, classifier.view_key


def test_buffers_without_effect_are_no_part_of_it(tmp_path):
    later = Counting()
    for buffer in (later.passes, later.best_loss, later.net.layer1.norm.num_batches_tracked):
        buffer += 7
    assert keys(tmp_path / "a", Counting()) == keys(tmp_path / "b", later)
    later.net.layer1.norm.running_mean += 1e-6
    assert keys(tmp_path / "a", Counting())[0] != keys(tmp_path / "a", later)[0]


def test_rounding_is_no_part_of_it_and_code_is(tmp_path):
    # This much rounding changes the digits from which a new model's keys are made.
    assert keys(tmp_path / "a", Counting()) != keys(tmp_path / "b", Counting(rounding=9e-4))
    assert keys(tmp_path / "a", Counting()) == keys(tmp_path / "a", Counting(rounding=9e-4))
    for other in (Counting(rounding=0.01), Counting(temperature=2)):
        assert keys(tmp_path / "a", other)[0] != keys(tmp_path / "a", Counting(temperature=1.5))[0]
        assert keys(tmp_path / "a", other)[0] != keys(tmp_path / "a", Counting())[0]


def jax_model(kernel, dtype=jnp.float32):
    hidden = jax.jit(lambda x: x @ jnp.asarray(kernel, dtype))
    second = jnp.ones((1, 1, 4, 4), dtype)

    def convolved(x):
        return jax.lax.conv_general_dilated(
            x, second, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )

    stages = {"a": lambda x: hidden(x.astype(dtype)), "b": convolved}
    return coe.JaxClassifier(
        stages, np.eye(4)[:2], None, lambda p: np.float32(p.resize((8, 8))) / 255
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_jax_model_is_known_by_the_weights_in_its_own_programs(dtype):
    kernel = np.arange(12.0).reshape(3, 4)
    changed = kernel + 1e-7 * (kernel == 0)  # too little to show in any feature
    first, same, other = (
        fingerprints.classifier_facts(jax_model(one, dtype), ModelChoice()).fingerprint
        for one in (kernel, kernel, changed)
    )
    assert first == same != other
