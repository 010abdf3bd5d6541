"""Defines the default back end, which uses only local models."""

import dataclasses

from ...inputs.lists import Names, read_concepts
from ..backend import Context, Steps
from ..template import Template
from .captioner import CaptionModel
from .describer import LocalDescriber
from .namer import RegionNamer
from .patchwise import PatchwiseDescriber
from .scoring import WordScorer
from .steps import LocalFilter, LocalJudge

_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclasses.dataclass(frozen=True)
class LocalBackend:
    """The default back end. No image or text leaves the machine.

    Args:
        vocabulary: More words for the describer, such as the terms of your field.
        captioner: A transformers image-text-to-text model, by name or folder. The default one
            runs only for a filter or a narrator of your own, since ours read no caption.
    """

    vocabulary: Names | None = None
    captioner: str = _CAPTIONER

    def __post_init__(self) -> None:
        if self.vocabulary is not None:
            object.__setattr__(self, "vocabulary", read_concepts(self.vocabulary))

    def open(self, context: Context) -> Steps:
        scorer = word_scorer(context, self)
        namer = RegionNamer(scorer)
        describer = PatchwiseDescriber if context.preset == "paper" else LocalDescriber
        return Steps(
            describer=describer(scorer, context),
            captioner=CaptionModel(context.models.cache, self.captioner),
            filter=LocalFilter(namer),
            narrator=Template(),
            judge=LocalJudge(namer),
            wants_caption=self.captioner != _CAPTIONER,
        )


def word_scorer(context: Context, backend: object) -> WordScorer:
    """Builds a `WordScorer` that includes the back end's further words, if it has any."""
    further_words = getattr(getattr(backend, "base", backend), "vocabulary", None)
    return WordScorer(context, further_words or ())
