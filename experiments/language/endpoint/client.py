"""Sends structured requests to an OpenAI-compatible endpoint, with a cache and caps on cost.

A request that fails costs only its own item, unless several fail in a row.
"""

import json
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from PIL import Image

from bridge.progress import logger

from ...workdir.cache import Cache
from ...workdir.hashing import digest
from ...workdir.views import data_url
from ..errors import BackendError, ItemError
from .connection import Connection, answer_of
from .settings import EndpointSettings

_FAILURES_BEFORE_STOPPING = 6  # in a row
_OPENINGS = 50  # how many braces of a reply are tried as the start of its JSON
# For estimates: a low-detail image on gpt-4o, one on gpt-4o-mini, and a typical reply.
_IMAGE_TOKENS, _MINI_IMAGE_TOKENS, _REPLY_TOKENS = 85, 2833, 400
_LONGEST_TOKEN = 6  # characters, on average over a prompt
_SHORTEST_CONTEXT = 250  # tokens
_PADDING_WORDS = 200


class ChatRequest(NamedTuple):
    """One question for the language model, with how to read its reply."""

    instruction: str
    data: Any  # sent as JSON
    schema: Any  # a pydantic model
    read: Callable[[Any], Any]  # from the reply to the result; `ValueError` rejects it
    images: int = 0
    pictures: Callable[[], Sequence[Image.Image]] = list  # drawn only when it is sent
    pictures_key: Any = None


def _parsed(text: str, schema: Any) -> Any:
    """Returns a reply's first JSON object that fits the schema, whatever text surrounds it."""
    answer, faults = answer_of(text), []
    for opening in list(re.finditer(r"\{", answer))[:_OPENINGS]:
        try:
            candidate, _ = json.JSONDecoder(strict=False).raw_decode(answer, opening.start())
            return schema.model_validate(candidate)
        except (ValueError, RecursionError) as error:
            faults.append(error)
    raise ValueError(faults[0] if faults else f"it holds no JSON: {answer}")


def _messages(request: ChatRequest) -> list[Any]:
    """Builds a request's chat messages: the instruction, then the data and the pictures.

    Some servers ignore `response_format`, so the instruction asks for the shape as well.
    """
    shape = json.dumps(request.schema.model_json_schema())
    instruction = (
        f"{request.instruction}\nReply with one JSON object that fits this schema: {shape}"
    )
    content: list[Any] = [{"type": "text", "text": json.dumps(request.data, ensure_ascii=False)}]
    content += [
        {"type": "image_url", "image_url": {"url": data_url(picture, 90), "detail": "low"}}
        for picture in request.pictures()
    ]
    return [{"role": "system", "content": instruction}, {"role": "user", "content": content}]


def _may_be_cut(messages: list[Any], read: Any) -> bool:
    """Says whether `read`, the server's count of a prompt's tokens, may be that of a cut prompt.

    Ollama cuts a prompt to its context, and answers as if it had read it all. The count is then
    about as round as a context's length, or too low for the text.
    """
    if not isinstance(read, int) or read < _SHORTEST_CONTEXT:
        return False
    characters = len(messages[0]["content"]) + len(messages[1]["content"][0]["text"])
    is_power_of_two = abs(math.log2(read) - round(math.log2(read))) < 0.05
    is_round = any(min(read % step, -read % step) <= 4 for step in (512, 1000))
    return is_power_of_two or is_round or characters > _LONGEST_TOKEN * read


def _prompt_tokens(completion: Any) -> Any:
    return getattr(getattr(completion, "usage", None), "prompt_tokens", None)


class Client:
    """Asks one endpoint, caches its replies, and stops at the caps on calls and tokens."""

    def __init__(self, endpoint: EndpointSettings, cache: Cache):
        self.endpoint = endpoint
        self.key = digest(endpoint.model, endpoint.url, endpoint.contact_sheet)
        self._replies = cache.records("replies", endpoint.model, endpoint.url)
        self._connection = Connection(endpoint)
        self._lock = threading.Lock()
        self._calls = self._tokens = self._failures_in_a_row = 0
        self._read_whole = 0  # tokens, of a prompt that the server has shown it has room for
        self._stopped: BackendError | None = None

    def _key(self, request: ChatRequest) -> str:
        """Returns the key under which a request's reply is cached."""
        return digest(
            request.instruction, request.data, request.schema.__name__, request.pictures_key
        )

    def _estimate(self, characters: int, images: int) -> int:
        """Estimates the tokens of one call, with its reply."""
        per_image = _MINI_IMAGE_TOKENS if "4o-mini" in self.endpoint.model else _IMAGE_TOKENS
        return characters // 4 + images * per_image + _REPLY_TOKENS

    def check_budget(self, requests: Sequence[ChatRequest], further_calls: int = 0) -> None:
        """Logs what the uncached requests and some small further ones cost; raises past a cap."""
        new = [request for request in requests if self._replies.get(self._key(request)) is None]
        calls = len(new) + further_calls
        tokens = further_calls * self._estimate(2000, 1) + sum(
            self._estimate(len(r.instruction) + len(json.dumps(r.data)), r.images) for r in new
        )
        estimate = f"about {calls:,} calls and {tokens:,} tokens on {self.endpoint.model}"
        if (
            self._calls + calls > self.endpoint.max_calls
            or self._tokens + tokens > self.endpoint.max_tokens
        ):
            raise BackendError(f"This needs {estimate}. {self._caps()}")
        if calls:
            logger.info("This needs %s.", estimate)

    def _caps(self) -> str:
        """Returns the part of a message that states the caps, and how to raise them."""
        return (
            f"The caps are {self.endpoint.max_calls:,} calls and {self.endpoint.max_tokens:,} "
            "tokens; raise max_calls or max_tokens to go on. Replies so far are kept."
        )

    def ask(self, request: ChatRequest) -> Any:
        """Returns a request's result, from the cache if possible.

        Only replies that could be read are cached.
        """
        key = self._key(request)
        if (cached := self._replies.get(key)) is not None:
            return self._read(request, cached)
        try:
            text = self._send(request)
            result = self._read(request, text)
        except ItemError as error:
            self._count_failure(request, error)
            raise
        except BackendError as error:
            self._stopped = error
            raise
        self._failures_in_a_row = 0
        self._replies.put(key, text)
        return result

    def _read(self, request: ChatRequest, text: str) -> Any:
        """Turns a reply's text into the request's result, or raises `ItemError`."""
        try:
            return request.read(_parsed(text, request.schema))
        except ValueError as error:
            cause = self._connection.printable(error)
            raise ItemError(f"The reply is malformed: {cause}") from None

    def _count_failure(self, request: ChatRequest, error: ItemError) -> None:
        """Counts a failed request, and stops the client once too many have failed in a row."""
        with self._lock:
            self._failures_in_a_row += 1
            if self._failures_in_a_row < _FAILURES_BEFORE_STOPPING:
                return
        advice = " If the server takes one image at a time, use contact_sheet."
        self._stopped = BackendError(
            f"{_FAILURES_BEFORE_STOPPING} requests in a row failed, so no more are sent. Replies "
            f"so far are kept.{advice if request.images > 1 else ''} The last failure: {error}"
        )
        raise self._stopped from None

    def ask_all(self, requests: Sequence[ChatRequest]) -> Iterator[Any]:
        """Yields each request's result or `ItemError`, in order. Several are sent at once."""

        def attempt(request: ChatRequest) -> Any:
            try:
                return self.ask(request)
            except ItemError as error:
                return error

        remaining = iter(requests)
        # The first call goes alone, so that a bad key costs one request.
        while not self._calls and (request := next(remaining, None)):
            yield attempt(request)
        pool = ThreadPoolExecutor(self.endpoint.concurrency)
        try:
            yield from pool.map(attempt, remaining)
        finally:
            pool.shutdown(cancel_futures=True)

    def _complete(self, request: ChatRequest, messages: list[Any], is_probe: bool = False) -> Any:
        """Makes one call within the caps, counts its tokens, and returns the completion."""
        with self._lock:
            if self._stopped is not None:
                raise self._stopped
            if self._calls >= self.endpoint.max_calls or self._tokens >= self.endpoint.max_tokens:
                raise BackendError(f"A cap has been reached. {self._caps()}")
            self._calls += 1
        completion = self._connection.complete(messages, request.schema, is_probe)
        used = getattr(getattr(completion, "usage", None), "total_tokens", None)
        with self._lock:
            self._tokens += used if isinstance(used, int) else self._estimate(2000, request.images)
        return completion

    def _check_read_whole(self, request: ChatRequest, messages: list[Any], read: Any) -> None:
        """Raises if the server has cut a prompt, of which it read `read` tokens.

        Where that is in doubt, the prompt is sent again with padding. A server that cuts reads no
        more of that. One that reads more has shown that it has the room.
        """
        if not _may_be_cut(messages, read) or read <= self._read_whole:
            return
        padding = "Padding. " * _PADDING_WORDS
        longer = [{**messages[0], "content": padding + messages[0]["content"]}, *messages[1:]]
        again = _prompt_tokens(self._complete(request, longer, is_probe=True))
        if isinstance(again, int) and again < read + _PADDING_WORDS / 2:
            raise BackendError(
                f"The server read only {read:,} tokens of a request, and no more of a longer one. "
                "Give it a longer context; for Ollama, set OLLAMA_CONTEXT_LENGTH."
            )
        self._read_whole = read

    def _send(self, request: ChatRequest) -> str:
        """Sends a request, and returns the reply's text.

        If the model ran out of room by thinking, it is asked once more with a higher limit.
        """
        connection, messages = self._connection, _messages(request)
        was_allowed, completion = connection.allows_thinking, self._complete(request, messages)
        self._check_read_whole(request, messages, _prompt_tokens(completion))
        if not was_allowed and connection.ran_out_thinking(completion):
            connection.allow_thinking()
            completion = self._complete(request, messages)
        return connection.text(completion)
