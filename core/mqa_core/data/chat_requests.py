"""Varied requests for a chat model to answer, for runs without --data."""

import random

from mqa_core.data.retrieval_facts import (
    ADJECTIVES,
    FIRST_NAMES,
    NOUNS,
    TRAINING_TEMPLATES,
    VALUE_GENERATORS,
    generate_similar_keys,
)

_FIELDS = {
    "topic": "photosynthesis|gravity|inflation|the Roman Empire|volcanoes|machine learning|the immune system|jazz|"
    "black holes|democracy|the water cycle|electric cars|evolution|the printing press|compound interest|earthquakes|"
    "sleep|encryption|the Renaissance|coral reefs|probability|climate change|antibiotics|the stock market|databases|"
    "the Cold War|magnetism|meditation|copyright|ocean tides|nutrition|the Silk Road|chess|solar panels|genetics",
    "task": "bake bread|prepare for a job interview|learn a language|save money|change a flat tyre|grow tomatoes|"
    "train for a race|write a cover letter|move to a new city|back up a laptop|host a dinner|stop procrastinating|"
    "care for a puppy|give a presentation|study for an exam|paint a room|negotiate a salary|brew coffee",
    "routine": "reverses a string|checks whether a number is even|sorts a list of names|counts the words in a file|"
    "finds the largest element of an array|removes duplicates from a list|computes a factorial|parses a date|"
    "merges two dictionaries|converts miles to kilometres|validates an email address|sums the digits of a number",
    "language": "Python|Python|JavaScript|Java|C|Go",
    "country": "Japan|Brazil|Egypt|Canada|India|Norway|Kenya|Mexico|Italy|Australia|Turkey|Peru|Vietnam|Poland",
    "recipient": "my manager|a customer|my landlord|a colleague|my teacher|an old friend|a supplier|my team",
    "purpose": "ask for a day off|apologize for a delay|say thank you|move a meeting|report a problem|decline an offer",
    "sentence": "me and him goes to the shop yesterday|the meeting is cancelled, deal with it|we need more time lol|"
    "the results was better then expected|send the report now|this product broke after two days and I am furious|"
    "I loved every minute of the concert|due to the fact that it rained, we made the decision to stay inside",
    "name": "|".join(FIRST_NAMES),
    "noun": "|".join(NOUNS),
    "adjective": "|".join(ADJECTIVES),
}
_TEMPLATES = (
    "Explain {topic} to a child.",
    "What should I know about {topic}? Answer in one sentence.",
    "Give me three facts about {topic}.",
    "Why do people care about {topic}?",
    "Name a common misconception about {topic}.",
    "Write two quiz questions on {topic}.",
    "Define {topic} briefly.",
    "Suggest a title for a talk on {topic}.",
    "How do I {task}?",
    "Give me a few short tips on how to {task}.",
    "I want to {task}. What is the first step?",
    "what mistakes do beginners make when they {task}",
    "Write a {language} function that {routine}.",
    "My {language} code that {routine} is slow. Any quick advice?",
    "What is the capital of {country}?",
    "Which language do people speak in {country}?",
    "Recommend one thing to see in {country}.",
    "Write a short email to {recipient} to {purpose}.",
    "I have to {purpose}. What do I say to {recipient}?",
    "Fix the grammar: {sentence}",
    'Rewrite this more formally: "{sentence}"',
    "Is the tone of this positive or negative? {sentence}",
    "Write a four-line poem about the {adjective} {noun}.",
    "Tell me a very short story about {name} and a {noun}.",
    "Use the words {adjective} and {noun} in a sentence.",
    "What does the word '{noun}' mean?",
    "Hi, I'm {name}. Who are you?",
    "Thanks, that helped me {task}!",
    "What is {small} times {large}?",
    "{name} has {large} coins and spends {small}. How many are left?",
)
_CONTEXT_INTERVAL = 6  # Every sixth request has notes to look something up in.


def _generate_lookup_request(rng: random.Random) -> str:
    (template, _), generate_value = rng.choice(TRAINING_TEMPLATES), rng.choice(VALUE_GENERATORS)
    keys = generate_similar_keys(rng.randint(6, 14), rng)
    notes = "\n".join(template.format(key=key, value=generate_value(rng)) for key in keys)
    question = rng.choice(("What do they say about {}?", "Copy the line for {}.", "Which value goes with {}?"))
    return f"Here are my notes.\n\n{notes}\n\n{question.format(rng.choice(keys))}"


def generate_requests(count: int, rng: random.Random) -> list[str]:
    """Return `count` different requests, of at most several thousand."""
    requests: dict[str, None] = {}
    while len(requests) < count:
        fields: dict[str, object] = {name: rng.choice(choices.split("|")) for name, choices in _FIELDS.items()}
        fields |= {"small": rng.randint(2, 12), "large": rng.randint(13, 99)}
        has_context = len(requests) % _CONTEXT_INTERVAL == _CONTEXT_INTERVAL - 1
        requests[_generate_lookup_request(rng) if has_context else rng.choice(_TEMPLATES).format(**fields)] = None
    return list(requests)
