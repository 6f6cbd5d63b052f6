"""The parts that need no running server."""

import socket

import jsonschema
import pytest

import static_dist as sd
from static_dist.launch import _cli
from static_dist.launch.commands import _serve
from static_dist.launch.server import _description
from static_dist.launch.server._body import parse_body
from static_dist.launch.server._reporting import Refusal
from static_dist.launch.server._routes import _json
from static_dist.launch.server._versions import is_update, with_trie_of
from static_dist.retrieval import Engine, EngineOptions, ServingLimits
from tests.launch.models import toy
from tests.server import running
from tests.support import fields_of


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "Expecting value"),
        (b'{"prompt": [1]} {}', "Extra data"),
        (b'{"text": "caf\xe9"}', "utf-8"),
        ('{"text": "a"}'.encode("utf-16"), "utf-8"),
        (b'{"values": {"most": NaN}}', "'values' holds nan"),
        (b'{"prompt": [-Infinity]}', "'prompt' holds -inf"),
        (b'{"k": 1e999}', "'k' holds inf"),
        (b'{"k": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"where": "a", "k": 1, "where": "b"}', "'where' is given twice"),
        (b'{"values": {"a": 1, "a": 2}}', "'a' is given twice"),
        (rb'{"id": "\ud800"}', "'id' holds half of a surrogate pair"),
        (rb'{"values": {"\uDC00": 1}}', "'values' holds half of a surrogate pair"),
        (b'{"text": "\xed\xa0\x80"}', "utf-8"),
        (b'{"messages": ' + b"[" * 40 + b"]" * 40 + b"}", "'messages' is nested more than 32 deep"),
        (b"[" * 100_000, "nested more than 32 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_strict_json(body, cause):
    with pytest.raises(Refusal) as refusal:
        parse_body(body)
    assert refusal.value.status == 400 and cause in refusal.value.detail


def test_bodies_as_clients_write_them():
    body = b'\xef\xbb\xbf {"text": "\\ud83d\\ude00 \\\\ud800 \xc3\xa9", "k": 2.0}\r\n'
    assert parse_body(body) == {"text": "😀 \\ud800 é", "k": 2}


def test_an_answer_is_strict_json():
    assert _json({"score": float("-inf"), "text": "NaN"}).body == b'{"score":null,"text":"NaN"}'


def test_the_description_has_the_real_keys():
    schema = _description.describe_api(needs_token=False) | {"$ref": "#/components/schemas/Request"}
    for request in running.mixed_requests(30):
        jsonschema.validate(request, schema)
    for request in [{}, {"prompt": [1], "text": "a"}, {"prompt": [1], "top": 3}]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(request, schema)


def test_a_stored_update_is_applied_as_a_change(tmp_path):
    running.make_index().save(tmp_path)
    engine = Engine.load(sd.load_index(tmp_path), EngineOptions.of(ServingLimits(spare=8), model=toy))
    served = engine.index
    version = running.add_item(tmp_path, "i3", [1, 2], price=77)
    assert is_update(sd.load_index(tmp_path), served)
    updated = with_trie_of(served, sd.load_index(tmp_path))
    assert updated.loaded_as.digest.startswith(version) and updated.ids_of("i3") == [[1, 2]] != served.ids_of(
        "i3"
    )
    assert fields_of(updated, ["i3"], ["price"]) == [{"price": 77}]
    engines = engine, engine.with_index(updated)
    old, new = (each.constraint._built.segments[0].arrays["links"] for each in engines)
    assert new is old

    running.make_index().save(tmp_path)
    assert not is_update(sd.load_index(tmp_path), served)


def test_where_the_token_comes_from(tmp_path, monkeypatch):
    monkeypatch.delenv(_serve.TOKEN_VARIABLE, raising=False)
    assert _serve._read_token(None) is None
    monkeypatch.setenv(_serve.TOKEN_VARIABLE, "from-environment")
    assert _serve._read_token(None) == b"from-environment"
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    assert _serve._read_token(tmp_path / "token") == b"from-file"


@pytest.mark.parametrize("token", ["", "\n", "two secrets"])
def test_an_unusable_token_does_not_open_the_server(monkeypatch, capsys, token):
    monkeypatch.setenv(_serve.TOKEN_VARIABLE, token)
    assert _cli.run(["serve", "--index=none", "--port=0"]) == 1
    message = capsys.readouterr().err
    assert "STATIC_DIST_TOKEN must hold one token" in message and "secrets" not in message


def test_a_port_that_is_taken(tmp_path, capsys):
    running.make_index().save(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert _cli.run(["serve", f"--index={tmp_path}", f"--port={port}", *running.MODEL]) == 1
    assert f"cannot listen on --host=127.0.0.1 --port={port}" in capsys.readouterr().err
