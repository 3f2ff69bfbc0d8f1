"""Random facts for retrieval windows: similar keys, values of several kinds, and the sentences that join them."""

import random
import string

_NOUNS = (
    "anchor apple badge barrel basket beacon blanket bottle bridge button cabin camera candle canyon carpet castle "
    "cellar cherry circuit cloud comet copper crystal desert dragon eagle engine falcon feather forest fountain "
    "glacier granite hammer helmet island jacket jungle ladder lantern lemon magnet maple marble meadow mirror monkey "
    "needle ocean orbit oyster paddle panther pencil pepper piano pillow planet pocket rabbit ribbon river rocket "
    "saddle shadow shovel spider summit temple thunder tiger timber tower tunnel turtle valley violin wagon "
    "walnut window"
)
_ADJECTIVES = (
    "amber ancient black blue bright broken central cold eastern empty final first frozen golden green grey heavy "
    "hidden inner large lower narrow new northern old outer purple quiet rapid red second silver small southern upper "
    "western white wild wooden yellow"
)
_FIRST_NAMES = (
    "Aisha Alice Anton Bruno Carla Chen Daniel Diego Elena Emma Farid Grace Hana Henry Ingrid Ivan James Julia Kenji "
    "Laura Leila Marco Maria Nadia Noah Olga Omar Paul Priya Rosa Samuel Sofia Thomas Victor Wei Yusuf Zoe"
)
NOUNS, ADJECTIVES, FIRST_NAMES = _NOUNS.split(), _ADJECTIVES.split(), _FIRST_NAMES.split()

# Each pair is a statement and the form in which it is repeated. The value follows the key in both.
TRAINING_TEMPLATES = (
    ("{key}: {value}", "{key}: {value}"),
    ("{key} = {value}", "{key} = {value}"),
    ('"{key}": "{value}",', '"{key}": "{value}",'),
    ("| {key} | {value} |", "| {key} | {value} |"),
    ("- {key} ({value})", "- {key} ({value})"),
    ('settings["{key}"] = "{value}"', 'assert settings["{key}"] == "{value}"'),
    ("<item name='{key}'>{value}</item>", "<item name='{key}'>{value}</item>"),
    ("INFO worker {key} received job {value}", "DEBUG worker {key} received job {value}"),
    ("We filed {key} under {value}.", "As noted above, we filed {key} under {value}."),
    ("Records show that {key} belongs to {value}.", "Remember that {key} belongs to {value}."),
    ("In the catalogue, {key} appears as {value}.", "In the catalogue, {key} appears as {value}."),
    ("They gave {key} the label {value}.", "They gave {key} the label {value}."),
    ("A message from {key} reads {value}.", "Q: What does it say? A: A message from {key} reads {value}."),
    ("Last year {key} was replaced by {value}.", "Once again, {key} was replaced by {value}."),
    ("Our contact at {key} was {value}.", "Our contact at {key} was {value}."),
    ("To reach {key}, dial {value}.", "To reach {key}, dial {value}."),
    ("Entry {key} has the value {value}.", "Entry {key} has the value {value}."),
    ("My favourite {key} is called {value}.", "My favourite {key} is called {value}."),
)
# Held-out retrieval is measured on forms that nothing trains on.
VALIDATION_TEMPLATES = (
    ("The ticket for {key} says {value}.", "The ticket for {key} says {value}."),
    ("{key} -> {value}", "{key} -> {value}"),
    ("Someone registered {key} with {value}.", "It is true that someone registered {key} with {value}."),
    ("define({key}, {value});", "define({key}, {value});"),
)


def _generate_digits(rng: random.Random) -> str:
    return str(rng.randrange(10 ** rng.randint(2, 3), 10 ** rng.randint(4, 7)))


def _generate_identifier(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_uppercase, k=rng.randint(1, 3))) + f"-{rng.randrange(10, 10000)}"


def _generate_hex(rng: random.Random) -> str:
    return "".join(rng.choices("0123456789abcdef", k=rng.randint(5, 8)))


def _generate_name(rng: random.Random) -> str:
    syllables = (rng.choice("bdfghklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3)))
    return f"{rng.choice(FIRST_NAMES)} {''.join(syllables).title()}"


def _generate_phrase(rng: random.Random) -> str:
    return f"{rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}"


def _generate_date(rng: random.Random) -> str:
    return f"{rng.randint(1, 28)}/{rng.randint(1, 12)}/{rng.randint(1900, 2030)}"


VALUE_GENERATORS = (
    *[_generate_digits] * 3,
    _generate_identifier,
    _generate_hex,
    _generate_name,
    _generate_phrase,
    _generate_date,
)


def generate_similar_keys(key_count: int, rng: random.Random) -> list[str]:
    """Keys that differ in one word or number only, so that retrieval must discriminate between them."""
    noun, adjective = rng.choice(NOUNS), rng.choice(ADJECTIVES)
    pattern, choices = rng.choice(
        [
            ("{}", NOUNS),
            ("{}", FIRST_NAMES),
            (f"{adjective} {{}}", NOUNS),
            (f"the {{}} {noun}", ADJECTIVES),
            (f"{{}}_{noun}", NOUNS),
            (f"{noun} {{}}", [str(number) for number in range(100)]),
        ]
    )
    return [pattern.format(choice) for choice in rng.sample(choices, key_count)]
