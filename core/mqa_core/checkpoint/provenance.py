"""Write the files that record how an output was made: its recipe, model card and manifest."""

from pathlib import Path

from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.lineage import LineageStep, read_lineage, read_training_text_ids, write_recipe
from mqa_core.checkpoint.model_card import write_model_card
from mqa_core.checkpoint.source import Source
from mqa_core.data.mixture import CorpusMixture
from mqa_core.scores import RetrievalScore
from mqa_core.storage.manifest import write_manifest


class Provenance:
    """Creating one reads the lineage of `parent`, the checkpoint that a run changes, so damage is found early."""

    def __init__(self, parent: Source, base: Source) -> None:
        self._base, self._lineage, self._text_ids = base, read_lineage(parent), read_training_text_ids(parent)

    def write_files(
        self,
        directory: Path,
        step: LineageStep,
        data: CorpusMixture | None,
        architectures: tuple[Architecture | None, Architecture],
        drift: tuple[float, int] | None,
        retrieval: RetrievalScore | None,
    ) -> None:
        """All other files must be in `directory` already, since the manifest lists them."""
        lineage = [*self._lineage, step]
        write_recipe(directory, lineage)
        write_model_card(directory, self._base, lineage, architectures, drift, retrieval)
        write_manifest(directory, self._text_ids | (data.text_ids if data else set()))
