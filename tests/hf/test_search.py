"""`hf.beam_search` and `hf.sample` against plain searches over transformers' logits, taken with no cache."""

import copy
import dataclasses
import functools
import importlib
import itertools

import jax
import numpy as np
import pytest
import tokenizers
from jax.sharding import AxisType

import static_dist as sd
from static_dist import grammar, sharding
from tests import checkpoints, reference, support
from tests.hf.constraints import NoRepeats

torch = pytest.importorskip("torch", reason="needs the torch extra; see make test-torch")
transformers = importlib.import_module("transformers")
hf = importlib.import_module("static_dist.hf")
SHARING_TYPES = importlib.import_module("static_dist.hf._architectures").SHARING_TYPES
pytestmark = pytest.mark.torch

IDS = checkpoints.catalog()
PROMPTS = checkpoints.PROMPTS
BEAMS = 5


@pytest.fixture(scope="module")
def constraint():
    return support.place(sd.build_index(IDS, checkpoints.CODES), None)


def assert_found(result, expected, request, tolerance=1e-3):
    found = support.found(result, request)
    assert [one_id for one_id, _ in found] == [one_id for one_id, _ in expected]
    np.testing.assert_allclose(
        [score for _, score in found], [score for _, score in expected], atol=tolerance
    )


def assert_plain(result, model, table, *, prompts=PROMPTS, ids=IDS, beam_size=BEAMS, **options):
    for request, prompt in enumerate(prompts):
        assert_found(
            result, checkpoints.beam_search(model, prompt, ids, table, beam_size, **options), request
        )


@pytest.mark.parametrize("normalize", ["vocab", "level", pytest.param("allowed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", checkpoints.KINDS)
def test_each_family_equals_the_plain_search(tiny, constraint, kind, normalize):
    model, table = tiny(kind)
    result = hf.beam_search(model, constraint, PROMPTS, beam_size=BEAMS, token_map=table, normalize=normalize)
    assert_plain(result, model, table, normalize=normalize)


def calls_of(model):
    """Starts recording the shape of the tokens in each call of a causal model."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    return shapes


def plain_step(model, prompts):
    """`step`, `cache` and `first_logits` for our JAX search: a callback that runs each beam whole, with no cache."""
    size = model.config.vocab_size

    def on_host(history, position):
        answers = np.asarray(history)[..., 1 : int(position) + 1]
        logits = [
            checkpoints.logits_after(model, *each)[:, -1] for each in zip(prompts, answers, strict=True)
        ]
        return np.array(logits, np.float32)

    def step(params, history, tokens, position):
        history = history.at[..., position].set(tokens)
        shape = jax.ShapeDtypeStruct((*tokens.shape, size), np.float32)
        return jax.pure_callback(on_host, shape, history, position), history

    history = np.zeros((len(prompts), 16), np.int32)
    return step, history, on_host(history[:, None], 0)[:, 0]


def assert_same(result, expected):
    for field in dataclasses.fields(expected):
        if field.name != "model_calls":
            ours, theirs = (np.asarray(getattr(each, field.name), float) for each in (result, expected))
            np.testing.assert_allclose(ours, theirs, atol=1e-3, err_msg=field.name)


def random_model(model_type, **settings):
    sizes = {
        "vocab_size": 70,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 1,
        "num_hidden_layers": 2,
    }
    sizes |= {"hidden_size": 32, "num_attention_heads": 4, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return checkpoints.on_gpu_if_any(transformers.AutoModelForCausalLM.from_config(config).eval())


LLAMA_LIKE = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARING = {
    "gemma2": {"final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "granite": {"logits_scaling": 3.0},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
}
OTHERS = {
    "bloom": {},  # ALiBi, and no position ids
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "init_std": 0.3},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3},
    "mamba": {"state_size": 4},  # recurrent
    "lfm2": {**LLAMA_LIKE, "layer_types": ["conv", "full_attention"]},
    "roberta": {"is_decoder": True, "intermediate_size": 32, "pad_token_id": 69},  # positions start after it
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32, "intermediate_size": 32},
    "openai-gpt": {},  # no cache
}


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in ("granite", "bloom", "mamba", "roberta") else pytest.mark.slow)
        for name in (*SHARING_TYPES, *OTHERS)
    ],
)
def test_other_architectures(tiny, constraint, model_type):
    settings = OTHERS.get(model_type, LLAMA_LIKE | SHARING.get(model_type, {}))
    model = random_model(model_type, **settings)
    _, table = tiny("llama")
    calls = calls_of(model)
    result = hf.beam_search(model, constraint, PROMPTS, beam_size=BEAMS, token_map=table, normalize="level")
    assert (calls[-1][0] == len(PROMPTS)) == (model_type in SHARING_TYPES)
    assert_plain(result, model, table, normalize="level")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["gpt2", "mistral", "bart"])
def test_padding_on_either_side(tiny, constraint, kind, side):
    model, table = tiny(kind)
    tokens, lengths = checkpoints.padded(PROMPTS)
    mask = np.arange(tokens.shape[1]) < lengths[:, None]
    if side == "left":
        mask = mask[:, ::-1].copy()
        tokens = np.zeros_like(tokens)
        tokens[mask] = np.concatenate(PROMPTS)
    inputs = {"input_ids": torch.tensor(tokens), "attention_mask": torch.tensor(mask).long()}
    assert_plain(hf.beam_search(model, constraint, **inputs, beam_size=BEAMS, token_map=table), model, table)
    with pytest.raises(ValueError, match="pass attention_mask"):
        hf.beam_search(model, constraint, tokens, beam_size=BEAMS, token_map=table)


@pytest.mark.parametrize("kind", ["llama", "mistral", "t5"])
def test_a_prompt_runs_once_and_a_tail_takes_one_call(tiny, kind):
    model, _ = tiny(kind)
    model = copy.deepcopy(model)
    ids = np.random.default_rng(0).integers(0, 12, (30, 8))
    ids[:, 0] = np.arange(30) % 12
    ids[:, 1] = np.arange(30) // 12
    calls = calls_of(model.get_decoder())
    outputs = []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: outputs.append(logits.shape))
    constraint = support.place(sd.build_index(ids), None)
    result = hf.beam_search(model, constraint, PROMPTS, beam_size=BEAMS, offsets=30)
    batch = len(PROMPTS)
    rows = (
        [(batch, BEAMS), (batch, 6 * BEAMS)] if kind == "llama" else [(batch * BEAMS, 1), (batch * BEAMS, 6)]
    )
    assert calls[-2:] == rows and calls[0][0] == batch and outputs[0][:2] == (batch, 1)
    assert result.model_calls == 2 == len(outputs) - 1
    assert_plain(result, model, np.tile(30 + np.arange(12), (8, 1)), ids=ids)


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_only_the_codes_rows_of_the_output_layer_are_used(tiny, constraint, kind):
    model, table = tiny(kind)
    widths = set()

    def record(module, _, output):
        if isinstance(module, transformers.GenerationMixin):
            widths.add(output.logits.shape[-1])

    with torch.nn.modules.module.register_module_forward_hook(record):
        hf.beam_search(model, constraint, PROMPTS, beam_size=BEAMS, token_map=table, normalize="level")
    assert widths == {(table >= 0).sum()}
    assert model.get_output_embeddings().out_features == model.config.vocab_size


def test_models_that_change_their_logits_or_are_wrapped(tiny, constraint):
    original, table = tiny("llama")

    class Tilted(type(original)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits + torch.arange(self.config.vocab_size, device=self.device) / 10
            return output

    class Wrapper(torch.nn.Module):
        def __init__(self, wrapped):
            super().__init__()
            self.wrapped = wrapped

        def forward(self, **inputs):
            return self.wrapped(**inputs)

    tilted = Tilted(original.config).eval()
    tilted.load_state_dict(original.state_dict())
    hooked = copy.deepcopy(original)
    hooked.lm_head.register_forward_hook(lambda _, __, logits: logits.flip(-1))
    for model, same in ((tilted, tilted), (hooked, hooked), (Wrapper(original), original)):
        result = hf.beam_search(
            model, constraint, PROMPTS, beam_size=BEAMS, token_map=table, normalize="level"
        )
        assert_plain(result, same, table, normalize="level")


def test_training_mode_adds_no_noise_and_is_kept(tiny, constraint):
    original, table = tiny("gpt2")
    model = copy.deepcopy(original).train()
    model.transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    assert_plain(
        hf.beam_search(model, constraint, PROMPTS, beam_size=BEAMS, token_map=table), original, table
    )
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types(tiny, constraint, dtype):
    model, table = tiny("llama")
    result = hf.beam_search(
        copy.deepcopy(model).to(dtype), constraint, PROMPTS, beam_size=BEAMS, token_map=table
    )
    assert result.valid.all()
    for one_id, score in support.found(result, 1):
        assert score == pytest.approx(
            checkpoints.teacher_forced_score(model, PROMPTS[1], one_id, table), abs=0.3
        )


def test_nan_is_reported(tiny, constraint):
    model, table = tiny("t5-gated")
    model = copy.deepcopy(model)
    model.lm_head.weight.data[5] = torch.nan  # not a code's row
    result = hf.beam_search(model, constraint, PROMPTS, beam_size=BEAMS, token_map=table)
    assert result.saw_nan.all() and not result.valid.any()


@pytest.mark.parametrize("kind", ["llama", "t5", "bart"])
def test_a_decoder_prefix(tiny, constraint, kind):
    model, table = tiny(kind)
    model = copy.deepcopy(model)
    model.generation_config.forced_bos_token_id = 4
    by_default = [4] if model.config.is_encoder_decoder else []
    for given, prefix in (([3, 9], [3, 9]), ([], []), (None, by_default)):
        result = hf.beam_search(
            model, constraint, PROMPTS, beam_size=BEAMS, token_map=table, decoder_prefix=given
        )
        for one_id, score in support.found(result, 1):
            tokens = table[np.arange(4), one_id]
            logits = checkpoints.logits_after(model, PROMPTS[1], [[*prefix, *tokens[:-1]]])[0, -4:]
            expected = torch.tensor(logits).log_softmax(-1)[np.arange(4), tokens].sum()
            assert score == pytest.approx(expected.item(), abs=1e-3)


def test_on_a_mesh_restricted_and_with_a_width_for_each_level(tiny):
    excluded = [list(range(0, 50, 2)), [], list(range(len(IDS))), list(range(2, len(IDS)))]
    constraint = support.place(sd.build_index(IDS, checkpoints.CODES), (2, 4)).restrict(exclude=excluded)
    widths = [3, 8, 4, 4]
    for kind in ("llama", "qwen2", "t5"):
        model, table = tiny(kind)
        result = hf.beam_search(model, constraint, PROMPTS, beam_size=widths, token_map=table)
        for request, gone in enumerate(excluded):
            left = np.delete(IDS, gone, 0)
            expected = (
                checkpoints.beam_search(model, PROMPTS[request], left, table, widths) if len(left) else []
            )
            assert_found(result, expected, request)


@pytest.mark.parametrize("length_penalty", [pytest.param(0, marks=pytest.mark.slow), 1.5])
def test_ids_of_varying_length(tiny, length_penalty):
    rng = np.random.default_rng(0)
    ids = [rng.integers(2, 9, rng.integers(1, 10)).tolist() for _ in range(25)]
    constraint = support.place(
        sd.build_index(ids, 100, end_token=1), None
    )  # more tokens than the models have
    for kind in ("llama", "qwen2", "bart"):
        model, _ = tiny(kind)
        result = hf.beam_search(
            model, constraint, PROMPTS[:2], beam_size=BEAMS, length_penalty=length_penalty
        )
        for request, prompt in enumerate(PROMPTS[:2]):
            after = functools.partial(last_logits, model, prompt)
            assert_found(result, reference.varying_search(ids, 1, after, BEAMS, length_penalty), request)


def last_logits(model, prompt, answer):
    return checkpoints.logits_after(model, prompt, [answer])[0, -1]


def test_a_grammar(tiny, tokenizer_file):
    constraint = grammar.from_regex("(yes|ab|12){1,2}", tokenizer_file, end_token=0, max_length=7)
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    pieces = {token: tokenizer.decode([token]) for token in range(2, tokenizer.get_vocab_size())}

    def spellings(text):
        starts = [token for token, piece in pieces.items() if piece and text.startswith(piece)]
        return (
            [[token, *rest] for token in starts for rest in spellings(text[len(pieces[token]) :])]
            if text
            else [[]]
        )

    ids = [
        row
        for first in ("yes", "ab", "12")
        for then in ("yes", "ab", "12", "")
        for row in spellings(first + then)
    ]
    model, _ = tiny("llama", vocab_size=tokenizer.get_vocab_size() + 3)
    result = hf.beam_search(model, constraint, PROMPTS[:2], beam_size=BEAMS)
    for request, prompt in enumerate(PROMPTS[:2]):
        after = functools.partial(last_logits, model, prompt)
        assert_found(result, reference.varying_search(ids, 0, after, BEAMS), request)


def test_a_users_constraint(tiny):
    model, table = tiny("qwen3")
    ids = [
        row
        for row in itertools.permutations(range(checkpoints.CODES), 4)
        if (table[range(4), row] >= 0).all()
    ]
    result = hf.beam_search(model, NoRepeats(), PROMPTS[:1], beam_size=BEAMS, token_map=table)
    assert_plain(result, model, table, prompts=PROMPTS[:1], ids=ids)


def test_reasoning_first(tiny, constraint):
    model, table = tiny("llama")
    size = model.config.vocab_size
    options = {"vocab_size": size, "end_token": checkpoints.END, "token_map": table}
    reasoning = sd.reason_first(constraint, delimiter=[3], budget=2, **options)
    result = hf.beam_search(model, reasoning, PROMPTS, beam_size=BEAMS)
    step, history, first_logits = plain_step(model, PROMPTS)
    assert result.valid.all()
    assert_same(result, sd.beam_search(step, None, history, reasoning, first_logits, beam_size=BEAMS))


def test_stopping_early(tiny, constraint):
    model, table = tiny("llama")
    options = {"beam_size": BEAMS, "token_map": table, "stop_early": True}
    result = hf.beam_search(model, constraint, PROMPTS, **options)
    step, history, first_logits = plain_step(model, PROMPTS)
    expected = sd.beam_search(step, None, history, constraint, first_logits, **options)
    assert_same(result, expected)
    assert result.model_calls == expected.model_calls < 3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        pytest.param("t5", {"temperature": 0.7, "distinct": True}, marks=pytest.mark.slow),
        pytest.param("mistral", {"top_k": 3, "top_p": 0.9, "normalize": "level"}, marks=pytest.mark.slow),
        pytest.param("bart", {"resample": True}, marks=pytest.mark.slow),
    ],
)
def test_samples_equal_those_of_the_jax_search(tiny, constraint, kind, options):
    model, table = tiny(kind)
    options = {"key": 7, "num_samples": BEAMS, "token_map": table, **options}
    result = hf.sample(model, constraint, PROMPTS, **options)
    step, history, first_logits = plain_step(model, PROMPTS)
    assert result.valid.all()
    assert_same(result, sd.sample(step, None, history, constraint, first_logits, **options))


@pytest.mark.parametrize("axes", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)])
def test_samples_are_the_same_on_a_mesh(tiny, constraint, axes):
    model, table = tiny("llama")
    mesh = support.make_mesh(2, 4, types=(axes, axes))
    placed = sharding.place(sd.build_index(IDS, checkpoints.CODES), mesh, copy_bytes=0)
    options = {"key": 7, "num_samples": BEAMS, "token_map": table}
    assert_same(
        hf.sample(model, placed, PROMPTS, **options), hf.sample(model, constraint, PROMPTS, **options)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[5], []]}, "prompt 1 is empty"),
        ({"input_ids": [5, 6]}, r"input_ids must be \[batch, tokens\]"),
        ({"input_ids": "some text"}, r"input_ids must be \[batch, tokens\]"),
        ({"input_ids": [[5, 600]]}, "prompt 0 has the token 600"),
        ({"input_ids": [[5.5]]}, "must hold integers"),
        ({"input_ids": [[5] * 1030]}, "has 1,024 positions"),
        ({"attention_mask": [[1]]}, "attention_mask must have the shape"),
        ({"decoder_prefix": [-1]}, "decoder_prefix has the token -1"),
        ({"token_map": None, "offsets": 60}, "too few for 12 codes"),
        ({"token_map": np.arange(100, 112)[None]}, "token_map has the token 111"),
        ({"model": "gpt2"}, "model must be a transformers model"),
    ],
)
def test_bad_input_is_named(tiny, constraint, arguments, message):
    model, table = tiny("gpt2")
    usual = {"model": model, "constraint": constraint, "input_ids": PROMPTS, "token_map": table}
    with pytest.raises(ValueError, match=message):
        hf.beam_search(**usual | arguments, beam_size=BEAMS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_pretrained_models(constraint, name):
    model = checkpoints.load_torch(support.hub_model(name))
    texts = ["The capital of France is", "Yes"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    table = np.random.default_rng(0).permutation(np.arange(500, 548)).reshape(4, 12)
    for normalize in ("vocab", "level"):
        result = hf.beam_search(
            model, constraint, prompts, beam_size=BEAMS, token_map=table, normalize=normalize
        )
        assert_plain(result, model, table, prompts=prompts, normalize=normalize)
