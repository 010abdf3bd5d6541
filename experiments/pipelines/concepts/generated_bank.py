"""Has a language model write a bank, and rate each concept for each class."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge.progress import batched, progress

from ...inputs.banks.bank import Bank, distinct
from ...language.atoms import normalize_atom
from ...language.endpoint import prompts
from ...language.endpoint.client import ChatRequest, Client
from ...language.endpoint.steps import in_order
from ...language.errors import BackendError, ItemError

_MAX_LENGTH = 30
_PER_CLASS = 15
_RATED_AT_ONCE = 100
_VALID_RATING = 0.5


def _ask(client: Client, requests: list[ChatRequest], what: str) -> list[Any]:
    """Sends requests within the budget, and returns their results. Raises if any has failed."""
    client.check_budget(requests)
    results = []
    with progress(what.capitalize(), len(requests)) as bar:
        for result in client.ask_all(requests):
            results.append(result)
            bar.update()
    # A bank with holes would silently change every score that is computed from it.
    if failed := [result for result in results if isinstance(result, ItemError)]:
        raise BackendError(
            f"{len(failed)} of {len(requests)} {what} failed ({failed[0]}). "
            "Run again to ask for only those."
        )
    return results


def _proposals(reply: prompts.Proposals) -> list[str]:
    """Reads a class's proposed concepts from a reply: normalised, short, and not too many."""
    short = [text for text in map(normalize_atom, reply.concepts) if 0 < len(text) <= _MAX_LENGTH]
    return short[:_PER_CLASS]


def _rating(name: str, concepts: Sequence[str]) -> ChatRequest:
    """Builds the request that rates some concepts, from 0 to 1, for the class `name`."""

    def read(reply: prompts.Ratings) -> list[tuple[str, str, float]]:
        values = [item.rating for item in in_order(reply.ratings, len(concepts))]
        if not all(0 <= value <= 1 for value in values):
            raise ValueError("a rating lies outside 0 to 1")
        return [(name, *pair) for pair in zip(concepts, values, strict=True)]

    listed = [{"number": i, "concept": concept} for i, concept in enumerate(concepts, 1)]
    return ChatRequest(prompts.RATE, {"class": name, "concepts": listed}, prompts.Ratings, read)


def proposed_concepts(
    client: Client, classes: Sequence[str], embed: Callable[[Sequence[str]], np.ndarray]
) -> list[str]:
    """Asks for each class's concepts, and drops those too like a class name or each other."""
    asks = [
        ChatRequest(prompts.PROPOSE, {"class": name}, prompts.Proposals, _proposals)
        for name in classes
    ]
    candidates = list(itertools.chain(*_ask(client, asks, "proposals")))
    return sorted(distinct(candidates, classes, embed))


def rated_bank(client: Client, classes: Sequence[str], concepts: list[str]) -> Bank:
    """Asks for a rating of every concept for every class, and returns a bank with that table."""
    asks = [_rating(name, chunk) for name in classes for chunk in batched(concepts, _RATED_AT_ONCE)]
    labelled_by = f"model-labelled by {client.endpoint.model}"
    table: list[list[Any]] = [["class", "concept", "weight", "rating", "source"]]
    for name, concept, rating in itertools.chain(*_ask(client, asks, "ratings")):
        table.append([name, concept, rating * (rating >= _VALID_RATING), rating, labelled_by])
    return Bank(concepts, "llm", labelled_by, {"validity.csv": table})
