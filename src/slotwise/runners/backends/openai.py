"""A server that already runs, such as vLLM, Ollama or a hosted API."""

import os

import orjson
from yarl import URL

from slotwise.errors import InvalidInput, RunnerError
from slotwise.runners.backends.http import HttpClient, HttpReply, PlainReply
from slotwise.runners.settings import ModelSettings


def api_key(name: str, settings: ModelSettings) -> str | None:
    if settings.api_key_env is None:
        return None
    key = os.environ.get(settings.api_key_env, "").strip()
    if not key or not key.isprintable():
        raise InvalidInput(
            f"model {name}: set the environment variable {settings.api_key_env} to its API key"
        )
    return key


class OpenAIClient(HttpClient):
    def __init__(self, name: str, settings: ModelSettings) -> None:
        base = URL(settings.base_url or "")
        key = api_key(name, settings)

        async def diagnose(error: Exception) -> RunnerError:
            # The error's own text may quote the URL, and a URL may hold a key.
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else None
            return RunnerError(
                f"the server of model {name} at {base.origin()} failed: {reason or type(error).__name__}",
                code="upstream_failed",
            )

        super().__init__(str(base), diagnose, {"Authorization": f"Bearer {key}"} if key else None, reuse=True)
        self._upstream_model = settings.upstream_model or name
        self._base_is_versioned = base.path.strip("/") != ""

    def post(self, path: str, body: bytes) -> HttpReply | PlainReply:
        request = orjson.loads(body)
        if request.get("model") != self._upstream_model:
            body = orjson.dumps(request | {"model": self._upstream_model})
        return super().post(path.removeprefix("/v1") if self._base_is_versioned else path, body)
