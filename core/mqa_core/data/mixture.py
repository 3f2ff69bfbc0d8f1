"""The training data of a run: one or more corpora, with their fractions of the tokens."""

from dataclasses import dataclass
from pathlib import Path

from mqa_core.config.options import TrainingOptions
from mqa_core.data.corpus import Corpus, resolve_corpora
from mqa_core.errors import InputError


@dataclass(frozen=True)
class CorpusMixture:
    corpora: list[Corpus]
    fractions: list[float]

    @property
    def name(self) -> str:
        return " + ".join(corpus.name for corpus in self.corpora)

    @property
    def split(self) -> str | None:
        """The split that was read, if the corpora that have splits agree on it."""
        splits = {corpus.split for corpus in self.corpora} - {None}
        return splits.pop() if len(splits) == 1 else None

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(path for corpus in self.corpora for path in corpus.candidate_files)

    @property
    def text_ids(self) -> set[str]:
        return set().union(*(corpus.text_ids for corpus in self.corpora))


def resolve_training_data(options: TrainingOptions) -> CorpusMixture | None:
    weights = options.data_weight or [1.0] * len(options.data)
    if len(weights) != len(options.data):
        raise InputError(f"Give one --data-weight for each --data: there are {len(weights)} and {len(options.data)}.")
    corpora = resolve_corpora(options.data, options, for_evaluation=False)
    return CorpusMixture(corpora, [weight / sum(weights) for weight in weights]) if corpora else None
