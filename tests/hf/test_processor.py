"""Against transformers: the logits processor, and the example's model. `make test-torch` runs these."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import static_dist as sd
from examples.language import smollm
from static_dist import grammar, sharding
from tests import reference, support

transformers = pytest.importorskip("transformers", reason="needs the torch extra; see make test-torch")
torch, hf = map(pytest.importorskip, ("torch", "static_dist.hf"))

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


@pytest.fixture(scope="module", params=["distilbert/distilgpt2", "google-t5/t5-small"])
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
    rows, scores = torch.tensor([[5, 1, 64], [5, 1, 1]]), torch.randn(2, 50_257)
    masked = hf.LogitsProcessor(constraint, prompt_length=1)(rows, scores)
    allowed = np.array(constraint.sequence_masks([[1, 64, 0], [1, 1, 0]])[:, 2])
    allowed[1, constraint.end_token] = True
    assert allowed[0].sum() > 40_000 and torch.equal(
        masked, scores.where(torch.from_numpy(allowed), -torch.inf)
    )


def test_the_example_model_gives_the_same_logits():
    name = support.hub_model(smollm.DEFAULT)
    theirs, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        smollm.load(name, 4),
    )
    prompts, beams = (
        [[504, 3575, 282, 4649, 314], [57, 2606]],
        np.array([[[7042, 30], [260, 2240]], [[346, 17], [288, 919]]]),
    )
    logits, shared, cache = jax.jit(ours.prefill)(
        ours.params, np.array([prompts[0], prompts[1] + [0] * 3]), np.array([5, 2])
    )
    found, cache = [np.repeat(logits[:, None], 2, 1)], ours.reorder(cache, jax.numpy.zeros((2, 2), int))
    for position in (1, 2):
        logits, cache = jax.jit(ours.step)(shared, cache, beams[:, :, position - 1], position)
        found.append(logits)
    for request, beam in np.ndindex(2, 2):
        with torch.no_grad():
            expected = theirs(torch.tensor([prompts[request] + beams[request, beam].tolist()])).logits[0, -3:]
        np.testing.assert_allclose(np.array(found)[:, request, beam], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("examples.language.from_list --names={} --beam_size=1", "Oslo"),
        ("examples.language.with_schema --num_samples=1 --max_length=30", '"coastal"'),
        ("benchmarks.text --names={} --seconds=0 --only=names,processor", "| prefix_allowed_tokens_fn |"),
    ],
)
def test_the_examples_and_the_benchmark_run(command, expected, tmp_path):
    support.hub_model(smollm.DEFAULT)
    (tmp_path / "names").write_text("\n".join(NAMES))
    arguments = [sys.executable, "-m", *command.format(tmp_path / "names").split()]
    assert expected in subprocess.check_output(arguments, cwd=support.ROOT, text=True)
