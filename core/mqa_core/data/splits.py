"""Select the split of a data set."""

import re
from collections.abc import Collection

from mqa_core.errors import InputError

# Name components, in order of preference.
_TRAINING_KINDS = (("train", "training"),)
_EVALUATION_KINDS = (("test", "testing"), ("validation", "valid", "val", "dev", "eval"))
TRAINING_WORDS, EVALUATION_WORDS = sum(_TRAINING_KINDS, ()), sum(_EVALUATION_KINDS, ())


def _filter_splits(splits: Collection[str], components: tuple[str, ...]) -> list[str]:
    return [split for split in splits if set(re.split(r"[^a-z]+", split.lower())) & set(components)]


def select_split(name: str, splits: Collection[str], requested: str | None, for_evaluation: bool) -> str:
    """Training never defaults to an evaluation split. Evaluation defaults to a training split only if it is alone."""
    if requested and requested in splits:
        return requested
    choices = f"It has: {', '.join(splits)}."
    if requested:
        raise InputError(f"The data set {name} has no --split {requested}. {choices}")
    for components in _EVALUATION_KINDS if for_evaluation else _TRAINING_KINDS:
        if components[0] in splits:
            return components[0]
        if len(matches := _filter_splits(splits, components)) == 1:
            return matches[0]
        if matches:
            break
    if len(splits) == 1 and (for_evaluation or not any(_filter_splits(splits, kind) for kind in _EVALUATION_KINDS)):
        return next(iter(splits))
    purpose = "evaluation" if for_evaluation else "training"
    raise InputError(f"The data set {name} has no single split for {purpose}. Name one with --split. {choices}")
