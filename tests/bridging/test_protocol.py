"""A classifier that is no torch model goes through the pipelines by the protocol alone."""

import coe_experiments as coe
import numpy as np

from bridge.photos.preprocessing import Preprocessing
from bridge.protocols import Account, Identity
from tests import toys


class MeanColour:
    """Its features are the mean of each colour channel, and each speaks for one class."""

    preprocessing = Preprocessing(lambda photo: np.moveaxis(np.array(photo.resize((8, 8))), 2, 0))
    head = np.eye(3, dtype=np.float32) / 20, np.zeros(3, np.float32)
    account = Account()
    aliases = [[name] for name in toys.CLASSES]  # noqa: RUF012
    has_bias, multi_label, batch_size, averages_cells = True, False, 8, True

    def identity(self):
        return Identity([], "")

    def features(self, batch):
        return batch.mean(axis=(2, 3))

    def cells(self, batch):
        return self.features(batch), np.moveaxis(batch, 1, 3)

    def deciding_layer(self):
        raise ValueError("It has no layers.")


def test_a_numpy_classifier_is_fitted_explained_and_audited(tmp_path, encoder):
    photos = toys.write_photos(tmp_path / "photos", 20)
    run = coe.Run(tmp_path / "run", MeanColour(), encoder=encoder)
    assert run.fit(photos, toys.CONCEPTS).metrics["exactness"]["exact"]
    assert run.explain(photos / "blue" / "000.png", chain=False).prediction == "blue"
    (red,) = [one for one in run.audit().findings if one.followed and one.class_name == "red"]
    assert "red area" in red.title
