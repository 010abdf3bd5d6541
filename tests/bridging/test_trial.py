"""The rules for whether an edit mattered, on made-up margins. A picture here is just its margin."""

import numpy as np
import pytest
from coe_experiments.cues.cue import Candidate
from coe_experiments.cues.harness import mattered
from coe_experiments.cues.trial import Outcome
from coe_experiments.pipelines.audit.searching import one_among

from benchmarks import trials

AUDITS, CUES = 150, 4


def share_of_audits_with_an_alarm(null):
    random = np.random.default_rng(0)
    followed = [trials.tried(*null(random), among=CUES).strength >= 1 for _ in range(AUDITS * CUES)]
    return np.reshape(followed, (AUDITS, CUES)).any(axis=1).mean()


@pytest.mark.parametrize("null", trials.NULLS)
def test_an_audit_seldom_believes_any_cue_that_flips_no_more_than_its_control(null):
    assert share_of_audits_with_an_alarm(trials.NULLS[null]) <= 0.05


def test_a_cue_that_flips_a_third_is_followed():
    random = np.random.default_rng(0)
    tried = [trials.tried(*trials.flipping(random, 1 / 3), among=24) for _ in range(50)]
    assert np.mean([one.strength >= 1 for one in tried]) >= 0.9


def test_however_often_four_donors_flip_they_give_four_votes():
    margins = trials.Margins(np.full(96, -1.0))
    cue = trials.MadeUp(list("0123"), list("456789"), lambda *_: (1.0, -1.0))
    inserted = trials.tried(margins, cue, among=1).inserted
    assert inserted.outcome.flipped == 96
    assert inserted.log_evidence == pytest.approx(4 * np.log(1.9), rel=1e-5)


@pytest.mark.parametrize("measured", [0, 1, 5, 12])
def test_the_trials_shares_of_a_false_alarm_add_up_to_the_audits(measured):
    found = [
        Candidate(None, "", "", "", evidence="so" if n < measured else None) for n in range(12)
    ]
    assert sum(1 / one_among(candidate, found) for candidate in found) == pytest.approx(1)


@pytest.mark.parametrize(
    ("leads", "alone", "among_many"),
    [
        ((4, 1, 3.5), True, True),  # over half of the lead goes
        ((4, 2.5, 3.5), False, False),
        ((0.2, -0.1, 0.1), True, False),  # a narrow lead is undone
        ((0.2, -0.3, -0.1), False, False),  # by the control too
    ],
)
def test_one_photos_edit_matters_beyond_its_control(leads, alone, among_many):
    assert (mattered(*leads), mattered(*leads, is_best_of_many=True)) == (alone, among_many)


@pytest.mark.parametrize(
    ("photos", "flipped", "control_flipped", "effect", "waits"),
    [
        (96, 7, 0, 0.2, True),
        (96, 4, 0, 0.2, False),
        (18, 4, 0, 0.2, True),
        (48, 9, 3, 0.2, False),  # within the noise of the two counts
        (96, 7, 0, 0.05, False),  # the margins may not have moved
        (16, 16, 12, 0.9, True),
        (16, 16, 12, 0.2, False),
    ],
)
def test_flips_that_prove_nothing_may_still_keep_a_cue_waiting(
    photos, flipped, control_flipped, effect, waits
):
    assert Outcome(photos, flipped, control_flipped, effect, 0.05).may_matter == waits
