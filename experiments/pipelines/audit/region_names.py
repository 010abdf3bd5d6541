"""The encoder's word for a region, and whether that region is scenery."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from ...cues.cue import Cue
from ...cues.masks import pasted
from ...cues.photos import Photos
from ...language.atoms import stems
from ...language.boxes import cut, mask_box
from ...language.local import marks
from ...language.local.crop_namer import CropNamer
from ...language.vocabulary.words import entries

_SHOWN = 4  # photos, which share one pass of the encoder
_RUNS_OUT = 0.1  # the share of a photo's rim that scenery reaches
# In standard deviations among all words.
_NAMES_IT = 4
_SHAPE_ALLOWANCE = 1  # by which a thing's word may lead: a piece of sky on grey looks like a map


class Reading(NamedTuple):
    name: str | None  # if a word stands out
    is_scenery: bool


def _alone(view: Image.Image, mask: np.ndarray) -> Image.Image:
    return cut(pasted(Image.new("RGB", view.size, "grey"), view, mask), mask_box(mask))


def _share_of_the_rim(mask: np.ndarray) -> float:
    return float(np.mean([mask[0], mask[-1], mask[:, 0], mask[:, -1]]))


def is_itself_scenery(class_name: str) -> bool:
    """Says whether a class is a place or a material, such as "forest" or "gravel"."""
    name = stems(class_name)
    kinds = "scene", "material", "texture"
    words = (stems(entry.text) for entry in entries() if entry.kind in kinds)
    return bool(name) and any(word[-len(name) :] == name for word in words)


def read_region(namer: CropNamer, photos: Photos, cue: Cue, index: int) -> Reading:
    """Shows the encoder a class's region alone, from its clearest photos.

    Scenery runs out of the photo, and a word for a place fits it better than its class's name.
    """
    masks = {key: mask for key in cue.donors if (mask := cue.mask_in(photos, key)) is not None}
    if not masks:
        return Reading(None, False)
    pictures = [_alone(photos.view(key), masks[key]) for key in list(masks)[:_SHOWN]]
    vocabulary = namer.vocabulary
    texts = np.vstack([vocabulary.lexicon.embeddings, vocabulary.lexicon.subjects[index]])
    *scores, class_score = namer.z_scores(pictures, texts, across=2).mean(axis=0)

    kinds = np.array([entry.kind for entry in vocabulary.entries])
    is_thing = np.isin(kinds, ["object", "part"]) | np.isin(vocabulary.texts, marks.KINDS)
    places, things = (np.where(kind, scores, -np.inf) for kind in (kinds == "scene", is_thing))
    runs_out = np.median([*map(_share_of_the_rim, masks.values())]) >= _RUNS_OUT
    is_scenery = runs_out and places.max() > max(class_score, things.max() - _SHAPE_ALLOWANCE)

    # Half a horn passes for a tuba, so a look-alike of the class is no name.
    fitting = places if is_scenery else things
    best = int(fitting.argmax())
    is_named = fitting[best] >= _NAMES_IT and not vocabulary.look_alikes(index)[best]
    return Reading(vocabulary.texts[best] if is_named else None, bool(is_scenery))
