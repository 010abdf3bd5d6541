"""The false alarms and the power of the audit's trial, on made-up margins.

python -m benchmarks.trials

A picture here is just its margin. In each null, the edit and its control flip equally often.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from coe_experiments.cues.cue import Cue, Edited
from coe_experiments.cues.trial import Trial

_HEAD = np.array([[0.5], [-0.5]], np.float32), np.zeros(2, np.float32)
_PHOTOS, _DONORS, _RUNS = 96, 32, 2000


class Margins:
    """Stands in for the audit's photos."""

    cropped = ()

    def __init__(self, before):
        self.before = before

    def features(self, keys):
        return self.features_of([self.before[int(key)] for key in keys])

    def features_of(self, pictures):
        return np.array(pictures, np.float32)[:, None]

    def view(self, key):
        return None


@dataclasses.dataclass(frozen=True)
class MadeUp(Cue):
    edit: Callable  # from the numbers of a recipient, a donor and a control, to two margins

    def insert(self, photos, key, turn):
        return Edited(*self.edit(int(key), int(self.donor(turn)), int(self.control(turn))))

    def remove(self, photos, key, turn):
        return None

    def is_in(self, photos, key):
        return False


def made_up(donors, edit):
    keys = [str(number) for number in range(donors + _DONORS)]
    return MadeUp(keys[:donors], keys[donors:], edit)


def with_donors(donors, share):
    """Donors and controls are of one population; `share` of an edit's variance is its source's."""

    def null(random):
        before = -np.abs(random.normal(4, 1.5, _PHOTOS))
        source = random.normal(1.5, 2 * share**0.5, donors + _DONORS)
        own = random.normal(0, 2 * (1 - share) ** 0.5, (_PHOTOS, 2))
        return Margins(before), made_up(donors, lambda i, d, c: before[i] + source[[d, c]] + own[i])

    return null


def only_margins_move(random):
    """Fragile photos flip alike under both edits. Sure ones move with the edit, and never flip."""
    fragile = random.random(_PHOTOS) < 0.3
    before = np.where(fragile, -0.5, -5.5)
    moves = np.where(fragile[:, None], random.normal(size=(_PHOTOS, 2)), [3, 0])
    return Margins(before), made_up(_DONORS, lambda i, *_: before[i] + moves[i])


NULLS = {
    "independent photos": with_donors(_DONORS, 0),
    "four donors, reused": with_donors(4, 0.5),
    "twelve donors, reused": with_donors(12, 0.9),
    "margins move, and flips do not": only_margins_move,
}


def flipping(random, share):
    """A cue that moves every margin alike, by enough to flip this share, with an idle control."""
    before = -random.uniform(0, 8, _PHOTOS)
    return Margins(before), made_up(_DONORS, lambda i, *_: (before[i] + 8 * share, before[i]))


def tried(photos, cue, among, recipients=_PHOTOS):
    keys = [str(number) for number in range(recipients)]
    return Trial(photos, _HEAD, 0, (4.0, -4.0)).run(cue, keys, [], among)


def main():
    random = np.random.default_rng(0)
    for name, null in NULLS.items():
        followed = np.mean([tried(*null(random), 10).strength >= 1 for _ in range(2 * _RUNS)])
        print(f"{name}: any of ten cues is followed in {1 - (1 - followed) ** 10:.1%} of audits")
    print("| Flips | Recipients | One among | Followed | Followed or waiting |")
    for share in (0.1, 0.15, 0.2, 0.3, 0.5):
        for recipients, among in ((96, 2), (96, 20), (48, 20)):
            runs = [tried(*flipping(random, share), among, recipients) for _ in range(_RUNS // 4)]
            followed = np.array([run.strength >= 1 for run in runs])
            waits = [run.inserted.outcome.may_matter for run in runs]
            figures = f"{followed.mean():.0%} | {np.mean(followed | waits):.0%}"
            print(f"| {share:.0%} | {recipients} | {among} | {figures} |")


if __name__ == "__main__":
    main()
