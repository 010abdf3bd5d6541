"""Turns the shared flags into the arguments of `Run` and its methods."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..inputs.classes import ClassChoice
from ..inputs.lists import read_classes
from ..language.endpoint.backend import Endpoint
from ..language.local.backend import LocalBackend
from ..pipelines.arguments import AtlasArguments
from ..pipelines.audit.findings import NO_VERDICT, REVIEW, SUSPECT
from ..pipelines.hosts import turn_in
from ..running.run import Run
from . import shared


def workdir() -> str:
    """Gives --workdir, and raises if it is missing."""
    if not shared.WORKDIR.value:
        raise ValueError("Give a folder for the results: --workdir=run/")
    return shared.WORKDIR.value


def in_turn(main: Callable[[], None]) -> Callable[[], None]:
    """Wraps a command so that it keeps other runs out of the work folder until it ends."""

    @functools.wraps(main)
    def waiting() -> None:
        """Waits for its turn in the work folder, and then runs the command."""
        with turn_in(workdir()):
            main()

    return waiting


def open_run(**changes: Any) -> Run:
    """Makes the `Run` that the flags describe. Its keywords have the flags' names."""
    holders = (holder for holder in shared.OF_THE_MODEL if holder is not shared.IMAGES)
    keywords: dict[str, Any] = {holder.name: holder.value for holder in holders}
    return Run(workdir(), **keywords | changes)


def shard() -> tuple[int, int]:
    """Returns this job's shard index and the number of shards, from the flags."""
    return shared.SHARD_INDEX.value, shared.NUM_SHARDS.value


def chosen_classes() -> ClassChoice | None:
    """Reads --classes, which may be a list, "all", or the name of a file."""
    given = shared.CLASSES.value
    if given is None or len(given) != 1:
        return given
    return read_classes(given[0]) if Path(given[0]).suffix or "/" in given[0] else given[0]


def atlas_arguments() -> AtlasArguments:
    """Makes the `AtlasArguments` that the flags describe."""
    return AtlasArguments(
        images=shared.IMAGES.value,
        layers=shared.LAYERS.value,
        ranking=shared.RANKING.value,
        masks=shared.MASK.value,
        annotations=shared.ANNOTATIONS.value,
        preset=shared.PRESET.value,
    )


def endpoint(prompts: str | None = None) -> Endpoint:
    """Makes the `Endpoint` that the --llm flags describe."""
    return Endpoint(
        shared.LLM_MODEL.value or "",
        shared.LLM_BASE_URL.value,
        api_key_env=shared.LLM_KEY.value,
        max_calls=shared.LLM_CALLS.value,
        max_tokens=shared.LLM_TOKENS.value,
        concurrency=shared.LLM_AT_ONCE.value,
        contact_sheet=shared.LLM_SHEET.value,
        prompts=prompts,
    )


def backend() -> Endpoint | LocalBackend:
    """Makes the language back end, and refuses the flags of the other one."""
    if shared.BACKEND.value == "openai":
        shared.refuse([shared.VOCABULARY], "with --backend=openai")
        return endpoint(shared.PROMPTS.value)
    if shared.PROMPTS.value:
        raise ValueError("--prompts are for a language model, and so need --backend=openai.")
    if shared.LLM_MODEL.value or shared.LLM_BASE_URL.value:
        raise ValueError("The --llm flags send images to a server; confirm with --backend=openai.")
    shared.refuse(shared.OF_THE_ENDPOINT, "without --backend=openai")
    return LocalBackend(shared.VOCABULARY.value)


def exit_with(outcome: str) -> None:
    """Exits with the status of an audit's outcome, if --fail_on_suspect asks for that."""
    statuses = {SUSPECT: 3, NO_VERDICT: 4, REVIEW: 5}
    if shared.FAIL_ON_SUSPECT.value and outcome in statuses:
        sys.exit(statuses[outcome])
