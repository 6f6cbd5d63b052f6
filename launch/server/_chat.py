"""OpenAI's chat completions: a call as one of our requests, and our answer as its reply."""

import secrets
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from static_dist.launch.server._reporting import Refusal
from static_dist.retrieval import KEYS, PLACEHOLDER, Answer, Engine

Json = dict[str, Any]

MODEL_NAME = "static-dist"
# Our keys that a call may have as extra ones. The others have a counterpart in OpenAI's, or no use here.
EXTRA_KEYS = [key for key in KEYS if key not in ("id", "prompt", "text", "messages", "k", "target")]
_LABELS = ("user", "safety_identifier", "prompt_cache_key", "metadata")  # which change no answer
_LENGTHS = ("max_tokens", "max_completion_tokens")
_READ = ("model", "messages", "n", "stream", "stream_options", "temperature", "top_p", "seed", *_LENGTHS)
# What the engine cannot do, with the values besides null that ask for nothing.
_DEFAULTS: dict[str, list[object]] = {
    "audio": [],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "moderation": [],
    "parallel_tool_calls": [True],
    "prediction": [],
    "presence_penalty": [0],
    "prompt_cache_options": [],
    "prompt_cache_retention": [],
    "reasoning_effort": ["medium"],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "stop": [[]],
    "store": [False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
}
PARAMETERS = (*_READ, *_LABELS, *_DEFAULTS)


class _ParameterRefusal(Refusal):
    def __init__(self, parameter: str, detail: str):
        super().__init__(HTTPStatus.BAD_REQUEST, detail)
        self.parameter = parameter


def as_request(call: object, engine: Engine) -> Json:
    """Refuses what the engine cannot honour. The engine itself checks the messages and our own keys."""
    if not isinstance(call, dict):
        raise Refusal(HTTPStatus.BAD_REQUEST, f'expected {{"messages": [...]}}, got {call!r:.60}')
    given = {key: value for key, value in call.items() if value is not None}
    for key, value in given.items():
        if key in _DEFAULTS and value not in _DEFAULTS[key]:
            raise _ParameterRefusal(key, f"{key} is not supported; leave it out")
        if key not in PARAMETERS and key not in EXTRA_KEYS:
            raise _ParameterRefusal(
                key, f"unknown parameter {key!r:.60}; the extra ones are {', '.join(EXTRA_KEYS)}"
            )
    if "messages" not in given:
        raise _ParameterRefusal("messages", "messages is missing")
    _check_streaming(given)
    _check_search(given, engine)
    own = {key: given[key] for key in EXTRA_KEYS if key in given}
    return _prompt(given, engine) | own | {"k": given.get("n", 1)}


def _check_streaming(given: Json) -> None:
    if not isinstance(given.get("stream", False), bool):
        raise _ParameterRefusal("stream", "stream must be true or false")
    options = given.get("stream_options", {})
    if not isinstance(options, dict) or options.get("include_usage") not in (None, True, False):
        raise _ParameterRefusal("stream_options", 'stream_options must look like {"include_usage": true}')
    for key, value in options.items():
        if key != "include_usage" and value not in (None, False):
            raise _ParameterRefusal(
                "stream_options", f"stream_options: {key!r:.60} is not supported; leave it out"
            )


def _check_search(given: Json, engine: Engine) -> None:
    """How a server searches is fixed when it starts, so a call can only agree with that."""
    search = engine.task.options
    samples = engine.options.search.samples
    count = given.get("n", 1)
    if type(count) is not int or count < 1:
        raise _ParameterRefusal("n", f"n must be an integer of at least 1, not {count!r:.60}")
    most, flag = (
        (search["num_samples"], "num_samples")
        if samples
        else (max(engine.batcher.beams[-1]), "max_beam_size")
    )
    if count > most and "candidates" not in given:
        raise _ParameterRefusal(
            "n", f"n is {count:,}, and this server gives at most {most:,} results (--{flag})"
        )
    how = "draws as its flags say" if samples else "gives the likeliest results, and draws nothing"
    # A beam search is what a temperature of 0 asks for, and it is the same under any seed.
    honoured: dict[str, list[Any]] = {"temperature": [1, 0], "top_p": [1]}
    if samples:
        honoured = {"temperature": [1, search["temperature"]], "top_p": [1, search["top_p"]], "seed": []}
    for key, values in honoured.items():
        if key in given and given[key] not in values:
            raise _ParameterRefusal(
                key, f"{key} cannot be {given[key]!r:.60}, since this server {how}; leave it out"
            )
    longest = engine.task.length
    for key in _LENGTHS:
        if key in given and (type(given[key]) is not int or given[key] < longest):
            detail = (
                f"{key} must be an integer of at least {longest:,}, the longest answer, since none is cut"
            )
            raise _ParameterRefusal(key, detail)


def _prompt(given: Json, engine: Engine) -> Json:
    """A model with no chat template, as most for Semantic IDs are, reads a user's one message as it stands."""
    tokenizer = engine.model.tokenizer
    if tokenizer is not None and tokenizer.chat_template:
        return {"messages": given["messages"]}
    match given["messages"]:
        case [{"role": "user", "content": str(text) | [{"type": "text", "text": str(text)}]}]:
            return {} if text == PLACEHOLDER and "history" in given else {"text": text}
    detail = 'the model has no chat template, so messages must be one like {"role": "user", "content": "..."}'
    raise _ParameterRefusal("messages", detail)


def completion(answer: Answer, prompt_tokens: int) -> Json:
    """A choice has its result's keys as extra ones, and the whole has the answer's."""
    choices = [
        {
            "index": number,
            "message": {"role": "assistant", "content": _content(result), "refusal": None},
            "logprobs": None,
            "finish_reason": "stop",
            **result,
        }
        for number, result in enumerate(answer["results"])
    ]
    written = sum(len(result["tokens"]) for result in answer["results"])
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL_NAME,
        "choices": choices,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": written,
            "total_tokens": prompt_tokens + written,
        },
        **{key: value for key, value in answer.items() if key != "results"},
    }


def _content(result: Json) -> str:
    return result["text"] if "text" in result else "\n".join(map(str, result["items"]))


def chunks(whole: Json, call: Json) -> Iterator[Json]:
    """A completion as a stream: each choice, and then its end. The first chunk has the answer's extra keys."""
    has_usage = (call.get("stream_options") or {}).get("include_usage")
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    head |= {"usage": None} if has_usage else {}
    extra = {key: value for key, value in whole.items() if key not in (*head, "choices", "usage")}
    for choice in whole["choices"]:
        begun = {key: value for key, value in choice.items() if key != "message"}
        yield head | extra | {"choices": [begun | {"delta": choice["message"], "finish_reason": None}]}
        yield head | {
            "choices": [{"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": "stop"}]
        }
        extra = {}
    if has_usage or extra:
        yield head | extra | {"choices": []} | ({"usage": whole["usage"]} if has_usage else {})


def model_list(created: int) -> Json:
    model = {"id": MODEL_NAME, "object": "model", "created": created, "owned_by": MODEL_NAME}
    return {"object": "list", "data": [model]}


def error(refusal: Refusal) -> tuple[Json, HTTPStatus]:
    """OpenAI's clients expect 400 for any request that is at fault."""
    status = HTTPStatus.BAD_REQUEST if refusal.status is HTTPStatus.UNPROCESSABLE_ENTITY else refusal.status
    described = {
        "message": refusal.detail,
        "type": "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error",
        "param": refusal.parameter if isinstance(refusal, _ParameterRefusal) else None,
        "code": "invalid_api_key" if status is HTTPStatus.UNAUTHORIZED else None,
    }
    return {"error": described}, status
