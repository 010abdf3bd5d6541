"""Holds and checks an endpoint's settings."""

import dataclasses
import functools
import os
from pathlib import Path
from urllib.parse import urlsplit

from bridge.photos.listing import is_clutter
from coe_jax.files import PathLike, absolute

from ...inputs.tables import read_text

_DEFAULT_VARIABLE = "OPENAI_API_KEY"
_PROMPT_FILES = ("describe.txt", "caption.txt", "filter.txt", "narrate.txt", "judge.txt")


def service_of(url: str) -> tuple[str, str, str]:
    """Returns an address's scheme, host and base path, however it was written."""
    address = urlsplit(url)
    path = address.path.rstrip("/").removesuffix("/chat/completions")
    return address.scheme, address.netloc.lower(), path


@dataclasses.dataclass(frozen=True)
class EndpointSettings:
    """The fields of an `Endpoint`, which documents them."""

    model: str
    base_url: str | None = None
    api_key_env: str | None = None
    max_calls: int = 1000
    max_tokens: int = 5_000_000
    concurrency: int = 4
    contact_sheet: bool = False
    retries: int = 3
    timeout: float = 120
    prompts: PathLike | None = None

    def __post_init__(self) -> None:
        if not self.model:
            raise ValueError("An endpoint needs the name of a model: llm_model.")
        if self.concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {self.concurrency}.")
        if self.api_key_env is not None and not self.api_key_env.isidentifier():
            raise ValueError("api_key_env takes the name of an environment variable, not a key.")
        self.own_prompts  # noqa: B018  # a wrong folder should not wait for the atlas
        if self.url is None and not os.environ.get(self.key_variable or ""):
            raise ValueError(f"Set ${self.key_variable} to your key, or give a server's base URL.")

    @functools.cached_property
    def own_prompts(self) -> dict[str, str]:
        """Reads the user's instructions in the folder `prompts`, by step."""
        if self.prompts is None:
            return {}
        files = [p for p in Path(absolute(self.prompts)).iterdir() if not is_clutter(p.name)]
        unknown = sorted(file.name for file in files if file.name not in _PROMPT_FILES)
        if unknown or not files:
            raise ValueError(
                f"{self.prompts} must hold only prompts, named {', '.join(_PROMPT_FILES)}; "
                f"but holds {', '.join(unknown) or 'none'}."
            )
        texts = {file.stem: "\n".join(read_text(file).splitlines()).strip() for file in files}
        if empty := [step for step, text in texts.items() if not text]:
            raise ValueError(f"The prompt {empty[0]}.txt in {self.prompts} is empty.")
        return texts

    @property
    def url(self) -> str | None:
        """Returns the server's base URL, or `None` for OpenAI's own."""
        return self.base_url or os.environ.get("OPENAI_BASE_URL") or None

    @property
    def is_default_service(self) -> bool:
        """Says whether the server is the one that the `OPENAI_` variables are meant for."""
        if not self.base_url:
            return True
        service, configured = service_of(self.base_url), os.environ.get("OPENAI_BASE_URL")
        is_configured = bool(configured) and service == service_of(configured or "")
        return is_configured or service[:2] == ("https", "api.openai.com")

    @property
    def key_variable(self) -> str | None:
        """Returns the environment variable whose key is sent, or `None` if no key is."""
        return self.api_key_env or (_DEFAULT_VARIABLE if self.is_default_service else None)
