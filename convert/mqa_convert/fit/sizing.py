"""Choose --tokens from the device, or from --minutes and a short measurement."""

import torch

from mqa_convert.estimates import FIXED_TOKENS, count_fit_passes
from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.execution.layer_loader import LayerLoader
from mqa_convert.options import DEFAULT_TOKENS, MAX_DEFAULT_TOKENS, MIN_TOKENS
from mqa_core.modeling.loading import get_context_length
from mqa_core.reporting import logger
from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_core.runtime.device import get_total_memory
from mqa_core.runtime.timing import measure_warm_seconds

_SAMPLING_PASS_COUNT = 3  # Without --data, as `count_fit_passes` counts.
_DECOMPOSITIONS_PER_LAYER = 8  # The cost of a layer's solvers, which does not grow with --tokens.
_HIDDEN_STATE_MEMORY_FRACTION = 0.125  # Four sets of hidden states must stay on a GPU.


def get_default_token_count(loader: LayerLoader) -> int:
    if loader.device.type != "cuda":
        return DEFAULT_TOKENS
    token_bytes = loader.target.hidden_size * loader.dtype.itemsize
    capacity = int(_HIDDEN_STATE_MEMORY_FRACTION * get_total_memory(loader.device)) // token_bytes
    return min(MAX_DEFAULT_TOKENS, max(DEFAULT_TOKENS, 1 << (capacity.bit_length() - 1)))


@torch.no_grad()
def _measure_costs(loader: LayerLoader) -> tuple[float, float]:
    """Return the seconds of one forward pass through all layers per token, and of the solvers of all layers."""
    target, device, layer = (
        loader.target,
        loader.device,
        loader.load_teacher_layer(loader.target.converted_layer_indices[0]),
    )
    length = min(256, get_context_length(loader.config))
    batch = Batch(torch.arange(length).repeat(2 if device.type == "cpu" else 16, 1) % loader.config.vocab_size)
    hidden, matrix = loader.embed_tokens(batch), torch.randn([target.hidden_size] * 2, generator=torch.Generator())
    moment = (matrix + matrix.T).to(device)
    with use_onednn_matmul(device, loader.dtype):
        forward_seconds = measure_warm_seconds(lambda: layer.run(hidden, batch), device) / batch.token_count
    solver_seconds = _DECOMPOSITIONS_PER_LAYER * measure_warm_seconds(lambda: torch.linalg.eigh(moment), device, 1)
    return target.layer_count * forward_seconds, len(target.converted_layer_indices) * solver_seconds


def count_affordable_tokens(loader: LayerLoader, minutes: float, has_corpus: bool) -> int:
    forward_seconds, solver_seconds = _measure_costs(loader)
    pass_count = count_fit_passes(loader.architecture, loader.target)
    token_seconds = forward_seconds * (pass_count + (0 if has_corpus else _SAMPLING_PASS_COUNT))
    token_count = int((60 * minutes - solver_seconds) / token_seconds - FIXED_TOKENS) // MIN_TOKENS * MIN_TOKENS
    if token_count < MIN_TOKENS:
        minimum = (solver_seconds + (MIN_TOKENS + FIXED_TOKENS) * token_seconds) / 60
        logger.warning(f"--minutes {minutes:g} is too short: the smallest fit takes about {minimum:.2g} minutes here.")
    return max(MIN_TOKENS, token_count)
