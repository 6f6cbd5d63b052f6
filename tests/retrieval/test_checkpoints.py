"""The Retriever on checkpoints whose code tokens were added in sorted-string order."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import tokenizers

import static_dist as sd
from static_dist import grammar, models
from static_dist._hub import load_tokenizer
from static_dist.retrieval import Retriever
from tests import checkpoints, reference, support

IDS = checkpoints.catalog()
BEGIN = checkpoints.WORDS.index("<|sid_begin|>")
BACKENDS = ["jax", "torch"]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    path = tmp_path_factory.mktemp("catalog") / "items.json"
    path.write_text(json.dumps({f"item-{row}": checkpoints.spell(one_id) for row, one_id in enumerate(IDS)}))
    return sd.build_index(sd.read_catalog(path))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_with_numpy(tmp_path_factory.mktemp("llama"), max_position_embeddings=24)


def ranked(answer):
    return [
        (tuple(result["tokens"]), pytest.approx(result["score"], abs=1e-3)) for result in answer["results"]
    ]


def test_histories_get_the_scores_of_one_pass_over_the_whole_sequence(index, folder):
    table = checkpoints.token_map(folder)
    histories = [[3, 1], [7]]
    requests = [{"history": [f"item-{row}" for row in rows]} for rows in histories]
    answers = Retriever(index, checkpoint=folder, beam_size=len(IDS)).retrieve(requests)
    checkpoint = models.load_checkpoint(folder)
    outputs = table[np.arange(4), IDS]
    prompts = checkpoints.padded([outputs[rows].ravel() for rows in histories for _ in IDS])
    logits = np.asarray(jax.jit(checkpoint.logits)(checkpoint.params, *prompts, np.tile(outputs, (2, 1))))
    for answer, own in zip(answers, np.split(logits, 2), strict=True):
        scores = {
            f"item-{row}": sum(
                reference.log_softmax(own[row, level])[token] for level, token in enumerate(tokens)
            )
            for row, tokens in enumerate(outputs)
        }
        assert {r["items"][0]: r["score"] for r in answer["results"]} == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({}, {"prompt": []}, "request 0: the prompt has no tokens"),
        ({}, {"prompt": [5] * 22}, "the prompt has 22 tokens, and the model has room for 21"),
        ({"level_offsets": 24}, {}, "but the tokenizer has it as"),
        ({"level_offsets": 24, "token_format": "<{code}>"}, {}, "only one of token_format and level_offsets"),
        ({"token_format": "<x_{code}>"}, {}, "lacks the token '<x_0>'"),
        ({"reasoning_delimiter": ":", "reasoning_budget": 30}, {}, "the model has 24 positions"),
        ({"dtype": "float16"}, {}, "dtype must be"),
    ],
)
def test_refusals(index, folder, options, fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Retriever(index, checkpoint=folder, **options).retrieve([fields])


def test_another_tokenizer_is_refused(index, folder, tokenizer_file, tmp_path):
    (tmp_path / "names.txt").write_text("Oslo\nLima\n")
    names = sd.build_index(sd.read_catalog(tmp_path / "names.txt", tokenizer=tokenizer_file))
    with pytest.raises(ValueError, match="the index was built with another tokenizer"):
        Retriever(names, checkpoint=folder)
    with pytest.raises(ValueError, match="the grammar was made for a tokenizer of"):
        Retriever(grammar.from_regex("yes", tokenizer_file), checkpoint=folder)
    with pytest.raises(ValueError, match="is not the checkpoint's"):
        Retriever(index, checkpoint=folder, tokenizer=tokenizer_file)


def test_a_checkpoint_with_no_tokenizer_needs_offsets(folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ValueError, match=r"without level_offsets, .* needs a tokenizer"):
        Retriever(sd.build_index(IDS), checkpoint=bare)
    with pytest.raises(ValueError, match="but the model has 63 tokens"):
        Retriever(sd.build_index(IDS), checkpoint=bare, level_offsets=60)
    (tmp_path / "items.csv").write_text("item,sid\na,11 22\nb,12 20\n")
    stored = sd.build_index(sd.read_catalog(tmp_path / "items.csv", level_offsets=[10, 20]))
    ready = Retriever(stored, checkpoint=bare).engine.check({"history": ["b", "a"]})
    assert ready.tokens.tolist() == [12, 20, 11, 22]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "backend", "config", "normalize"),
    [
        ("llama", "jax", "cpu-2x4", "vocab"),
        ("qwen3", "jax", "split", "level"),
        ("t5", "jax", None, "vocab"),
        ("llama", "torch", "cpu-2x4", "level"),
        ("gpt2", "torch", None, "vocab"),
        ("t5", "torch", None, "vocab"),
        ("bart", "torch", None, "allowed"),
    ],
)
def test_results_equal_a_plain_search_over_transformers(index, tmp_path, kind, backend, config, normalize):
    pytest.importorskip("torch")
    folder = checkpoints.write(tmp_path, kind)
    if config == "split":
        config = support.make_mesh(1, 2, 4, names=("data", "index", "model"))
    options = {"backend": backend, "config": config, "normalize": normalize, "beam_size": 5, "batch_size": 4}
    requests = [{"prompt": prompt} for prompt in checkpoints.PROMPTS[:3]]
    requests[1]["exclude"] = [f"item-{row}" for row in range(30)]
    answers = Retriever(index, checkpoint=folder, **options).retrieve(requests)
    model = checkpoints.load_torch(folder)
    table = checkpoints.token_map(folder)
    for request, answer in zip(requests, answers, strict=True):
        ids = IDS[len(request.get("exclude", ())) :]
        assert ranked(answer) == checkpoints.beam_search(
            model, request["prompt"], ids, table, 5, normalize=normalize
        )


@pytest.mark.torch
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_answer_follows_its_prefix(index, tmp_path, kind, backend):
    pytest.importorskip("torch")
    folder = checkpoints.write(tmp_path, kind)
    retriever = Retriever(index, checkpoint=folder, backend=backend, beam_size=5, id_prefix="<|sid_begin|>")
    (answer,) = retriever.retrieve([{"prompt": [5, 14]}])
    assert len(answer["results"]) == 5
    for result in answer["results"]:
        tokens = checkpoints.token_map(folder)[np.arange(4), result["tokens"]]
        logits = checkpoints.logits_after(checkpoints.load_torch(folder), [5, 14], [[BEGIN, *tokens]])[0, 1:]
        score = sum(reference.log_softmax(logits[level])[token] for level, token in enumerate(tokens))
        assert result["score"] == pytest.approx(score, abs=1e-3)


@pytest.mark.torch
def test_both_backends_draw_the_same_samples_whatever_the_batch(index, folder):
    pytest.importorskip("torch")
    requests = [{"prompt": prompt} for prompt in checkpoints.PROMPTS]
    first, second = (
        Retriever(index, checkpoint=folder, backend=backend, batch_size=size, num_samples=3).retrieve(
            requests
        )
        for backend, size in [("jax", 4), ("torch", 2)]
    )
    for one, other in zip(first, second, strict=True):
        assert ranked(one) == [(tuple(result["tokens"]), result["score"]) for result in other["results"]]


@pytest.mark.torch
@pytest.mark.parametrize("backend", BACKENDS)
def test_reasoning_before_an_index(index, folder, backend):
    pytest.importorskip("torch")
    options = {
        "reasoning_delimiter": "is",
        "reasoning_budget": 2,
        "id_prefix": "<|sid_begin|>",
        "beam_size": 3,
    }
    retriever = Retriever(index, checkpoint=folder, backend=backend, **options)
    (answer,) = retriever.retrieve([{"prompt": [5, 14], "exclude": [f"item-{row}" for row in range(40)]}])
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert len(answer["results"]) == 3
    for result in answer["results"]:
        (row,) = (int(item.removeprefix("item-")) for item in result["items"])
        assert row >= 40 and result["tokens"] == IDS[row].tolist()
        written = f"{result['reasoning']} is <|sid_begin|> {''.join(checkpoints.spell(IDS[row]))}"
        tokens = library.encode(written).ids
        logits = checkpoints.logits_after(checkpoints.load_torch(folder), [5, 14], [tokens])[0]
        score = sum(reference.log_softmax(logits[place])[token] for place, token in enumerate(tokens))
        assert result["score"] == pytest.approx(score, abs=1e-3)


@pytest.mark.torch
def test_torch_refuses_a_model_axis(index, folder):
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match="model axis"):
        Retriever(
            index,
            checkpoint=folder,
            backend="torch",
            config=support.make_mesh(1, 2, names=("index", "model")),
        )


@pytest.mark.torch
def test_torch_refuses_to_make_up_missing_weights(index, tmp_path):
    pytest.importorskip("torch")
    folder = checkpoints.write_with_numpy(tmp_path, tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"lacks the weight lm_head\.weight"):
        Retriever(index, checkpoint=folder, backend="torch")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=pytest.mark.torch)])
def test_candidates_get_the_scores_of_one_pass(index, folder, backend):
    if backend == "torch":
        pytest.importorskip("torch")
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end_token = load_tokenizer(folder, None).end_token
    texts = [checkpoints.WORDS[-1], " ".join(checkpoints.WORDS[-3:])]
    outputs = checkpoints.token_map(folder)[np.arange(4), IDS[:2]].tolist()
    outputs += [[*library.encode(text, add_special_tokens=False).ids, end_token] for text in texts]
    checkpoint = models.load_checkpoint(folder)
    prompts = checkpoints.padded([[5, 6]] * len(outputs))
    logits = np.asarray(
        jax.jit(checkpoint.logits)(checkpoint.params, *prompts, checkpoints.padded(outputs)[0])
    )
    expected = [
        sum(reference.log_softmax(own[at])[token] for at, token in enumerate(tokens))
        for own, tokens in zip(logits, outputs, strict=True)
    ]

    lists = [["item-0", "item-1"], [{"text": text} for text in texts]]
    retriever = Retriever(index, checkpoint=folder, backend=backend, batch_size=1)
    of_items, of_texts = retriever.retrieve([{"prompt": [5, 6], "candidates": each} for each in lists])
    scores = {result["items"][0]: result["score"] for result in of_items["results"]}
    scores |= {result["text"]: result["score"] for result in of_texts["results"]}
    assert scores == pytest.approx(dict(zip([*lists[0], *texts], expected, strict=True)), abs=1e-3)


def test_offsets_that_the_names_contradict_are_refused_for_bare_integers(folder):
    with pytest.raises(ValueError, match="code 1 of level 0 the token <a_10>"):
        Retriever(sd.build_index(IDS), checkpoint=folder, level_offsets=[24, 36, 48, 60])
