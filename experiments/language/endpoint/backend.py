"""Defines the back end that asks a language model's server."""

from bridge.errors import require_bridge

from ..backend import Context, Steps
from .settings import EndpointSettings


class Endpoint(EndpointSettings):
    """Any OpenAI-compatible server as the language back end. Images and text are sent to it.

    Args:
        model: The model's name on the server.
        base_url: The server. By default `$OPENAI_BASE_URL`, or else OpenAI.
        api_key_env: The environment variable that holds the key; the key itself is never stored.
            By default `OPENAI_API_KEY` for OpenAI and `$OPENAI_BASE_URL`, and none for any other.
        max_calls: A run that would need more requests stops before the first.
        max_tokens: The same for tokens, estimated beforehand and counted as they are used.
        concurrency: Requests in flight at once.
        contact_sheet: Sends a channel's patches as one picture, for servers that take only one.
        retries: Further tries after a 429, a 5xx or a time-out.
        timeout: Seconds per try.
        prompts: A folder of instructions to use in place of ours: any of `describe.txt`,
            `caption.txt`, `filter.txt`, `narrate.txt` and `judge.txt`.
    """

    def open(self, context: Context) -> Steps:
        require_bridge("openai")
        # These need the bridge extra.
        from .client import Client
        from .steps import RemoteSteps

        remote = RemoteSteps(Client(self, context.models.cache), context.models.views.key)
        return Steps(remote, remote, remote, remote, remote)
