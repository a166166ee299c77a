"""A scripted model, and a relay that notes what the real guard is sent."""

import contextlib
import json
import re

import httpx

THOUGHT = "I need a tool."
DONE = "All done."
HTTP = httpx.Client(timeout=60, trust_env=False)


class ScriptedModel:
    """Speaks OpenAI's Chat Completions and Responses. Each of `turns` is a list of calls.

    It finds its place by the call ids in a request, so it can serve many conversations at once.
    """

    def __init__(self, first_index=0):
        self.first_index = first_index
        self.turns = []
        self.requests = []

    def results_seen(self):
        """The tools' results in the last request, by call id."""
        messages = self.requests[-1]["messages"]
        return {m["tool_call_id"]: _text(m["content"]) for m in messages if m["role"] == "tool"}

    def respond(self, path, headers, body):
        self.requests.append(body)
        turn = 1 + max(map(int, re.findall(r'"call_(\d+)_\d+"', json.dumps(body))), default=-1)
        planned = self.turns[turn] if turn < len(self.turns) else []
        calls = {
            f"call_{turn}_{index}": {"name": name, "arguments": json.dumps(arguments)}
            for index, (name, arguments) in enumerate(planned, self.first_index)
        }
        text = THOUGHT if calls else DONE
        if path.endswith("/responses"):
            return 200, {}, json.dumps(_response(text, calls, turn)).encode()
        if body.get("stream"):
            events = [*map(json.dumps, _chunks(text, calls)), "[DONE]"]
            stream = "".join(f"data: {event}\n\n" for event in events)
            return 200, {"Content-Type": "text/event-stream"}, stream.encode()
        return 200, {}, json.dumps(_completion(text, calls)).encode()


def _text(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _envelope(kind, **choice):
    return {
        "id": "chatcmpl-1",
        "object": kind,
        "created": 1,
        "model": "scripted",
        "choices": [{"index": 0, **choice}],
    }


def _completion(text, calls):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": call} for id, call in calls.items()
        ]
    reason = "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return _envelope("chat.completion", message=message, finish_reason=reason) | {"usage": usage}


def _chunks(text, calls):
    deltas = [{"role": "assistant", "content": text}]
    for index, (id, call) in enumerate(calls.items()):
        opening = {"id": id, "type": "function", "function": {**call, "arguments": ""}}
        pieces = [{"function": {"arguments": p}} for p in re.findall(".{1,4}", call["arguments"])]
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in [opening, *pieces]]
    for delta in deltas:
        yield _envelope("chat.completion.chunk", delta=delta, finish_reason=None)
    reason = "tool_calls" if calls else "stop"
    yield _envelope("chat.completion.chunk", delta={}, finish_reason=reason)


def _response(text, calls, turn):
    message = {
        "type": "message",
        "id": f"msg_{turn}",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }
    items = [{"type": "function_call", "call_id": id, **call} for id, call in calls.items()]
    return {
        "id": f"resp_{turn}",
        "object": "response",
        "created_at": 1,
        "model": "scripted",
        "status": "completed",
        "output": [message, *items],
    }


def with_parsed_arguments(fields):
    """Arguments may be sent as JSON text."""
    if isinstance(fields.get("arguments"), str):
        with contextlib.suppress(ValueError):
            fields["arguments"] = json.loads(fields["arguments"])
    return fields


class Relay:
    """Passes requests on to the server. Each of `faults` handles one request in its place."""

    def __init__(self, server):
        self.server = server
        self.faults = []
        self.paths = []
        self.bodies = []

    def respond(self, path, headers, body):
        self.paths.append(path)
        self.bodies.append(json.loads(json.dumps(body), object_hook=with_parsed_arguments))

        def forward():
            keys = {
                name: headers[name] for name in ("Authorization", "x-api-key") if name in headers
            }
            response = HTTP.post(self.server + path, json=body, headers=keys)
            return response.status_code, {}, response.content

        return self.faults.pop(0)(forward) if self.faults else forward()
