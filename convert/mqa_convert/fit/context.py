"""Check the inputs of a fit, and set up what all its stages share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import torch

from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.calibration.builder import build_calibration_set
from mqa_convert.fit.calibration.dataset import CalibrationSet
from mqa_convert.fit.calibration.pair_batches import build_pair_calibration_set
from mqa_convert.fit.calibration.token_stream import (
    check_corpus,
    count_required_tokens,
    read_token_stream,
    sample_token_stream,
)
from mqa_convert.fit.config import FitConfig
from mqa_convert.fit.execution.activations import HiddenStates
from mqa_convert.fit.execution.layer_loader import LayerLoader
from mqa_convert.fit.resources import estimate_resources
from mqa_convert.fit.resume import FitState, find_saved_token_count
from mqa_convert.fit.sizing import count_affordable_tokens, get_default_token_count
from mqa_convert.methods import ConversionJob
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.modeling.loading import get_context_length, list_first_positions, validate_checkpoint
from mqa_core.modeling.tokenizer import PairTokenizer, load_tokenizer
from mqa_core.reporting import logger
from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_core.runtime.device import explain_out_of_memory, format_dtype, select_device, select_dtype
from mqa_core.storage.hashing import hash_bytes
from mqa_core.storage.output_directory import check_disk_space
from mqa_core.storage.tensor_cache import TensorCache
from mqa_core.storage.workspace import Workspace


@dataclass(frozen=True)
class FitContext:
    config: FitConfig
    seed: int
    requested_token_count: int
    loader: LayerLoader
    calibration: CalibrationSet
    state: FitState
    log: StageLog
    sampling_seconds: float
    workspace: Workspace
    activation_cache: TensorCache
    scratch_memory_bytes: int

    def get_hidden_states(self, model_name: str, layer_index: int) -> HiddenStates:
        """Return the inputs of a layer of the "teacher" or the "student". They are the same at layer 0."""
        return HiddenStates(self.activation_cache, model_name if layer_index else "teacher", layer_index)

    def create_scratch_cache(self) -> TensorCache:
        """Return a cache for one phase of the fit. Only one may be open at a time."""
        return TensorCache(self.workspace.root, self.loader.device, self.scratch_memory_bytes)


def _resolve_token_count(job: ConversionJob, loader: LayerLoader) -> int:
    minutes, token_count = job.options.minutes, job.options.tokens
    if minutes:
        affordable = find_saved_token_count(job.workspace.fit_state, minutes)
        affordable = affordable or count_affordable_tokens(loader, minutes, job.corpus is not None)
        token_count = min(affordable, token_count or affordable)
    token_count = token_count or get_default_token_count(loader)
    logger.info(f"Fitting with --tokens {token_count} on {loader.device}, in {format_dtype(loader.dtype)}.")
    return token_count


@contextmanager
def open_fit(job: ConversionJob) -> Iterator[FitContext]:
    source, corpus, options, config, workspace = job.source, job.corpus, job.options, job.fit_config, job.workspace
    device = select_device(options.device)
    dtype = select_dtype(options.dtype, device, [source])
    tokenizer = load_tokenizer(source)
    if corpus:
        check_corpus(corpus, tokenizer, config.calibration)
    checkpoint = Checkpoint(source)
    validate_checkpoint(source)
    loader = LayerLoader(checkpoint, job.target, device, dtype)
    requested_count = _resolve_token_count(job, loader)
    stream = None
    if corpus and not tokenizer.is_encoder_decoder:
        required_tokens = count_required_tokens(requested_count, tokenizer, config)
        stream = read_token_stream(corpus, tokenizer, requested_count, required_tokens, config.calibration)
    identity = options.get_settings() | {
        "tokens": requested_count,
        "model": [source.content_hash, source.config],
        "data": corpus and sorted(corpus.text_ids) if stream is None else hash_bytes(stream.numpy().data),
        "dtype": format_dtype(dtype),
        "config": asdict(config),
    }
    state = FitState(workspace.fit_state, identity, options.minutes)
    token_count = requested_count if stream is None else min(requested_count, 2 * len(stream))
    resources = estimate_resources(loader, token_count, config)
    check_disk_space(workspace.root, checkpoint.byte_count + resources.disk_bytes)
    sampling_seconds = 0.0
    if stream is None:
        stream, sampling_seconds = sample_token_stream(
            loader, tokenizer, corpus, requested_count, options.seed, state, config
        )
    if isinstance(tokenizer, PairTokenizer):
        calibration = build_pair_calibration_set(stream, requested_count, tokenizer, config, options.seed)
    else:
        context_length = get_context_length(loader.config)
        calibration = build_calibration_set(stream, requested_count, tokenizer, context_length, config, options.seed)
    with (
        TensorCache(workspace.root, device, resources.activation_memory_bytes) as activation_cache,
        explain_out_of_memory("One layer must fit on the --device."),
        use_onednn_matmul(device, dtype),
        torch.no_grad(),
    ):
        yield FitContext(
            config=config,
            seed=options.seed,
            requested_token_count=requested_count,
            loader=loader,
            calibration=calibration.alternate_first_positions(list_first_positions(loader.config)),
            state=state,
            log=job.stage_log,
            sampling_seconds=sampling_seconds,
            workspace=workspace,
            activation_cache=activation_cache,
            scratch_memory_bytes=resources.scratch_memory_bytes,
        )
