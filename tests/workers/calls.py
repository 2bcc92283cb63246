"""Model calls and jobs, as the tests of workers make them."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from tests.support.jobs import op

HELD = {"hold_after": 2}
_THREADS = ThreadPoolExecutor(16)


def body(model, **fields):
    return {"model": model, "messages": [{"role": "user", "content": "hi"}], **fields}


def chat(server, model, *, token=None, **fields):
    return server.request("POST", "/v1/chat/completions", body(model, **fields), token=token or server.token)


def chat_later(server, model, **fields):
    return _THREADS.submit(chat, server, model, **fields)


def said(reply):
    assert reply.status == 200, reply.body
    return reply.json["choices"][0]["message"]["content"]


def queued(server, model):
    resources = server.request("GET", "/v1/status").json["resources"]
    return next(each["queue_depth"] for each in resources if each["resource_id"] == model)


def placed(op_id, cmd, on=None, **fields):
    return op(op_id, cmd, placement={"labels": {"name": on} if on else {}}, **fields)


def once_there(path):
    return f'while [ ! -e "{path}" ]; do sleep 0.02; done'


def info(remote, op_id):
    return "\n".join(entry["message"] for entry in remote.get(f"/logs?type=info&op={op_id}")["logs"])


class Streamed:
    def __init__(self, server, model, **fields):
        self._connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
        request = json.dumps(body(model, stream=True, **fields))
        self._connection.request("POST", "/v1/chat/completions", request, server.headers)
        lines = (line[6:].strip() for line in self._connection.getresponse() if line.startswith(b"data: "))
        self._events = (json.loads(line) for line in lines if line != b"[DONE]")
        self.text, self.error = "", None

    def read(self, words=None):
        """Up to so many words, or to the end."""
        for event in self._events:
            self.error = event.get("error")
            self.text += "".join(choice["delta"].get("content") or "" for choice in event.get("choices", ()))
            if len(self.text.split()) == words:
                return self
        self.close()
        return self

    def close(self):
        self._events.close()
        self._connection.close()
