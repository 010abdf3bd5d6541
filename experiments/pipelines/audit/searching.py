"""Runs every check on every class, and shares the audit's chance of a false alarm among trials."""

from ...cues.checks import all_checks
from ...cues.cue import Candidate
from ...cues.search import FEWEST_PHOTOS, ClassSearch, SearchContext
from ...language.local.namer import RegionNamer
from .audited import AuditedSet
from .leaks import Leaks


def find_candidates(
    audited: AuditedSet, leaks: Leaks, namer: RegionNamer | None, has_phrases: bool
) -> list[list[Candidate]]:
    """Lists, for each class, what is worth a trial, in the order of the checks."""
    photos = audited.photos
    survey = SearchContext(
        photos,
        audited.head,
        audited.samples,
        audited.class_of,
        leaks.match,
        namer,
        audited.class_names,
        has_phrases,
    )
    checks, by_class = all_checks(), []
    with photos.working("Searching", len(audited.class_names) * len(checks)) as bar:
        for index in range(len(audited.class_names)):
            search = ClassSearch(survey, index, audited.controls(index))
            for check in checks:
                if min(len(search.members), len(search.controls)) >= FEWEST_PHOTOS:
                    search.found += list(check.find(search))
                bar.update()
            by_class.append(search.found)
    return by_class


def one_among(candidate: Candidate, candidates: list[Candidate]) -> int:
    """Gives the number by which the audit's chance of a false alarm is divided for one trial.

    The few candidates with measured evidence share half of that chance, and all others the rest.
    """
    alike = sum(bool(other.evidence) == bool(candidate.evidence) for other in candidates)
    return alike if alike == len(candidates) else 2 * alike
