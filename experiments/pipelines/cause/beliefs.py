"""Sets what the model believes of a photo beside what the encoder finds in it.

A concept's score is linear in the model's features, so on an error it reports the predicted class's
usual things, whether or not they are there.
"""

from collections.abc import Mapping

import numpy as np

from ...cues.masks import peak_weights, weight_within
from ...language.atoms import stems
from ...language.facts import Belief, Facts
from ...language.local import marks
from ...language.vocabulary.words import entries, plain_name
from ..concepts.explainer import ByConcepts
from ..concepts.named import ConceptFit
from ..concepts.naming import numbered
from .examining import Examination

_ON_FOCUS = 0.5  # the share of a concept's place that lies there
_TOLD = 4  # concepts


def _is_a_kind_of(concept: str, name: str) -> bool:
    """Says whether a concept is the named thing in other words, as "boulders" are "rock"."""
    return plain_name(concept) == name or not set(stems(name)).isdisjoint(stems(concept))


def _is_a_thing(concept: str) -> bool:
    """Says whether something could be mistaken for a concept. A pose or a texture goes with one."""
    kinds = {entry.kind for entry in entries() if entry.text == concept}
    return kinds <= {"object", "scene", "part", "material"}


def _anywhere(concept: str, examined: Examination) -> Belief:
    """Looks for a concept in every region of the photo."""
    answers = []
    for region in examined.places.regions:
        if answer := examined.places.shows(concept, region.astype(np.float32)):
            return Belief(concept, True)
        answers.append(answer)
    return Belief(concept, None if None in answers else False)


def _at_its_place(concept: str, place: np.ndarray, examined: Examination) -> Belief:
    """Looks for a concept where it acts. If it is not there, names what is."""
    on_focus, mark = weight_within(place, examined.mask) >= _ON_FOCUS, examined.cause.cue_name
    if on_focus and mark in marks.NAMES and concept not in marks.NAMES:
        return Belief(concept, False, mark, on_focus)  # an encoder would read a logo's letters
    if (seen := examined.places.shows(concept, place)) is not False:
        return Belief(concept, seen, None, on_focus)
    name = examined.places.region_name_at(place)
    there = [*filter(None, [name]), *(examined.facts.focus.names if on_focus else ())]
    if not _is_a_thing(concept) or any(_is_a_kind_of(concept, other) for other in there):
        return Belief(concept, None, None, on_focus)
    return Belief(concept, False, name, on_focus)


def _belief(
    concept: str, fit: ConceptFit, maps: Mapping[str, np.ndarray], examined: Examination
) -> Belief | None:
    """Judges one concept in a photo. Returns `None` if the encoder cannot be asked about it."""
    if fit.renamed[fit.concept_index(concept)]:  # it has the name of a cue of the audit
        return Belief(concept, concept == examined.cause.cue_name or None)
    if not (fit.settings.get("encoder") and examined.places.can_judge):
        return None
    if concept in maps and (place := peak_weights(maps[concept])).any():
        return _at_its_place(concept, place, examined)
    return _anywhere(concept, examined)


def judged(
    by_concepts: ByConcepts, fit: ConceptFit, maps: Mapping[str, np.ndarray], examined: Examination
) -> tuple[ByConcepts, Facts]:
    """Marks which concepts are in the photo, and adds the weightiest to the photo's facts.

    For an error, those are the ones that set the prediction against the label.
    """
    facts, wordless = examined.facts, set(numbered(len(fit.concept_names)))
    terms = *by_concepts.reasons.terms, *by_concepts.contrast.terms
    worded = dict.fromkeys(term.concept for term in terms if term.concept not in wordless)
    beliefs = {concept: _belief(concept, fit, maps, examined) for concept in worded}
    by_concepts = by_concepts.with_seen(
        {concept: bool(belief.seen) for concept, belief in beliefs.items() if belief}
    )
    if by_concepts.reasons.class_name != facts.prediction:
        return by_concepts, facts
    is_error = by_concepts.contrast.against == facts.label
    leading = (by_concepts.contrast if is_error else by_concepts.reasons).leading
    leading = [term for term in leading if term.concept in worded]
    present = [term.concept for term in leading if not term.absent][:_TOLD]
    return by_concepts, facts._replace(
        beliefs=[beliefs[concept] or Belief(concept, None) for concept in present],
        lacking=[term.concept for term in leading if term.absent and not term.poor],
    )
