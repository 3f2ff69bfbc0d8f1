"""The conversion methods. Each imports its dependencies when called, so that only `fit` imports torch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.config import FitConfig
from mqa_convert.options import ConvertOptions
from mqa_convert.results import FitReport
from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.source import Source
from mqa_core.data.mixture import CorpusMixture
from mqa_core.storage.output_directory import check_disk_space
from mqa_core.storage.workspace import Workspace


@dataclass(frozen=True)
class ConversionJob:
    source: Source
    target: Architecture
    corpus: CorpusMixture | None
    options: ConvertOptions
    workspace: Workspace
    fit_config: FitConfig = field(default_factory=FitConfig)
    stage_log: StageLog = field(default_factory=StageLog)


def _write_mean_pooled(job: ConversionJob) -> None:
    from mqa_convert.mean_pooling import mean_pool_checkpoint
    from mqa_core.checkpoint.reader import Checkpoint
    from mqa_core.checkpoint.screening import is_conventional
    from mqa_core.checkpoint.writer import write_checkpoint

    checkpoint = Checkpoint(job.source)
    if not is_conventional(checkpoint):
        from mqa_core.modeling.loading import validate_checkpoint
        from mqa_core.modeling.tokenizer import has_tokenizer, load_tokenizer_backend

        validate_checkpoint(job.source)
        if has_tokenizer(job.source):
            load_tokenizer_backend(job.source)
    check_disk_space(job.workspace.root, checkpoint.byte_count)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: job.source.content_hash)  # The lineage needs it, and the copy reads the same pages.
        write_checkpoint(checkpoint, mean_pool_checkpoint(checkpoint, job.target), job.target, job.workspace.staging)


def _write_fitted(job: ConversionJob) -> FitReport:
    from mqa_convert.fit.context import open_fit
    from mqa_convert.fit.pipeline import run_fit
    from mqa_core.checkpoint.writer import write_checkpoint

    with open_fit(job) as context:
        replacements, report = run_fit(context, job.corpus)
    write_checkpoint(context.loader.checkpoint, replacements, job.target, job.workspace.staging)
    return report


# Each writes a checkpoint to `job.workspace.staging`.
METHODS = {"mean": _write_mean_pooled, "fit": _write_fitted}
