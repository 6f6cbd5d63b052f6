"""Prompts equal transformers', token for token."""

import concurrent.futures
import dataclasses
import json
import shutil

import pytest
import tokenizers

import static_dist as sd
from static_dist._hub import load_prompt_tokenizer, load_tokenizer, tokenizer_digest
from static_dist.retrieval import Retriever
from tests import support
from tests.hub import styles
from tests.launch.models import toy

TEXTS = ["", "The user bought <a_10><b_1>, <a_2><b_0> .", " Zu\u0308rich,  12\t<|sid_begin|> next</s> \n"]
CHAT = [{"role": "system", "content": " Oslo "}, {"role": "user", "content": "<a_2><b_0><|im_end|> next?"}]
PARTS = [{"type": "text", "text": "Oslo"}, {"type": "text", "text": "next?"}]


def chat_tokens(reference, chat, **options):
    return reference.apply_chat_template(chat, **{"add_generation_prompt": True, **options})["input_ids"]


@pytest.mark.parametrize("layout", styles.LAYOUTS)
@pytest.mark.parametrize("style", [styles.llama2, styles.llama3, styles.qwen, styles.t5])
def test_texts_chats_and_histories(tmp_path, style, layout):
    folder = styles.write(tmp_path / "model", style, layout)
    theirs = styles.reference(folder)
    ours = load_prompt_tokenizer(folder)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs(text)["input_ids"]
    assert ours.encode_chat(CHAT) == chat_tokens(theirs, CHAT)

    (tmp_path / "items.json").write_text(json.dumps({"x": ["<a_10>", "<b_1>"], "y": ["<a_2>", "<b_0>"]}))
    index = sd.build_index(sd.read_catalog(tmp_path / "items.json"))
    table = sd.make_token_map(index, folder)
    codes = [table[0, 10], table[1, 1], table[0, 2], table[1, 0]]
    assert theirs.convert_ids_to_tokens(codes) == ["<a_10>", "<b_1>", "<a_2>", "<b_0>"]

    def model(index, mesh):
        return dataclasses.replace(toy(index, mesh), token_map=table, vocab_size=len(theirs))

    for prefix in ("", "<|sid_begin|>"):
        words = {
            "prompt_template": "The user bought {history}. Next:",
            "id_separator": ", ",
            "id_prefix": prefix,
        }
        retriever = Retriever(index, model=model, tokenizer=folder, **words)
        tokens = retriever.engine.check({"history": ["x", "y"]}).tokens.tolist()
        written = f"The user bought {prefix}<a_10><b_1>, {prefix}<a_2><b_0>. Next:"
        assert tokens == theirs(written)["input_ids"] + theirs.convert_tokens_to_ids(
            [prefix] if prefix else []
        )
        assert [token for token in tokens if token in codes] == codes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_tokenizers_from_the_hub(name):
    theirs = styles.reference(support.hub_model(name))
    ours = load_prompt_tokenizer(name)
    for text in [*TEXTS, "bought <extra_id_0> and  <|im_end|> 1.50 €"]:
        assert ours.encode(text, add_special_tokens=True) == theirs(text)["input_ids"]
    if theirs.chat_template:
        assert ours.encode_chat(CHAT) == chat_tokens(theirs, CHAT)


@pytest.fixture
def folder(tmp_path):
    return styles.write(tmp_path / "model", styles.qwen, "both files")


def test_the_options_of_a_chat(folder):
    ours, theirs = load_prompt_tokenizer(folder), styles.reference(folder)
    seen = [ours.encode_chat(CHAT)]
    for kwargs in (
        {"enable_thinking": False},
        {"sanitize_control_tokens": True},
        {"add_generation_prompt": False},
    ):
        seen.append(ours.encode_chat(CHAT, template_kwargs=kwargs))
        assert seen[-1] == chat_tokens(theirs, CHAT, **kwargs)
    seen.append(ours.encode_chat(CHAT, continue_final_message=True))
    assert seen[-1] == chat_tokens(theirs, CHAT, add_generation_prompt=False, continue_final_message=True)
    assert len(set(map(tuple, seen))) == 5


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "return_dict", "tokenizer_kwargs", "truncation", "messages", "self"]
)
def test_a_request_cannot_replace_the_template_or_the_form_of_the_result(folder, name):
    with pytest.raises(ValueError, match=f"cannot set {name}"):
        load_prompt_tokenizer(folder).encode_chat(CHAT, template_kwargs={name: "{{ 1 }}"})


def test_a_checkpoint_that_sanitizes_its_chats_from_several_threads(tmp_path):
    folder = styles.write(tmp_path, styles.qwen, "both files", sanitize_control_tokens=True)
    ours, theirs = load_prompt_tokenizer(folder), styles.reference(folder)
    expected = (chat_tokens(theirs, CHAT), theirs(CHAT[1]["content"])["input_ids"])
    assert [tokens.count(theirs.eos_token_id) for tokens in expected] == [
        2,
        1,
    ]  # the template's own; the text's

    def both(_):
        return ours.encode_chat(CHAT), ours.encode(CHAT[1]["content"], add_special_tokens=True)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(both, range(200))) == [expected] * 200


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{% for part in messages[0].content %}{{ part.text }},{% endfor %}", "Oslo,next?,"),
        ("{{ messages[0].content }}", "Oslo\nnext?"),
        ("{{ 'user ' + messages[0].content }}", "user Oslo\nnext?"),
        (
            "user {% if messages[0].content is string %}{{ messages[0].content }}{% endif %}",
            "user Oslo\nnext?",
        ),
    ],
)
def test_content_in_parts(folder, written, expected):
    (folder / "chat_template.jinja").write_text(written)
    ours = load_prompt_tokenizer(folder)
    assert ours.encode_chat([{"role": "user", "content": PARTS}]) == styles.reference(folder).encode(expected)
    with pytest.raises(ValueError, match=r"each part of messages\[0\]"):
        ours.encode_chat([{"role": "user", "content": [{"type": "image", "url": "comb.png"}]}])


def test_a_tokenizer_s_own_code_is_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match="transformers cannot load the tokenizer"):
        load_prompt_tokenizer(folder)
    assert not (folder / "ran").exists()


def test_a_bare_file_is_read_as_it_stands(tmp_path):
    folder = styles.write(tmp_path / "model", styles.llama2, "both files")
    bare = shutil.copy(folder / "tokenizer.json", tmp_path)
    expected = tokenizers.Tokenizer.from_file(bare).encode(TEXTS[2]).ids
    assert load_prompt_tokenizer(bare).encode(TEXTS[2], add_special_tokens=True) == expected
    assert expected != styles.reference(folder)(TEXTS[2])["input_ids"]


@pytest.mark.parametrize("style", [styles.llama2, styles.t5])
def test_an_index_built_from_the_file_alone_keeps_its_tokenizer(tmp_path, style):
    """Released versions read no settings, so their indexes have the digest of the bare file."""
    folder = styles.write(tmp_path / "model", style, "settings only")
    settings = (folder / "tokenizer_config.json").rename(tmp_path / "aside.json")
    (tmp_path / "names.txt").write_text("Oslo  Lima\nuser <a_2>\n")
    index = sd.build_index(sd.read_catalog(tmp_path / "names.txt", tokenizer=folder))
    digest = tokenizer_digest(load_tokenizer(folder, None))
    settings.rename(folder / "tokenizer_config.json")
    assert tokenizer_digest(load_tokenizer(folder, None)) != digest

    assert sd.make_token_map(index, folder).tolist() == [list(range(index.vocab_size))]
    for options in ({}, {"tokenizer": folder}):
        again = sd.build_index(sd.read_catalog(tmp_path / "names.txt", like=index, **options))
        assert again.ids_of("user <a_2>") == index.ids_of("user <a_2>")
