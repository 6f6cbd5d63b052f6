"""Writes tiny indexes with the installed code, each with a JSON file of its catalog and its answers.

cd tests/released && python write_indexes.py VERSION
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import answers
import numpy as np

import static_dist as sd
from static_dist import sharding

# Wide and narrow branches, IDs that part only at the last token, IDs alone under their first, and a shared ID.
IDS = [[3, code, code % 5, 7] for code in range(1, 37, 3)]
IDS += [[9, 2, 4, 1], [9, 2, 4, 39], [9, 2, 6, 6], [9, 8, 0, 0], [0, 0, 0, 0], [39, 39, 38, 39], [9, 2, 4, 1]]
NAMES = ["007", "é€😀", "a b", *(f"item-{row}" for row in range(3, len(IDS)))]
NUMBERS = [2**32 + 5, -7, 2**63 - 1, *range(1000, 1000 + 10 * (len(IDS) - 3), 10)]
# These have endings too long to be packed into an edge, and the first have tokens of two bytes.
LONG = [[7 * token for token in one_id * 3] for one_id in IDS]
VARYING = [[1, 2], [1, 2, 3], [4], [1, 2], [4, *range(5, 21)], [39, 5, 6], [1, 7], [1, 2, 3, 4, 5]]


def catalog_of(ids, items=None, subsets=False):
    return [
        {
            "item": items[row] if items else row,
            "id": one_id,
            "subsets": ["cheap"] * (subsets and row % 3 == 0) + ["fresh"] * (subsets and row % 2 == 0),
        }
        for row, one_id in enumerate(ids)
    ]


def build(path, catalog, numbered, **options):
    names = answers.SUBSETS[1:] if catalog[0]["subsets"] else []
    sd.build_index(
        [row["id"] for row in catalog],
        item_ids=None if numbered else [row["item"] for row in catalog],
        subsets={name: np.array([name in row["subsets"] for row in catalog]) for name in names} or None,
        **options,
    ).save(path)


def build_by_sql(path, catalog):
    lines = ["item,sid,age,price"]
    for row in catalog:
        age, price = (1 if name in row["subsets"] else 99 for name in ("fresh", "cheap"))
        lines.append(f"{row['item']},{' '.join(map(str, row['id']))},{age},{price}")
    with tempfile.TemporaryDirectory() as folder:
        (table := Path(folder, "items.csv")).write_text("\n".join(lines) + "\n")
        flags = [f"--catalog={table}", f"--output={path}", "--vocab_size=40"]
        flags += ["--subset=fresh=age < 7", "--subset=cheap=price < 10"]
        subprocess.run([sys.executable, "-m", "static_dist.launch", "build", *flags], check=True)


def changes_to(catalog, numbered, add):
    """Removes the first and the last item, adds two, and moves two between subsets."""
    items = [row["item"] for row in catalog]
    repeats = max(1, len(catalog[0]["id"]) // 4)
    changes = {"remove": [items[0], items[-1]], "add": [one_id * repeats for one_id in add]}
    if not numbered:  # one is new, and one replaces an item
        changes["item_ids"] = [f"new-{add[0][1]}" if isinstance(items[0], str) else -(2**40), items[5]]
    if any(row["subsets"] for row in catalog):
        changes["subsets"] = {"fresh": [True, False], "cheap": [True, True]}
        changes |= {"join": {"fresh": [items[1]]}, "leave": {"fresh": [items[2]], "cheap": [items[3]]}}
    return changes


def write(path, catalog, *, numbered=False, pending=False, sql=False, vocab_size=40, **options):
    if sql:
        build_by_sql(path, catalog)
    else:
        build(path, catalog, numbered, vocab_size=vocab_size, **options)
    record, next_row = {"vocab_size": vocab_size, "end_token": options.get("end_token")}, len(catalog)
    if pending:
        record["pending"] = changes_to(catalog, numbered, [[3, 2, 2, 2], [20, 21, 22, 23]])
        sd.update_index(path, **record["pending"])
        catalog, next_row = answers.changed(catalog, record["pending"], next_row), next_row + 2
    record |= {
        "catalog": catalog,
        "answers": answers.searched(sharding.place(sd.load_index(path))),
        "next_row": next_row,
        "update": changes_to(catalog, numbered, [[9, 3, 5, 5], [11, 12, 13, 14]]),
    }
    text = json.dumps(record, indent=1, ensure_ascii=False)
    for innermost in (r"\[[^][{}]*\]", r"\{[^{}]*\}"):  # a line a row
        text = re.sub(innermost, lambda found: json.dumps(json.loads(found[0]), ensure_ascii=False), text)
    path.with_suffix(".json").write_text(text + "\n", encoding="utf-8")


def main(folder):
    write(folder / "plain", catalog_of(IDS), numbered=True)
    write(folder / "string-ids", catalog_of(IDS, NAMES), dense_levels=2)
    write(folder / "integer-ids", catalog_of(LONG, NUMBERS), vocab_size=300)
    write(folder / "subsets", catalog_of(IDS, subsets=True), numbered=True)
    write(folder / "sql-subsets", catalog_of(IDS, NAMES, subsets=True), sql=True)
    write(folder / "varying", catalog_of(VARYING), numbered=True, end_token=0)
    write(folder / "pending-rows", catalog_of(IDS, subsets=True), numbered=True, pending=True)
    write(folder / "pending-ids", catalog_of(IDS, NAMES, subsets=True), pending=True)


if __name__ == "__main__":
    main(Path(sys.argv[1], "indexes"))
