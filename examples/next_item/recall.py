"""The model's recall, beside that of the most popular items. Each with and without the user's own items."""

import collections
import itertools

import numpy as np

from examples.next_item import study
from static_dist.retrieval import Retriever


def main() -> None:
    flags = study.parser(__doc__, users=None).parse_args()
    everyone = study.read_requests(flags.folder)
    requests = everyone[: flags.users]
    counts = collections.Counter(item for request in everyone for item in request["history"])
    popular = [item for item, _ in counts.most_common()]
    retriever = Retriever(flags.folder.index, checkpoint=flags.folder.checkpoint, batch_size=32)

    rows = []
    for excludes in (False, True):
        seen = [set(request["history"] if excludes else ()) for request in requests]
        answers = retriever.retrieve(study.with_keys(requests, k=study.K, exclude_history=excludes))
        rankings = {
            "Most popular": [
                list(itertools.islice(itertools.filterfalse(own.__contains__, popular), study.K))
                for own in seen
            ],
            "The model": study.rankings(answers),
        }
        for name, ranked in rankings.items():
            ranks = study.target_ranks(ranked, requests)
            row = {"": name + ", `exclude_history`" * excludes}
            for k in (5, study.K):
                row[f"Recall@{k}"] = study.with_interval(ranks <= k, "{:.4f}")
                row[f"NDCG@{k}"] = f"{np.mean((ranks <= k) / np.log2(ranks + 1)):.4f}"
            rows.append(row)
    print(f"{len(requests):,} users, with 95% intervals:\n")
    study.print_table(rows)


if __name__ == "__main__":
    main()
