"""One server with a checkpoint: OpenAI's client, and an operator's questions."""

import json
import urllib.parse

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params

import static_dist as sd
from static_dist.launch.server import _chat
from tests import checkpoints
from tests.server import running
from tests.server.fuzzing import fuzzer
from tests.server.running import Server

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-tests"
IDS = checkpoints.catalog()[:, :2].tolist()  # some items share one
NAMES = ["a/b c?é%2F", "line\n", *(f"i{number}" for number in range(2, len(IDS)))]
CHAT = {"messages": [{"role": "user", "content": "user bought {history} . next ?"}]}
OWN = {"history": ["i7", "gone", "i9"], "exclude_history": True, "where": "price < 40", "fields": ["price"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    checkpoints.write_with_numpy(folder / "model", IDS)
    index = sd.build_index(
        ["".join(checkpoints.spell(one_id)) for one_id in IDS],
        checkpoints.CODES + 1,
        item_ids=NAMES,
        subsets={"even": [number % 2 == 0 for number in range(len(IDS))]},
        fields={"price": list(range(len(IDS)))},
    )
    index.update(remove=["i3"], add=[[0, checkpoints.CODES]], item_ids=["new"], fields={"price": [1]}).save(
        folder / "index"
    )
    model = [f"--checkpoint={folder}/model", "--beam_size=6", "--max_beam_size=6", "--nodetect_cluster"]
    with Server.of_index(folder, "--batch_size=1", model=model, token=TOKEN) as server:
        yield server.ready()


@pytest.fixture
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=TOKEN, max_retries=0, http_client=direct
    ) as client:
        yield client


def test_the_choices_are_the_results(server, client):
    expected = server.answer(CHAT | OWN | {"k": 4})
    [model] = client.models.list()
    call = {"model": model.id, "n": 4, "extra_body": OWN, **CHAT}
    whole = client.chat.completions.create(
        **call, temperature=0, top_p=1, max_tokens=9, seed=3, user="u", stop=None
    )
    chunks = list(client.chat.completions.create(**call, stream=True, stream_options={"include_usage": True}))
    with client.chat.completions.stream(**call) as stream:
        gathered = stream.get_final_completion()

    assert len(expected["results"]) == 4 and expected["history_skipped"]["unknown"] == ["gone"]
    for completion in (whole, gathered):
        assert [choice.model_extra for choice in completion.choices] == expected["results"]
        contents = [choice.message.content for choice in completion.choices]
        assert contents == ["\n".join(result["items"]) for result in expected["results"]]
        assert completion.model_extra == {key: value for key, value in expected.items() if key != "results"}
        assert {choice.finish_reason for choice in completion.choices} == {"stop"}
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (14, 8)
    assert [chunk.usage for chunk in chunks] == [None] * 8 + [whole.usage] and chunks[-1].choices == []
    # The client itself checks nothing.
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)


def test_a_stream_with_no_result_still_ends(server):
    response = server.client.post("/v1/chat/completions", json=CHAT | {"allow": [], "stream": True})
    first, last, nothing = response.text.split("\n\n")
    assert json.loads(first.removeprefix("data: "))["choices"] == [] and (last, nothing) == (
        "data: [DONE]",
        "",
    )


@pytest.mark.parametrize(
    "parameter",
    [
        {"temperature": 0.7},
        {"top_p": 0.5},
        {"max_tokens": 1},
        {"n": 7},
        {"n": 0},
        {"logprobs": True},
        {"stop": ["."]},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"k": 2},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(client, parameter):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="any", **CHAT, extra_body=parameter)
    assert [refusal.value.param] == list(parameter) and refusal.value.param in refusal.value.body["message"]


def test_other_errors_have_openais_form(client):
    with pytest.raises(openai.BadRequestError, match="cost") as refusal:
        client.chat.completions.create(model="any", **CHAT, extra_body={"where": "cost < 3"})
    assert refusal.value.type == "invalid_request_error"
    with pytest.raises(openai.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"


def test_our_keys_take_no_name_of_openais():
    assert not completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys() & set(
        _chat.EXTRA_KEYS
    )


def test_items(server):
    def look_up(name):
        found = server.client.get(f"/v1/items/{urllib.parse.quote(name, safe='')}").json()
        assert found.pop("version") == running.version_of(server.index)
        found.pop("model_version")
        return found

    for number in (0, 1, 2):
        assert look_up(NAMES[number]) == {
            "item": NAMES[number],
            "status": "served",
            "ids": [IDS[number]],
            "fields": [{"price": number}],
            "subsets": [] if number % 2 else ["even"],
        }
    assert look_up("i3") == {"item": "i3", "status": "removed", "ids": [IDS[3]]}
    withheld = look_up("new")
    assert withheld["status"] == "withheld" and "<b_12>" in withheld["cause"]
    assert server.client.get("/v1/items/nobody").status_code == 404


def test_info(server):
    info = server.client.get("/v1/info").json()
    assert info["version"] == running.version_of(server.index) and info["subsets"] == ["even"]
    assert (info["fields"], info["items"], info["withheld_items"]) == ({"price": "BIGINT"}, len(IDS), 1)
    assert (info["limits"]["max_prompt_tokens"], info["limits"]["max_beam_size"]) == (16, 6)
    for path in ("/v1/info", "/v1/items/i2"):
        assert server.client.get(path, headers={"Authorization": ""}).status_code == 401


def test_schemathesis_finds_no_fault(server):
    schema, modes, run, statuses = fuzzer(server, TOKEN)

    def with_good_messages(body):
        """So that the other keys get past the first checks."""
        return {key: body[key] for key in body.keys() & {*_chat.PARAMETERS, *_chat.EXTRA_KEYS}} | CHAT

    for path, examples in (("/v1/info", 1), ("/v1/models", 1), ("/v1/items/{id}", 30)):
        run(schema[path]["GET"], modes.POSITIVE, examples)
    chat = schema["/v1/chat/completions"]["POST"]
    run(chat, modes.POSITIVE, 20)
    run(chat, modes.POSITIVE, 40, with_good_messages)
    run(chat, modes.NEGATIVE, 20)
    assert {200, 400, 404} <= statuses
