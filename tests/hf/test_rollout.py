"""Real steps of TRL's GRPOTrainer, on constrained samples."""

import importlib

import numpy as np
import pytest

import static_dist as sd
from tests import checkpoints, support

torch = pytest.importorskip("torch", reason="needs the torch extra; see make test-torch")
trl = pytest.importorskip("trl", reason="needs the trl extra; see make test-torch")
datasets = importlib.import_module("datasets")
transformers = importlib.import_module("transformers")
hf = importlib.import_module("static_dist.hf")
pytestmark = pytest.mark.torch

IDS = checkpoints.catalog()
TEXTS = ["user bought red comb", "next item ?", "what is soap , user ?", "blue"]
COMMA = checkpoints.WORDS.index(",")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def placed():
    return support.place(sd.build_index(IDS, checkpoints.CODES, fields={"n": np.arange(len(IDS))}), None)


def train(folder, rollout, prompts, tmp_path, *, reward=len, prefix=(), peft_config=None, **settings):
    """Trains, and checks each rollout against the weights of its moment. Gives (prompt, tokens, items, reward)."""
    drawn = []

    def checked(prompts, trainer):
        output = rollout(prompts, trainer)
        assert output["prompt_ids"] == [
            [*tokens, *prefix] for tokens in trainer._tokenize_prompts(prompts)[0]
        ]
        rows = zip(
            *(output[key] for key in ("prompt_ids", "completion_ids", "logprobs", "env_mask")), strict=True
        )
        for prompt, completion, log_probs, mask in rows:
            with torch.no_grad():
                logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            own = (logits / trainer.temperature).log_softmax(-1)[range(len(completion)), completion]
            np.testing.assert_allclose(log_probs, own.numpy() * mask, atol=1e-3)
        return output

    def rewards(prompts, completion_ids, drawn_items, **_):
        values = [float(reward(items)) for items in drawn_items]
        drawn.extend(zip(prompts, completion_ids, drawn_items, values, strict=True))
        return values

    usual = {"max_steps": 3, "per_device_train_batch_size": 8, "num_generations": 4, "learning_rate": 1e-2}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    trainer = trl.GRPOTrainer(
        checkpoints.load_torch(folder),
        rewards,
        trl.GRPOConfig(str(tmp_path), **usual | quiet | settings),
        datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        rollout_func=checked,
        peft_config=peft_config,
    )
    trainer.train()
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    return drawn


def test_single_items_are_allowed_and_the_reward_rises(folder, placed, tmp_path):
    table = checkpoints.token_map(folder)
    rollout = hf.make_rollout(placed, token_map=table, decoder_prefix=[3])
    options = {"max_steps": 12, "temperature": 1.5, "per_device_train_batch_size": 16, "num_generations": 8}
    drawn = train(folder, rollout, TEXTS, tmp_path, reward=lambda items: items[0] < 30, prefix=[3], **options)
    assert len(drawn) == 12 * 16
    for _, tokens, [item], _ in drawn:
        assert tokens == table[range(4), IDS[item]].tolist()
    rewards = [reward for *_, reward in drawn]
    assert np.mean(rewards[:32]) + 0.2 < np.mean(rewards[-32:])


def test_lists_under_each_conversations_rules_with_an_adapter(folder, placed, tmp_path):
    table = checkpoints.token_map(folder)
    lists = sd.list_of(placed, 3, separator=[COMMA], token_map=table)
    most = dict(zip(TEXTS, [40, 3, 2, 0], strict=True))

    def with_rules(prompts):
        values = [{"most": most[prompt[0]["content"]]} for prompt in prompts]
        return lists.over(placed.restrict(where=["n < $most"] * len(prompts), values=values))

    prompts = [[{"role": "user", "content": text}] for text in TEXTS]
    adapter = importlib.import_module("peft").LoraConfig(r=2, task_type="CAUSAL_LM")
    options = {"reward": lambda items: sum(items[0]) if items else 0, "peft_config": adapter, "top_k": 5}
    drawn = train(folder, hf.make_rollout(with_rules), prompts, tmp_path, max_steps=4, **options)
    for prompt, tokens, items, _ in drawn:
        items, limit = [item for [item] in items], most[prompt[0]["content"]]
        assert len(set(items)) == len(items) == min(3, limit) and all(item < limit for item in items)
        spelled = [token for item in items for token in (COMMA, *table[range(4), IDS[item]])]
        assert tokens == (spelled[1:] or [checkpoints.END])


def test_ids_of_varying_length_end_in_their_end_token(folder, tmp_path):
    ids = [[12], [12, 13], [20, 22, 23], [21]]
    placed = support.place(sd.build_index(ids, end_token=checkpoints.END), None)
    drawn = train(folder, hf.make_rollout(placed), TEXTS, tmp_path, reward=sum)
    assert all(tokens == [*ids[item], checkpoints.END] for _, tokens, [item], _ in drawn)


@pytest.mark.parametrize("setting", [{"min_p": 0.1}, {"mask_truncated_completions": True}])
def test_settings_that_would_be_ignored_are_refused(folder, placed, tmp_path, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        train(folder, hf.make_rollout(placed), TEXTS, tmp_path, **setting)
