"""Builds an index from the items' text, and trains on all but each user's last item."""

import shutil
from pathlib import Path

import duckdb

from examples.next_item import study


def main() -> None:
    parser = study.training_parser(__doc__)
    parser.add_argument(
        "--folder", required=True, type=Path, help="for the index, the model and the requests"
    )
    flags = parser.parse_args()
    folder = study.Folder(flags.folder)
    folder.path.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(flags.items, folder.catalog)
    has_dates = "first_review" in duckdb.read_parquet(flags.items).columns  # for the study of rules
    study.run(
        "build",
        catalog=folder.catalog,
        item_column="item",
        embed=flags.text_columns,
        fields="first_review" if has_dates else None,
        output=folder.index,
    )
    events = study.read_events(flags.interactions)
    if flags.validation:  # the test items go unseen, and the ones before them take their part
        events = events.query(
            "events", "FROM events QUALIFY position < max(position) OVER (PARTITION BY user)"
        )
    study.train(folder, events, minutes=flags.minutes, test_requests=folder.requests)


if __name__ == "__main__":
    main()
