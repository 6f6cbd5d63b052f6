"""Makes up a small shop in the working folder: products.csv, and purchases.csv of customers who each have a hobby."""

import csv
import datetime
import random
from collections.abc import Iterable

# In the order in which people tend to buy them.
HOBBIES = {
    "camping": ["tent", "sleeping bag", "stove", "lantern"],
    "baking": ["mixing bowl", "whisk", "cake tin", "cooling rack"],
    "cycling": ["bicycle", "helmet", "pump", "lock"],
    "painting": ["easel", "canvas", "brush", "palette"],
    "gardening": ["spade", "gloves", "watering can", "shears"],
}
STYLES = ["Basic", "Compact", "Classic", "Sturdy", "Premium", "Large"]
CUSTOMERS = 1000


def write(name: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    with open(name, "x", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def item_id(kind: str, style: str) -> str:
    return f"{style} {kind}".lower().replace(" ", "-")


def main() -> None:
    products = [
        (item_id(kind, style), f"{style} {kind} for {hobby}")
        for hobby, kinds in HOBBIES.items()
        for kind in kinds
        for style in STYLES
    ]
    rng = random.Random(0)
    purchases = []
    for customer in range(CUSTOMERS):
        day = datetime.date(2026, 1, 1) + datetime.timedelta(rng.randrange(200))
        for kind in rng.choice(list(HOBBIES.values())):
            day += datetime.timedelta(rng.randint(1, 20))
            if rng.random() < 0.9:
                purchases.append((f"customer-{customer}", item_id(kind, rng.choice(STYLES)), day))
    write("products.csv", ["item", "title"], products)
    write("purchases.csv", ["user", "item", "time"], purchases)


if __name__ == "__main__":
    main()
