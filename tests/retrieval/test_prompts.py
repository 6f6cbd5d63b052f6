"""Text, chats and histories as tokens."""

import json

import pytest
import tokenizers

import static_dist as sd
from static_dist.retrieval import Engine, EngineOptions, Retriever, ServingLimits
from tests import checkpoints
from tests.launch.models import toy

IDS = [[10, 2, 0, 1], [2, 11, 3, 0]]
CHAT = [
    {"role": "system", "content": " the red comb "},
    {"role": "user", "content": 'what is "é" <b> 12345 <a_10></s>\n', "name": None},
]
# What real templates use: whitespace control, loop controls, namespaces, JSON, special tokens and training's tag.
RICH_TEMPLATE = """{{ pad_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}tools{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message.content | trim }}{% continue %}{% endif %}
    {% if message.role != 'user' %}{{ raise_exception('roles must alternate') }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {%- generation %} {{ message | tojson }} {% endgeneration -%}
{% endfor %}
{{ state.turns }} {{ strftime_now('%%') }}{% if add_generation_prompt %} assistant :{% endif %}
"""


@pytest.fixture
def names(tmp_path):
    """Gives the prompt of a request as its tokens' names."""
    folder = checkpoints.write_with_numpy(tmp_path / "model", IDS)
    checkpoints.write_tokenizer(folder, IDS, appends_end=True)
    (tmp_path / "items.json").write_text(
        json.dumps(dict(zip("xy", map(checkpoints.spell, IDS), strict=True)))
    )
    spelled = sd.build_index(sd.read_catalog(tmp_path / "items.json"))
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def names(fields, index=spelled, **options):
        retriever = Retriever(index, checkpoint=folder, **options)
        tokens = retriever.engine.check(fields).tokens.tolist()
        return " ".join(map(library.id_to_token, tokens))

    return names


def test_each_form_of_prompt(names):
    assert names({"prompt": [12, 22]}) == "the comb"
    assert names({"text": "the <|sid_end|> comb<a_2>"}) == "the <|sid_end|> comb <a_2> </s>"
    assert names({"messages": CHAT[:1]}) == "system : the red comb </s> assistant :"
    assert names({"history": ["y", "x"]}) == "<a_2> <b_11> <c_3> <d_0> <a_10> <b_2> <c_0> <d_1> </s>"


def test_a_template_and_wrappers(names):
    options = {
        "prompt_template": "user bought {history} . next ?",
        "id_prefix": "<|sid_begin|>",
        "id_suffix": "<|sid_end|>",
        "id_separator": ", ",
    }
    assert names({"history": ["x", "y"]}, **options) == (
        "user bought <|sid_begin|> <a_10> <b_2> <c_0> <d_1> <|sid_end|> , "
        "<|sid_begin|> <a_2> <b_11> <c_3> <d_0> <|sid_end|> . next ? </s> <|sid_begin|>"
    )
    assert names({"history": []}, **options, answer_prefix="") == "user bought . next ? </s>"
    assert names({"prompt": [12]}, answer_prefix="is :") == "the is :"


def test_a_history_in_the_requests_own_words(names, tmp_path):
    transformers = pytest.importorskip("transformers")
    auto = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    options = {"prompt_template": "next {history}", "id_suffix": "<|sid_end|>", "id_separator": ", "}
    ids = "<a_2><b_11><c_3><d_0><|sid_end|>, <a_10><b_2><c_0><d_1><|sid_end|>"
    words = "user {0} {} bought {history} . {{history}} {next ?"
    written = f"user {{0}} {{}} bought {ids} . {{{ids}}} {{next ?"

    def expected(tokens):
        return " ".join(auto.convert_ids_to_tokens(tokens))

    history = {"history": ["y", "gone", "x"]}
    assert names({"text": words} | history, **options) == expected(auto.encode(written))
    chat = auto.apply_chat_template(
        [CHAT[0], {"role": "user", "content": written}], add_generation_prompt=True
    )
    for content in (words, [{"type": "text", "text": words}]):
        request = {"messages": [CHAT[0], {"role": "user", "content": content}]}
        assert names(request | history, **options) == expected(chat["input_ids"])
    assert names({"text": words}) == expected(auto.encode(words))
    with pytest.raises(ValueError, match=r"history needs \{history\} in the messages"):
        names({"messages": CHAT} | history)
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(ValueError, match="leaves out or changes the message"):
        names({"messages": [{"role": "system", "content": words}, *CHAT]} | history)


def test_the_oldest_items_go_and_never_the_words(tmp_path):
    folder = checkpoints.write_with_numpy(tmp_path, IDS)
    index = sd.build_index(["".join(checkpoints.spell(one_id)) for one_id in IDS], item_ids=["x", "y"])
    engine = Engine.load(index, EngineOptions.of(ServingLimits(max_prompt_tokens=12), checkpoint=folder))
    request = {"text": "user bought {history} next ?", "history": ["x", "x", "z", "x", "y"]}
    ready = engine.check(request | {"exclude_history": True})
    assert ready.history_skipped == {"unknown": ["z"], "oldest": 2}
    assert ready.tokens.tolist() == engine.check(request | {"history": ["x", "y"]}).tokens.tolist()
    assert len(ready.tokens) == 12 and ready.request.rules() == {"exclude": ["x", "z", "y"]}
    with pytest.raises(ValueError, match="the prompt has 13 tokens"):
        engine.check(request | {"text": "the " * 9 + "{history}"})


def test_a_history_of_bare_codes(names):
    by_name = names({"history": [1]}, sd.build_index(IDS), token_format="<{letter}_{code}>")
    assert by_name == "<a_2> <b_11> <c_3> <d_0> </s>"
    # These codes lie on ordinary words, which as text would run together.
    options = {"level_offsets": [20, 22], "prompt_template": "likes {history} ?", "id_separator": ","}
    assert names({"history": [0, 1]}, sd.build_index([[0, 1], [1, 0]]), **options) == (
        "likes red soap , blue comb ? </s>"
    )
    chat = {"history": [0, 1], "messages": [{"role": "user", "content": "a {history} the {history}"}]}
    assert names(chat, sd.build_index([[0, 1], [1, 0]]), **options) == (
        "user : a red soap , blue comb the red soap , blue comb </s> assistant :"
    )


def test_a_history_of_texts_is_written_as_a_list(tmp_path, tokenizer_file):
    (tmp_path / "names.txt").write_text("Oslo\nLima\n")
    index = sd.build_index(sd.read_catalog(tmp_path / "names.txt", tokenizer=tokenizer_file, text_prefix=" "))
    retriever = Retriever(index, model=toy, tokenizer=tokenizer_file, prompt_template="After {history},")
    tokens = retriever.engine.check({"history": ["Lima", "Oslo"]}).tokens
    assert tokenizers.Tokenizer.from_file(tokenizer_file).decode(tokens.tolist()) == "After Lima, Oslo,"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (RICH_TEMPLATE, "refuses these messages: roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "refuses these messages: .*unsafe"),
        ("{{ messages.append(1) }}", "refuses these messages: .*unsafe"),
        ("{% if %}", "is not valid Jinja"),
    ],
)
def test_a_template_that_fails(names, tmp_path, template, message):
    (tmp_path / "model/chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=message):
        names({"messages": [{"role": "assistant", "content": ""}]})


def test_a_checkpoint_with_no_template(names, tmp_path):
    (tmp_path / "model/tokenizer_config.json").write_text("{}")
    with pytest.raises(ValueError, match="messages need a chat template"):
        names({"messages": CHAT})
