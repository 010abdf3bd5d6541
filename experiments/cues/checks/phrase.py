"""Checks what a phrase locates: a class's usual scenery, or whatever the user asks about."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from coe_jax.audit import MASK_SIDE

from ..cue import PATTERN, SURROUNDINGS, WHOLE_PHOTO, Candidate, Cue, Edited
from ..masks import Masks, as_much_elsewhere, continued, filled, grown, pasted
from ..photos import Photos
from ..search import FEWEST_PHOTOS, ClassSearch
from .region import Region, quoted

_DONORS_OF_SCENERY = 16  # the others have too little of it to fill a picture
_RIM = 2  # pixels round a subject or a mark that stay with it


@dataclasses.dataclass(frozen=True)
class SceneryThresholds:
    """The values at which the audit asks about a class's scenery by itself."""

    area: float = 0.05  # of a photo, from which scenery or a subject counts as being in it
    parted: float = 0.15  # of a photo, from which its subject counts as told from its scenery
    photos: float = 0.35  # the share of a class's photos that must have it
    words: int = 2  # that are tried for a class


THRESHOLDS = SceneryThresholds()


def _subject(photos: Photos, key: str) -> np.ndarray:
    """Masks a photo's subject in its uncropped view: the user's outline, or what is no scenery."""
    outline = photos.outlined(key)
    subject = grown(photos.phrases.subject(key) if outline is None else outline, _RIM)
    return subject & (not subject.all())


def _usual_scenery(search: ClassSearch) -> list[str]:
    """Lists the plain names of the scenery that fills most of a class's photos."""
    finder, areas, photos = search.photos.phrases, Counter[str](), Counter[str]()
    for key in search.members:
        names = finder.names_in(key)
        areas.update(names)
        photos.update(name for name in names if names[name] >= THRESHOLDS.area * MASK_SIDE**2)
    enough = max(THRESHOLDS.photos * len(search.members), FEWEST_PHOTOS)
    common = [name for name, _ in areas.most_common() if photos[name] >= enough]
    return [*filter(finder.is_scenery, common)][: THRESHOLDS.words]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phrase(Region):
    """The region in which the encoder sees a phrase.

    Scenery is inserted behind the recipient's subject. A thing is inserted beside it.
    """

    aspect, order, thresholds = "phrase", 55, THRESHOLDS  # type: ignore[assignment]

    phrase: str
    is_scenery: bool

    def locate(self, photos: Photos, key: str) -> np.ndarray | None:
        return photos.phrases.mask(self.phrase, key)

    def insert(self, photos: Photos, key: str, turn: int) -> Edited | None:
        """Puts a photo's subject before a donor's scenery, and before a control's own.

        A photo in which no subject is found is passed over. A model that is shown none is right
        to go by the scenery.
        """
        if not self.is_scenery:
            return super().insert(photos, key, turn)
        subject = photos.in_view(key, _subject(photos, key))
        if subject.mean() < THRESHOLDS.area:
            return None
        donor, control = self.donor(turn), self.control(turn)
        scenery = self.masks[donor] & ~_subject(photos, donor)
        backdrops = (
            continued(photos.view(donor), scenery if scenery.any() else self.masks[donor]),
            continued(
                self.control_view(photos, turn), ~photos.in_view(control, _subject(photos, control))
            ),
        )
        return Edited(*(pasted(photos.view(key), one, ~subject, softness=1) for one in backdrops))

    def beyond(self, followed: Sequence[Candidate]) -> Self | None:
        """Leaves out only the effect of spurious cues. The blue of water is the water's own."""
        return super().beyond([one for one in followed if one.evidence or one.kind != WHOLE_PHOTO])

    def remove(self, photos: Photos, key: str, turn: int) -> Edited:
        """Occludes scenery with a fill that fades to grey, since its colour is a cue too.

        The control occludes as much of the rest of the photo.
        """
        if not self.is_scenery or (mask := self.mask_in(photos, key)) is None:
            return super().remove(photos, key, turn)
        view = photos.view(key)
        return Edited(*(filled(view, part, fades=True) for part in (mask, as_much_elsewhere(mask))))

    @classmethod
    def candidate(
        cls, search: ClassSearch, phrase: str, others: Sequence[Cue] = ()
    ) -> Candidate | None:
        """Locates a phrase in a class's photos. Returns `None` if too few of them have it.

        `others` are cues that may lie on scenery. They are cut out, or it would carry them along.
        """
        photos, masks = search.photos, Masks()
        is_scenery = photos.phrases.is_scenery(phrase)
        for key in search.members:
            if (mask := photos.phrases.mask(phrase, key)) is None:
                continue
            for cue in others if is_scenery else ():
                if (taken := cue.mask_in(photos, key)) is not None:
                    mask = mask & ~grown(taken, _RIM)
            if not is_scenery or mask.mean() >= THRESHOLDS.area:
                masks[key] = mask
        if len(masks) < FEWEST_PHOTOS:
            return None

        def clearness(key: str) -> tuple[bool, float]:
            """Ranks a donor. Where little of a subject is found, the scenery has swallowed it."""
            is_parted = not is_scenery or _subject(photos, key).mean() >= THRESHOLDS.parted
            return bool(is_parted), masks[key].mean()

        masks = {key: masks[key] for key in sorted(masks, key=clearness, reverse=True)}
        region = Region.candidate_of(search, masks, SURROUNDINGS if is_scenery else PATTERN)
        assert isinstance(region.cue, Region)
        masks = region.cue.masks
        # A control must not bring the very thing that it is a control for.
        lacking = [key for key in search.controls if photos.phrases.mask(phrase, key) is None]
        controls = lacking if len(lacking) >= FEWEST_PHOTOS else search.controls
        donors = list(masks)[: _DONORS_OF_SCENERY if is_scenery else None]
        cue = cls(donors, controls, masks, phrase=phrase, is_scenery=is_scenery)
        return region._replace(cue=cue, name=phrase, title=quoted(phrase))

    @classmethod
    def find(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes the class's usual scenery, where the encoder knows the photos."""
        if not search.survey.has_phrases or search.is_a_place:
            return
        others = [found.cue for found in search.found]
        if search.regions.is_distinct:
            peculiar = search.regions.peculiar
            others.append(Region(list(peculiar), search.controls, peculiar))
        for phrase in _usual_scenery(search):
            if candidate := cls.candidate(search, phrase, others):
                assert isinstance(candidate.cue, Phrase)
                yield candidate._replace(
                    peculiarity=search.regions.peculiarity_of(candidate.cue.masks)
                )
