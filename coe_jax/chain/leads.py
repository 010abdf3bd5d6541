"""Measures a prediction's lead, and says how much of it a cause must account for."""

from typing import NamedTuple

import numpy as np

_DECISIVE_SHARE = 0.5
_LEAST_LEAD = 1.0  # in logits; almost any edit undoes a narrower lead


class Decision(NamedTuple):
    """A predicted class, and the class that it is compared with."""

    prediction: int
    rival: int | None  # the label, if the prediction is wrong

    def lead(self, logits: np.ndarray) -> np.ndarray:
        """Returns the predicted logit minus the rival's or, without one, minus the mean logit."""
        other = logits.mean(axis=-1) if self.rival is None else logits[..., self.rival]
        return logits[..., self.prediction] - other


def decisive_fall(lead: float) -> float:
    """Returns how far the lead must fall, beyond a control, for something to count as its cause."""
    return _DECISIVE_SHARE * max(lead, _LEAST_LEAD)


def share_of(fall: float, lead: float) -> float:
    """Returns a fall in the lead as a share of that lead."""
    return float(fall / max(lead, 1e-6))
