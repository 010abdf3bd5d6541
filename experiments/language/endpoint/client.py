"""Structured requests to an OpenAI-compatible endpoint: cached, capped, and fault by fault."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from PIL import Image

from bridge.hashing import digest
from bridge.photos.decoding import data_url
from bridge.progress import logger

from ...workdir.cache import Cache
from ..errors import BackendError, ItemError
from .backend import Endpoint

MAX_REPLY_CHARACTERS = 200_000
_MAX_REPLY_TOKENS = 8192  # reasoning models spend most of these before they answer
_REJECTIONS_BEFORE_STOPPING = 5
# For estimates: a low-detail image on gpt-4o, one on gpt-4o-mini, and a typical reply.
_IMAGE_TOKENS, _MINI_IMAGE_TOKENS, _REPLY_TOKENS = 85, 2833, 400


class Request(NamedTuple):
    instruction: str
    data: Any  # sent as JSON
    schema: Any  # a pydantic model
    read: Callable[[Any], Any]  # from the reply to the result; `ValueError` rejects it
    images: int = 0
    pictures: Callable[[], Sequence[Image.Image]] = list  # drawn only when it is sent
    pictures_key: Any = None


class Client:
    def __init__(self, endpoint: Endpoint, cache: Cache):
        self.endpoint = endpoint
        self.key = digest(endpoint.model, endpoint.url, endpoint.contact_sheet)
        self._replies = cache.records("replies", endpoint.model, endpoint.url)
        self._secret = os.environ.get(endpoint.api_key_env, "").strip()
        self._lock = threading.Lock()
        self._calls = self._tokens = self._rejections = 0
        self._answered = False
        self._stopped: BackendError | None = None
        self._options: dict[str, Any] = {"temperature": 0.1}

    @functools.cached_property
    def _openai(self) -> Any:
        import openai

        return openai.OpenAI(
            api_key=self._secret or "none",
            base_url=self.endpoint.url,
            max_retries=self.endpoint.retries,
            timeout=self.endpoint.timeout,
        )

    def _key(self, request: Request) -> str:
        return digest(
            request.instruction, request.data, request.schema.__name__, request.pictures_key
        )

    def _estimate(self, characters: int, images: int) -> int:
        per_image = _MINI_IMAGE_TOKENS if "4o-mini" in self.endpoint.model else _IMAGE_TOKENS
        return characters // 4 + images * per_image + _REPLY_TOKENS

    def check_budget(self, requests: Sequence[Request], further_calls: int = 0) -> None:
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
        return (
            f"The caps are {self.endpoint.max_calls:,} calls and {self.endpoint.max_tokens:,} "
            "tokens; raise max_calls or max_tokens to go on. Replies so far are kept."
        )

    def ask(self, request: Request) -> Any:
        """The result, from the cache if possible. Only replies that could be read are cached."""
        key = self._key(request)
        cached = self._replies.get(key)
        text = self._send(request) if cached is None else cached
        try:
            result = request.read(request.schema.model_validate_json(text))
        except ValueError as error:
            raise ItemError(f"The reply is malformed: {self._printable(error)}") from None
        if cached is None:
            self._replies.put(key, text)
        return result

    def ask_all(self, requests: Sequence[Request]) -> Iterator[Any]:
        """Each request's result or `ItemError`, in order."""

        def attempt(request: Request) -> Any:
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

    def _scrubbed(self, text: str) -> str:
        # Servers echo keys. The short placeholders of local servers are ordinary words.
        return text.replace(self._secret, "[key]") if len(self._secret) >= 8 else text

    def _printable(self, cause: object) -> str:
        return " ".join(self._scrubbed(str(cause)).split())[:300]

    def _stop(self, message: str) -> BackendError:
        self._stopped = BackendError(message)
        return self._stopped

    def _send(self, request: Request) -> str:
        with self._lock:
            if self._stopped is not None:
                raise self._stopped
            if self._calls >= self.endpoint.max_calls or self._tokens >= self.endpoint.max_tokens:
                raise self._stop(f"A cap has been reached. {self._caps()}")
            self._calls += 1
        content: list[Any] = [
            {"type": "text", "text": json.dumps(request.data, ensure_ascii=False)}
        ]
        content += [
            {"type": "image_url", "image_url": {"url": data_url(picture, 90), "detail": "low"}}
            for picture in request.pictures()
        ]
        completion = self._complete(request, content)
        used = getattr(getattr(completion, "usage", None), "total_tokens", None)
        with self._lock:
            self._answered = True
            self._tokens += used if isinstance(used, int) else self._estimate(2000, request.images)
        try:
            choice = completion.choices[0]
            refusal, text = choice.message.refusal, choice.message.content
        except (AttributeError, IndexError, TypeError):
            raise ItemError("The reply is not a chat completion.") from None
        if refusal or choice.finish_reason == "content_filter":
            raise ItemError(f"The model refused: {self._printable(refusal or 'content filter')}")
        if choice.finish_reason == "length":
            raise ItemError("The reply was cut off.")
        if not isinstance(text, str) or len(text) > MAX_REPLY_CHARACTERS:
            raise ItemError(f"The reply is empty or over {MAX_REPLY_CHARACTERS:,} characters.")
        return self._scrubbed(text)

    def _complete(self, request: Request, content: list[Any]) -> Any:
        import openai

        options = self._options
        schema = {
            "name": request.schema.__name__,
            "strict": True,
            "schema": request.schema.model_json_schema(),
        }
        try:
            return self._openai.chat.completions.create(
                model=self.endpoint.model,
                messages=[
                    {"role": "system", "content": request.instruction},
                    {"role": "user", "content": content},
                ],
                response_format={"type": "json_schema", "json_schema": schema},
                max_completion_tokens=_MAX_REPLY_TOKENS,
                **options,
            )
        except openai.APIStatusError as error:
            if options and error.status_code == 400 and "temperature" in error.message:
                self._options = {}  # reasoning models take none
                return self._complete(request, content)
            raise self._failure(error) from None
        except openai.APIConnectionError as error:
            if self._answered or isinstance(error, openai.APITimeoutError):
                raise ItemError(self._printable(error)) from None
            raise self._stop("The endpoint cannot be reached; check its base URL.") from None
        except (openai.APIError, ValueError) as error:
            raise ItemError(f"The reply is malformed: {self._printable(error)}") from None

    def _failure(self, error: Any) -> Exception:
        status, detail = error.status_code, self._printable(error.message)
        if status in (401, 403):
            # The server's message may quote part of the key, so it is left out.
            return self._stop(
                f"The endpoint rejected the key in ${self.endpoint.api_key_env} (HTTP {status})."
            )
        if status == 404:
            return self._stop(f"The endpoint does not know this model or path: {detail}")
        if error.code == "insufficient_quota":
            return self._stop("The account's quota is used up. Replies so far are kept.")
        with self._lock:
            self._rejections += status in (400, 413, 422)
        if not self._answered and self._rejections >= _REJECTIONS_BEFORE_STOPPING:
            return self._stop(
                f"The endpoint rejects every request: {detail}. If it takes one image at a "
                "time, use contact_sheet."
            )
        return ItemError(detail)
