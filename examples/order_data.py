"""Writes chats of one narrow task, in which a café's order is turned into JSON: python order_data.py TRAIN TEST

The test orders have customers and cakes that the training orders lack. All of them are made up by this program.
"""

import json
import random
import sys
from pathlib import Path

DRINKS = ["latte", "cappuccino", "espresso", "mocha", "flat white", "americano", "green tea", "hot chocolate", "chai"]
CAKES = ["croissant", "muffin", "brownie", "scone", "bagel", "cookie", "waffle", "doughnut", "flapjack", "eclair"]
NAMES = ["Ada", "Ben", "Chloe", "Dev", "Elif", "Finn", "Gita", "Hugo", "Ines", "Jon", "Kofi", "Lena", "Mo", "Noor"]
COUNTS = {"one": 1, "two": 2, "a couple of": 2, "three": 3, "four": 4, "five": 5, "half a dozen": 6, "7": 7}
SIZES = {"small": "S", "little": "S", "medium": "M", "regular": "M", "large": "L", "big": "L"}
PLACES = {"to go": True, "to take away": True, "for the road": True, "for here": False, "to have in": False}
ORDERS = [
    "Could I get {items} {place}? The name is {name}.",
    "Hi, it's {name}. I'd like {items}, {place} please.",
    "{name} wants {items} {place}.",
    "Can you make {items} {place} for {name}?",
    "We'll take {items}. That's {place}, under {name}.",
]


def chat(rng: random.Random, names: list[str], cakes: list[str]) -> dict[str, list[dict[str, str]]]:
    words, items = [], []
    for thing in rng.sample(DRINKS, rng.randint(1, 2)) + rng.sample(cakes, rng.randint(0, 1)):
        count, size = rng.choice(list(COUNTS)), rng.choice(list(SIZES)) if thing in DRINKS else None
        words.append(" ".join(filter(None, [count, size, thing if count == "one" else f"{thing}s"])))
        items.append({"item": thing, "count": COUNTS[count], "size": SIZES.get(size or "")})
    name, place = rng.choice(names), rng.choice(list(PLACES))
    order = rng.choice(ORDERS).format(items=" and ".join(words), place=place, name=name)
    answer = json.dumps({"customer": name, "items": items, "takeaway": PLACES[place]})
    return {"messages": [{"role": "user", "content": order}, {"role": "assistant", "content": answer}]}


def main(train: str, test: str) -> None:
    rng = random.Random(0)
    for path, count, names, cakes in ((train, 250, NAMES[:10], CAKES[:7]), (test, 48, NAMES, CAKES)):
        Path(path).write_text("".join(json.dumps(chat(rng, names, cakes)) + "\n" for _ in range(count)))


if __name__ == "__main__":
    main(*sys.argv[1:])
