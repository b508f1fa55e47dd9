"""The suggestion for a mistyped name, where there are many names to choose from."""

import random
import string
from difflib import SequenceMatcher
from itertools import product

import pytest

from gpudeck.errors import closest_match

TOPICS = ["vision", "speech", "llm", "robot", "protein", "climate", "graph", "audio", "video", "rl"]


def typos(name, rng):
    """Return the name with a letter left out, added, replaced and swapped."""
    i, letter = rng.randrange(len(name) - 1), rng.choice(string.ascii_lowercase)
    before, after = name[:i], name[i + 1 :]
    swapped = before + after[0] + name[i] + after[1:]
    return [before + after, before + letter + name[i:], before + letter + after, swapped]


@pytest.mark.parametrize(
    "names",
    [
        [f"project-{number}" for number in range(400)],
        [f"gpu{number:03}" for number in range(400)],
        [f"{a}-{b}{end}" for a, b, end in product(TOPICS, TOPICS, ["", "-2031", "-v2", "-old"])],
    ],
)
def test_the_suggestion_from_a_long_list_is_as_close_as_any_of_its_names(names):
    rng = random.Random(1)
    for name in rng.sample(names, 8):
        for typed in typos(name, rng):
            closeness = {each: SequenceMatcher(None, each, typed).ratio() for each in names}
            assert closeness[closest_match(typed.upper(), names)] == max(closeness.values())
    assert closest_match("", names) is closest_match("zzz", names) is None
