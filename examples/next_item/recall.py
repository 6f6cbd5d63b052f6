"""Puts the model's recall beside the most popular items, unconstrained decoding and TIGER's published figures."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import static_dist as sd
from examples.next_item import data, study
from examples.next_item.data import Folder, Request
from static_dist.models import load_checkpoint
from static_dist.retrieval import Retriever, evaluate

_KS = (5, 10)
_BEAM_SIZE = 20
_BATCH_SIZE = 32
_TOLERANCE = 1e-3
# On Beauty, from table 1 of Rajput et al., "Recommender Systems with Generative Retrieval" (arXiv:2305.05065).
_TIGER = {"Recall@5": "0.0454", "NDCG@5": "0.0321", "Recall@10": "0.0648", "NDCG@10": "0.0384"}


class Speller:
    """Turns items into the model's tokens, as transformers would."""

    def __init__(self, folder: Folder):
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder.checkpoint / "tokenizer.json"))
        self._names = data.read_spellings(folder)
        self.items = {tuple(self.tokens([item])[1:]): item for item in self._names}  # by their tokens
        self.id_length = len(next(iter(self.items)))

    def tokens(self, items: Sequence[int]) -> list[int]:
        """They begin with the start token."""
        return self._tokenizer.encode("".join(name for item in items for name in self._names[item])).ids


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AnyTokens(sd.Constraint):
    length: int
    vocab_size: int
    end_token = None

    def start(self, batch_size: int, beams: int = 1) -> jax.Array:
        return jnp.zeros((batch_size, beams), jnp.int32)

    def mask(self, state: jax.Array, *, position: Any = None) -> jax.Array:
        return jnp.ones((*state.shape, self.vocab_size), bool)

    def advance(self, state: jax.Array, tokens: jax.Array, *, position: Any = None) -> jax.Array:
        return state


def unconstrained(folder: Folder, speller: Speller, requests: Sequence[Request]) -> list[list[int | None]]:
    """The same beam search with no index. Tokens that spell no item give None."""
    checkpoint = load_checkpoint(folder.checkpoint)
    constraint = AnyTokens(speller.id_length, checkpoint.vocab_size)
    model = checkpoint.model(constraint)

    @jax.jit
    def search(params: Any, prompts: np.ndarray, lengths: np.ndarray) -> jax.Array:
        logits, shared, cache = model.prefill(params, prompts, lengths)
        options = {"beam_size": _BEAM_SIZE, "reorder": model.reorder}
        return sd.beam_search(model.step, shared, cache, constraint, logits, **options).tokens

    prompts = [speller.tokens(request["history"]) for request in requests]
    by_length = np.argsort([len(prompt) for prompt in prompts])
    found: list[list[int | None]] = [[] for _ in requests]
    for first in range(0, len(requests), _BATCH_SIZE):
        numbers = np.resize(by_length[first : first + _BATCH_SIZE], _BATCH_SIZE)
        lengths = np.array([len(prompts[number]) for number in numbers])
        width = 2 ** int(lengths.max() - 1).bit_length()
        padded = np.array([np.resize(prompts[number], width) for number in numbers])
        for number, beams in zip(numbers, search(model.params, padded, lengths).tolist(), strict=True):
            found[number] = [speller.items.get(tuple(beam)) for beam in beams]
    return found


def difference_from_transformers(
    folder: Folder, requests: Sequence[Request], answers: Sequence[dict[str, Any]]
) -> float:
    """The largest difference between a result's score and the log-probability that transformers gives it."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder.checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.checkpoint)
    names = data.read_spellings(folder)
    differences = []
    for request, answer in zip(requests, answers, strict=True):
        histories = [[*request["history"], result["items"][0]] for result in answer["results"]]
        texts = ["".join(name for item in history for name in names[item]) for history in histories]
        tokens = tokenizer(texts, return_tensors="pt").input_ids
        with torch.no_grad():
            log_probs = model(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])
        for result, by_token in zip(answer["results"], log_probs, strict=True):
            differences.append(abs(result["score"] - by_token[-len(result["tokens"]) :].sum().item()))
    return max(differences)


def _row(name: str, ranked: Sequence[Sequence[int | None]], requests: Sequence[Request]) -> dict[str, str]:
    ranks = study.target_ranks(ranked, requests)
    row = {"": name}
    for k in _KS:
        row[f"Recall@{k}"] = f"{np.mean(ranks <= k):.4f}"
        row[f"NDCG@{k}"] = f"{np.mean((ranks <= k) / np.log2(ranks + 1)):.4f}"
    no_item = np.mean([item is None for items in ranked for item in items[: study.K]])
    return row | {f"Of the first {study.K}, no item": f"{no_item:.1%}"}


def main() -> None:
    parser = study.parser(__doc__, users=None)
    parser.add_argument(
        "--transformers_users", type=int, default=20, help="0 if there is no PyTorch; default: 20"
    )
    flags = parser.parse_args()
    folder = flags.folder
    requests = study.read_requests(flags)

    retriever = Retriever(
        folder.index, checkpoint=folder.checkpoint, beam_size=_BEAM_SIZE, batch_size=_BATCH_SIZE
    )
    report = evaluate(retriever, requests, k=_KS, search_error=False, progress=True)
    unseen = retriever.retrieve([request | {"exclude": request["history"]} for request in requests])
    free = unconstrained(folder, Speller(folder), requests)
    print(f"{len(requests):,} users of the {flags.split} split, at beam {_BEAM_SIZE}:\n")
    study.print_table(
        [
            _row("Most popular", [json.loads(folder.most_popular.read_text())] * len(requests), requests),
            _row("Unconstrained", free, requests),
            _row(
                "Unconstrained, non-items removed",
                [[x for x in items if x is not None] for items in free],
                requests,
            ),
            _row("Constrained", study.rankings(report["answers"]), requests),
            _row("Constrained, history excluded", study.rankings(unseen), requests),
            {"": "TIGER on Beauty, as published", **_TIGER},
        ]
    )
    for name in (f"recall@{study.K}", f"ndcg@{study.K}"):
        print(
            "Constrained {}: {mean:.4f}, 95% interval {low:.4f} to {high:.4f}".format(
                name, **report["metrics"][name]
            )
        )
    print(f"Its first {study.K} items cover {report['coverage'][f'coverage@{study.K}']:.1%} of the catalog.")
    if count := flags.transformers_users:
        difference = difference_from_transformers(folder, requests[:count], report["answers"][:count])
        print(
            f"For {min(count, len(requests))} users, transformers' scores differ by at most {difference:.1e}."
        )
        if not difference <= _TOLERANCE:
            raise SystemExit("transformers does not agree with the search")


if __name__ == "__main__":
    main()
