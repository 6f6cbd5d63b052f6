"""The logits processor inside transformers' `generate`, and the result that it makes of the output."""

import importlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from jax.sharding import AxisType

import static_dist as sd
from static_dist import grammar, sharding
from tests import checkpoints, reference, support
from tests.hf.constraints import NoRepeats

torch = pytest.importorskip("torch", reason="needs the torch extra; see make test-torch")
transformers = importlib.import_module("transformers")
hf = importlib.import_module("static_dist.hf")
pytestmark = pytest.mark.torch

NAMES = [
    "Paris",
    "Paris, Texas",
    "Oslo",
    "New York",
    "New York City",
    "New Delhi",
    "San Pedro de Atacama",
    "Lima",
]
PROMPTS = ["The capital of France is", "I moved to", "The largest city in the United States of America is"]


@pytest.fixture(
    scope="module",
    params=["distilbert/distilgpt2", pytest.param("google-t5/t5-small", marks=pytest.mark.slow)],
)
def loaded(request):
    name = support.hub_model(request.param)
    causal = "gpt" in name
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left" if causal else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    return name, tokenizer, kind.from_pretrained(name), inputs, inputs["input_ids"].shape[1] if causal else 1


def generate(loaded, **options):
    _, tokenizer, model, inputs, _ = loaded
    torch.manual_seed(0)
    return model.generate(
        **inputs, **{"max_new_tokens": 12, "pad_token_id": tokenizer.pad_token_id} | options
    ).tolist()


def test_the_processor_equals_a_callback_over_a_dictionary(loaded):
    _, tokenizer, _, _, start = loaded
    ids, end = (
        tokenizer([" " + name for name in NAMES], add_special_tokens=False)["input_ids"],
        tokenizer.eos_token_id,
    )
    excluded = [[0], [], [3, 4]]
    tries = [
        reference.children([[*row, end] for n, row in enumerate(ids) if n not in gone]) for gone in excluded
    ]
    processor = hf.LogitsProcessor(
        support.place(sd.build_index(ids, end_token=end), (1, 2)).restrict(exclude=excluded)
    )

    def allowed(request, row):
        return sorted(tries[request].get(tuple(row[start:].tolist()), [end]))

    for options in (
        {"num_beams": 4, "num_return_sequences": 4},
        {},
        {"do_sample": True, "num_return_sequences": 3},
    ):
        beams = options.get("num_beams", 1) * (3 if "do_sample" in options else 1)
        callback = transformers.PrefixConstrainedLogitsProcessor(allowed, beams)
        expected = generate(loaded, logits_processor=[callback], **options)
        assert generate(loaded, logits_processor=[processor], **options) == expected
    assert generate(loaded, logits_processor=[processor], num_beams=3) == generate(
        loaded, prefix_allowed_tokens_fn=allowed, num_beams=3
    )


def test_ids_of_fixed_length_with_offsets(loaded):
    _, tokenizer, _, _, start = loaded
    ids, offsets, end = support.catalog("uniform", 3, 40, 50), [1000, 2000, 3000], tokenizer.eos_token_id
    constraint = sharding.place(sd.build_index(ids))
    processor = hf.LogitsProcessor(constraint, offsets=offsets, end_token=end, prompt_length=start)
    rows = generate(loaded, logits_processor=[processor], num_beams=4, num_return_sequences=4)
    assert {tuple(row[start:]) for row in rows} <= {(*row, end) for row in (ids + offsets).tolist()}
    with pytest.raises(ValueError, match="give end_token"):
        generate(loaded, logits_processor=[hf.LogitsProcessor(constraint, offsets=offsets)])


def test_finished_rows_may_go_on_past_the_longest_id():
    processor = hf.LogitsProcessor(sharding.place(sd.build_index([[1]], 3, end_token=2)), prompt_length=0)
    assert processor(torch.tensor([[1, 2, 2, 2]]), torch.zeros(1, 3)).tolist() == [[-np.inf, -np.inf, 0]]


def test_a_grammar_with_wide_masks():
    constraint = grammar.from_regex('"[^"]+"', support.hub_model("distilbert/distilgpt2"))
    rows = torch.tensor([[5, 1, 64], [5, 1, 1]])
    scores = torch.randn(2, 50_257)
    masked = hf.LogitsProcessor(constraint, prompt_length=1)(rows, scores)
    allowed = np.array(constraint.sequence_masks([[1, 64, 0], [1, 1, 0]])[:, 2])
    expected = scores.where(torch.from_numpy(allowed), -torch.inf)
    expected[1, constraint.end_token] = -1e9  # the pattern has no empty string, so this row can only end
    assert allowed[0].sum() > 40_000 and torch.equal(masked, expected)


def names(loaded, texts):
    """A constraint over `texts`, and a function from a result to each request's valid texts."""
    tokenizer = loaded[1]
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    by_id = dict(zip(map(tuple, ids), texts, strict=True))

    def read(result):
        return [[by_id[one_id] for one_id in valid] for valid in valid_ids(result)]

    return sharding.place(sd.build_index(ids, end_token=tokenizer.eos_token_id)), read


def valid_ids(result):
    tokens, lengths, valid = (np.asarray(field) for field in (result.tokens, result.lengths, result.valid))
    assert (tokens[~valid] == -1).all() and (np.asarray(result.scores)[~valid] == -np.inf).all()
    return [
        [tuple(tokens[request, slot, : lengths[request, slot]].tolist()) for slot in np.flatnonzero(slots)]
        for request, slots in enumerate(valid)
    ]


def checked(model, processor, input_ids, keep_repeats=False, **options):
    torch.manual_seed(0)
    input_ids = torch.as_tensor(input_ids, device=model.device)
    options = {"max_new_tokens": 8, "attention_mask": torch.ones_like(input_ids)} | options
    output = model.generate(input_ids, logits_processor=[processor], **options)
    return processor.result(output, input_ids, keep_repeats=keep_repeats)


SCORED = {"return_dict_in_generate": True, "output_scores": True, "length_penalty": 0.0}
IDS = checkpoints.catalog()
PROMPT = [checkpoints.PROMPTS[1]]


@pytest.mark.parametrize("scored", [SCORED, pytest.param({}, marks=pytest.mark.slow)])
def test_spare_beams_and_cut_offs_are_not_valid(loaded, scored):
    _, tokenizer, model, _, _ = loaded
    texts = [" Oslo", " Lima", " New York", " New York City", " Marrow Bay Harbour"]
    constraint, read = names(loaded, texts)
    processor = hf.LogitsProcessor(constraint)
    prompt = tokenizer(["Go to"])["input_ids"]
    wide = {"num_beams": 20, "num_return_sequences": 20, **scored}
    result = checked(model, processor, prompt, **wide)
    assert sorted(read(result)[0]) == sorted(texts) and result.valid.shape == (1, 20)
    if scored:
        ours = hf.beam_search(model, constraint, prompt, beam_size=20)
        assert read(result) == read(ours)
        np.testing.assert_allclose(result.scores, ours.scores, atol=1e-3)
    else:
        assert np.isnan(result.scores[0, :5]).all()
    sampled = read(checked(model, processor, prompt, do_sample=True, **wide))[0]
    assert sampled and len(set(sampled)) == len(sampled)
    short = [text for text in texts if len(tokenizer.tokenize(text)) < 3]
    assert sorted(read(checked(model, processor, prompt, max_new_tokens=3, **wide))[0]) == sorted(short)
    only_long = hf.LogitsProcessor(constraint.restrict(exclude=[[0, 1, 2, 3]]))
    assert read(checked(model, only_long, prompt, max_new_tokens=2)) == [[]]


def test_a_processor_can_be_used_again_on_a_longer_prompt(tiny):
    model, _ = tiny("gpt2")
    processor = hf.LogitsProcessor(sharding.place(sd.build_index([[20]], 30, end_token=checkpoints.END)))

    def answer(prompt):
        output = model.generate(
            torch.tensor([prompt], device=model.device), logits_processor=[processor], max_new_tokens=5
        )
        return output[0, len(prompt) :].tolist()

    for prompt in ([5, 6], [5, 6, 20, 9], [5, 6, 20, 9, 20, 9], [5, 6], [5, 6, 20], [5, 6]):
        assert answer(prompt) == [20, checkpoints.END]
    # One generation's whole output as the next one's prompt has the very tokens of a continuation.
    assert answer([5, 6, 20, checkpoints.END]) == [20, checkpoints.END]


@pytest.mark.parametrize("kind", ["index", "device", "host"])
def test_a_used_processor_can_be_pickled(tiny, tokenizer_file, kind):
    model, _ = tiny("llama", vocab_size=300)
    if kind == "index":
        index = sd.build_index([[1, 2], [3, 4], [4]], 5, end_token=0, fields={"price": [1, 2, 3]})
        processor = hf.LogitsProcessor(sharding.place(index).restrict(exclude=[[0]], where=["price < 3"]))
    else:
        processor = hf.LogitsProcessor(
            sharding.place(grammar.from_json_schema({"type": "boolean"}, tokenizer_file, path=kind))
        )
    (expected,) = valid_ids(checked(model, processor, PROMPT, eos_token_id=0))
    copy = pickle.loads(pickle.dumps(processor))
    assert len(expected) == 1 and valid_ids(checked(model, copy, PROMPT, eos_token_id=0)) == [expected]


@pytest.mark.parametrize("end_token", [None, checkpoints.END])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}, {"num_beams": 3, "do_sample": True}]
)
def test_a_request_with_nothing_allowed_spoils_no_other(tiny, options, end_token):
    model, _ = tiny("llama")
    constraint = sharding.place(sd.build_index([[1, 2], [3, 4]], 5)).restrict(exclude=[[], [0, 1]])
    processor = hf.LogitsProcessor(constraint, offsets=30, end_token=end_token)
    first, second = valid_ids(checked(model, processor, PROMPT * 2, max_new_tokens=2, **options))
    assert first in ([(1, 2)], [(3, 4)]) and second == []


def test_beam_sampling_and_independent_samples(tiny):
    model, _ = tiny("llama")
    processor = hf.LogitsProcessor(sharding.place(sd.build_index([[1, 2, 3], [4, 5, 6]])), offsets=30)
    options = {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 3}
    for scored in (SCORED, {}):
        found = valid_ids(checked(model, processor, PROMPT, num_beams=4, **options, **scored))
        assert sorted(found[0]) == [(1, 2, 3), (4, 5, 6)]
    assert len(valid_ids(checked(model, processor, PROMPT, keep_repeats=True, **options))[0]) == 4


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 4}, {"remove_invalid_values": True}]
)
@pytest.mark.parametrize(
    "setting",
    [
        {"min_length": 8},
        {"min_new_tokens": 7},
        {"no_repeat_ngram_size": 2},
        {"forced_bos_token_id": 3},
        {"suppress_tokens": [20]},
        {"bad_words_ids": [[20, 20]]},
    ],
)
def test_a_setting_that_rules_out_every_id_is_named(tiny, setting, options):
    model, _ = tiny("bart")
    index = sd.build_index([[20, 20, 20], [20, 20, 20, 21]], 30, end_token=checkpoints.END)
    processor = hf.LogitsProcessor(sharding.place(index))
    with pytest.raises(ValueError, match=next(iter(setting))):
        checked(model, processor, PROMPT, **setting, **options)


def test_settings_that_rule_out_only_some_ids(tiny):
    model, _ = tiny("bart")
    index = sd.build_index([[20, 20, 20], [21, 22, 23, 21]], 30, end_token=checkpoints.END)
    processor = hf.LogitsProcessor(sharding.place(index))
    beams = {"num_beams": 2, "num_return_sequences": 2, **SCORED}
    assert valid_ids(checked(model, processor, PROMPT, no_repeat_ngram_size=2, **beams)) == [
        [(21, 22, 23, 21)]
    ]
    cut_off = checked(
        model, processor, PROMPT, forced_eos_token_id=checkpoints.END, max_new_tokens=4, **beams
    )
    assert valid_ids(cut_off) == [[(20, 20, 20)]]
    # Samples that come to a blocked token take it all the same, while others of their prompt can go on.
    samples = {"do_sample": True, "num_return_sequences": 30, "temperature": 50.0, "keep_repeats": True}
    found = valid_ids(checked(model, processor, PROMPT, no_repeat_ngram_size=2, **samples))[0]
    assert len(found) == 30 and len(set(found)) == 2


def test_a_forced_first_token_can_be_let_through(tiny):
    model, table = tiny("bart")
    constraint = sharding.place(sd.build_index(IDS, checkpoints.CODES))
    options = {"num_beams": 5, "num_return_sequences": 5, **SCORED}
    expected = hf.beam_search(model, constraint, PROMPT, beam_size=5, token_map=table, decoder_prefix=[3])
    processor = hf.LogitsProcessor(constraint, token_map=table, prompt_length=2)
    forced = checked(model, processor, PROMPT, forced_bos_token_id=3, max_new_tokens=5, **options)
    start = torch.tensor([[checkpoints.END, 3]], device=model.device)
    plain = hf.LogitsProcessor(constraint, token_map=table)
    given = checked(model, plain, PROMPT, decoder_input_ids=start, max_new_tokens=4, **options)
    for result in (forced, given):
        assert valid_ids(result) == valid_ids(expected)
        np.testing.assert_allclose(result.scores, expected.scores, atol=1e-3)
    with pytest.raises(ValueError, match="prompt_length is 2"):
        checked(model, processor, PROMPT)
    with pytest.raises(ValueError, match="forced_eos_token_id"):
        checked(model, plain, PROMPT, max_new_tokens=4, forced_eos_token_id=checkpoints.END)


@pytest.mark.parametrize("shape", [pytest.param(None, marks=pytest.mark.slow), (2, 4)])
def test_a_token_map_and_a_users_constraint(tiny, shape):
    model, table = tiny("llama")
    mesh = shape and support.make_mesh(*shape, types=(AxisType.Explicit,) * 2)
    placed = sharding.place(sd.build_index(IDS, checkpoints.CODES), mesh, copy_bytes=0)
    constraint = sd.intersect(placed, NoRepeats())
    allowed = [row for row in IDS.tolist() if len(set(row)) == len(row)]
    prompts = [checkpoints.PROMPTS[0][:3], checkpoints.PROMPTS[1]]
    options = {"num_beams": 60, "num_return_sequences": 60, "max_new_tokens": 4, **SCORED}
    result = checked(model, hf.LogitsProcessor(constraint, token_map=table), prompts, **options)
    for request, prompt in enumerate(prompts):
        support.assert_found(result, checkpoints.beam_search(model, prompt, allowed, table, 60), request)


def test_reasoning_first(tiny):
    model, table = tiny("llama")
    answer = sharding.place(sd.build_index(IDS, checkpoints.CODES))
    sizes = {"vocab_size": model.config.vocab_size, "end_token": checkpoints.END}
    constraint = sd.reason_first(answer, delimiter=[3], budget=2, token_map=table, **sizes)
    options = {"do_sample": True, "num_return_sequences": 40, "keep_repeats": True}
    result = checked(
        model, hf.LogitsProcessor(constraint), PROMPT, max_new_tokens=constraint.length, **options
    )
    assert result.valid.all()
    assert set(map(tuple, constraint.answers(result.tokens)[0].tolist())) <= set(map(tuple, IDS.tolist()))


def test_the_last_check_of_a_schema_is_applied(tokenizer_file):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file)
    constraint = grammar.from_json_schema(
        {"type": "object", "minProperties": 2}, tokenizer_file, end_token=0, max_length=20, path="host"
    )
    rows = [[5, *tokenizer.encode(text), 0] for text in ('{"a":1,"a":2}', '{"a":1,"b":2}')]
    result = hf.LogitsProcessor(constraint).result(torch.tensor(rows), [[5], [5]])
    assert result.valid.tolist() == [[False], [True]]


def test_a_model_may_lack_tokens_that_no_id_uses():
    constraint = sharding.place(sd.build_index([[1], [3, 1]], 100, end_token=2))
    masked = hf.LogitsProcessor(constraint)(torch.tensor([[0]]), torch.zeros(1, 4))
    assert masked.tolist() == [[-np.inf, 0, -np.inf, 0]]
    with pytest.raises(ValueError, match="3 columns"):
        hf.LogitsProcessor(constraint)(torch.tensor([[0]]), torch.zeros(1, 3))


def test_assisted_generation(tiny):
    model, table = tiny("llama")
    constraint = sharding.place(sd.build_index(IDS, checkpoints.CODES))
    options = {"token_map": table, "end_token": checkpoints.END, "prompt_length": len(PROMPT[0])}
    found = checked(
        model, hf.LogitsProcessor(constraint, **options), PROMPT, assistant_model=tiny("qwen3")[0]
    )
    assert valid_ids(found) == [[checkpoints.beam_search(model, PROMPT[0], IDS, table, 1)[0][0]]]


def test_jax_is_told_to_leave_the_gpu_to_pytorch():
    program = (
        "import os, static_dist.hf, jax; jax.config.update('jax_num_cpu_devices', 2);"  # fails once JAX has started
        "from jaxlib import xla_client; print(xla_client.generate_pjrt_gpu_plugin_options()['preallocate'])"
    )
    environment = {name: value for name, value in os.environ.items() if "PREALLOCATE" not in name}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "False\n"


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    support.hub_model("openai-community/gpt2")
    (tmp_path / "names").write_text("\n".join(NAMES))
    arguments = ["benchmarks.text", f"--names={tmp_path / 'names'}", "--seconds=0", "--only=names,processor"]
    output = subprocess.check_output([sys.executable, "-m", *arguments], cwd=support.ROOT, text=True)
    assert "| prefix_allowed_tokens_fn |" in output
