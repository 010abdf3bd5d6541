"""Sends one chat request over HTTP, with the options that the server turns out to accept."""

import functools
import os
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from ..errors import BackendError, ItemError
from .settings import EndpointSettings, service_of

MAX_REPLY_CHARACTERS = 200_000
# Services count the limit against their rate limits, so it is raised only for a model that thinks.
_REPLY_TOKENS, _THINKING_TOKENS = 1536, 16_384
_PROBE_TOKENS = 16
_BAD_KEY = re.compile(
    r"(invalid|incorrect|valid|missing).{0,12}api.?key|api.?key.{0,12}valid", re.I
)
_TOO_LONG = re.compile(r"context|max_(completion_)?tokens|max_model_len", re.I)


class Dialect(NamedTuple):
    """The options that a request may hold. They change when the server objects."""

    temperature: bool = True  # reasoning models take none
    schema: bool = True
    limit_name: str | None = "max_tokens"  # Ollama knows only this name; OpenAI's o1 refuses it
    limit: int = _REPLY_TOKENS

    def after(self, complaint: str) -> "Dialect":
        """Returns the dialect with the option that the server complained of dropped or renamed.

        It is unchanged if the complaint is about none of them.
        """
        if self.temperature and "temperature" in complaint:
            return self._replace(temperature=False)
        if self.schema and re.search("response_format|json_schema", complaint):
            return self._replace(schema=False)
        if self.limit_name == "max_tokens" and re.search("use .?max_completion_", complaint, re.I):
            return self._replace(limit_name="max_completion_tokens")
        if _TOO_LONG.search(complaint):
            return self._replace(limit_name=None)
        return self

    def options(self, schema: Any) -> dict[str, Any]:
        """Returns the keyword arguments of a chat completion whose reply should fit `schema`."""
        options: dict[str, Any] = {self.limit_name: self.limit} if self.limit_name else {}
        if self.temperature:
            options["temperature"] = 0.1
        if self.schema:
            shape = {"name": schema.__name__, "strict": True, "schema": schema.model_json_schema()}
            options["response_format"] = {"type": "json_schema", "json_schema": shape}
        return options


def _message(body: Any) -> str:
    """Extracts an error's text, which each service wraps in its own lists and objects."""
    if isinstance(body, list):
        return " ".join(map(_message, body))
    if isinstance(body, dict):
        inner = next((body[key] for key in ("error", "message", "detail") if body.get(key)), None)
        return str(body) if inner is None else _message(inner)
    return str(body)


class Connection:
    """The HTTP link to one endpoint.

    A `BackendError` from it means that no further request can succeed.
    """

    def __init__(self, endpoint: EndpointSettings):
        self._endpoint, self._dialect, self._answered = endpoint, Dialect(), False
        self._secret = os.environ.get(endpoint.key_variable or "", "").strip()

    def _withheld(self) -> dict[str, Any]:
        """Returns headers that keep the default service's credentials from any other server.

        The `openai` library would otherwise fill them in from the environment.
        """
        import openai

        if self._endpoint.is_default_service:
            return {}
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
        names = ["OpenAI-Organization", "OpenAI-Project"]
        names += [line.partition(":")[0].strip() for line in lines if ":" in line]
        omitted = {name: openai.Omit() for name in names if name.lower() != "authorization"}
        return omitted | {"Authorization": f"Bearer {self._secret or 'none'}"}

    @functools.cached_property
    def _openai(self) -> Any:
        """Builds the `openai` library's client for this endpoint."""
        import openai

        address = urlsplit(self._endpoint.url or "")
        query = dict(parse_qsl(address.query))
        path, headers = service_of(self._endpoint.url or "")[2], self._withheld()
        is_azure = "api-version" in query
        if is_azure and self._secret:
            headers["api-key"] = self._secret
        return openai.OpenAI(
            api_key=self._secret or "none",
            base_url=address._replace(path=path, query="").geturl() or None,
            default_query=query,
            default_headers=headers,
            # A redirect to another host drops the usual header for a key, but not Azure's.
            http_client=openai.DefaultHttpxClient(follow_redirects=not is_azure),
            max_retries=self._endpoint.retries,
            timeout=self._endpoint.timeout,
        )

    def _scrubbed(self, text: str) -> str:
        """Replaces the API key in a text by "[key]"."""
        # Servers echo keys. The short placeholders of local servers are ordinary words.
        return text.replace(self._secret, "[key]") if len(self._secret) >= 8 else text

    def printable(self, cause: object) -> str:
        """Returns an error's text as one short line, without the API key."""
        return " ".join(self._scrubbed(str(cause)).split())[:300]

    def complete(self, messages: list[Any], schema: Any, is_probe: bool = False) -> Any:
        """Sends the messages and returns the completion, adapting the dialect if it is refused.

        Raises `ItemError` if this request failed, and `BackendError` if all would. With `is_probe`
        only the count of the prompt's tokens is wanted, so the reply is kept short.
        """
        import openai

        dialect = self._dialect
        options = (dialect._replace(limit=_PROBE_TOKENS) if is_probe else dialect).options(schema)
        try:
            completion = self._openai.chat.completions.create(
                model=self._endpoint.model, messages=messages, **options
            )
        except openai.APIStatusError as error:
            complaint = _message(error.body or error.message)
            if error.status_code in (400, 422) and dialect.after(complaint) != dialect:
                self._dialect = dialect.after(complaint)
                return self.complete(messages, schema, is_probe)
            raise self._failure(error, self.printable(complaint)) from None
        except openai.APIConnectionError as error:
            if self._answered or isinstance(error, openai.APITimeoutError):
                raise ItemError(self.printable(error)) from None
            raise BackendError("The endpoint cannot be reached; check its base URL.") from None
        except (openai.APIError, ValueError) as error:
            raise ItemError(f"The reply is malformed: {self.printable(error)}") from None
        self._answered = True
        return completion

    def _failure(self, error: Any, detail: str) -> Exception:
        """Turns an HTTP error into a `BackendError` if it ends the run, or else an `ItemError`."""
        status = error.status_code
        if status == 401 or (status in (400, 403) and _BAD_KEY.search(detail)):
            # The server's message may quote part of the key, so it is left out.
            variable = self._endpoint.key_variable
            if not self._secret:
                return BackendError(
                    f"The endpoint wants a key (HTTP {status}), and none was sent. Put it in a "
                    "variable, and name that: --llm_api_key_env=NAME, or api_key_env in Python."
                )
            return BackendError(f"The endpoint rejected the key in ${variable} (HTTP {status}).")
        if status == 402 or error.code == "insufficient_quota":
            return BackendError(
                f"The account's credit or quota is used up: {detail} Replies so far are kept."
            )
        if status == 403:
            return BackendError(f"The endpoint forbids this request (HTTP 403): {detail}")
        if status == 404:
            return BackendError(f"The endpoint does not know this model or path: {detail}")
        return ItemError(f"HTTP {status}: {detail}")

    def ran_out_thinking(self, completion: Any) -> bool:
        """Says whether the model was cut off because thinking took some of its tokens.

        Servers show that in the count of tokens, in a field of the message, or in its text.
        """
        choices = getattr(completion, "choices", None)
        if not choices or choices[0].finish_reason != "length":
            return False
        message, usage = choices[0].message, getattr(completion, "usage", None)
        text = str(getattr(message, "content", None) or "")
        details = getattr(usage, "completion_tokens_details", None)
        return bool(
            getattr(details, "reasoning_tokens", None)
            or any(getattr(message, name, None) for name in ("reasoning", "reasoning_content"))
            or answer_of(text) != text
            or "{" not in text
            or len(text) < (getattr(usage, "completion_tokens", None) or 0)  # the rest is hidden
        )

    def allow_thinking(self) -> None:
        """Raises the limit on a reply's tokens, for a model that thinks before it answers."""
        self._dialect = self._dialect._replace(limit=_THINKING_TOKENS)

    @property
    def allows_thinking(self) -> bool:
        return self._dialect.limit == _THINKING_TOKENS

    def text(self, completion: Any) -> str:
        """Returns a completion's text. Raises `ItemError` if it is refused, cut off or missing."""
        if error := getattr(completion, "error", None):
            raise ItemError(f"The endpoint reports: {self.printable(_message(error))}")
        try:
            choice = completion.choices[0]
            refusal, text = choice.message.refusal, choice.message.content
        except (AttributeError, IndexError, TypeError):
            raise ItemError("The reply is not a chat completion.") from None
        if refusal or choice.finish_reason == "content_filter":
            raise ItemError(f"The model refused: {self.printable(refusal or 'content filter')}")
        if choice.finish_reason == "length":
            raise ItemError("The reply was cut off.")
        if not isinstance(text, str) or len(text) > MAX_REPLY_CHARACTERS:
            raise ItemError(f"The reply is empty or over {MAX_REPLY_CHARACTERS:,} characters.")
        return self._scrubbed(text)


def answer_of(text: str) -> str:
    """Returns a reply without the model's thinking, whose opening tag some servers leave out."""
    if text.lstrip().startswith("{"):
        return text
    return text.rpartition("</think>")[2].partition("<think>")[0]
