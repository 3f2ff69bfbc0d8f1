"""What each layout would save, from the config alone."""

from dataclasses import dataclass

from mqa_convert.estimates import Estimate, estimate_steps
from mqa_convert.options import ConvertOptions
from mqa_convert.serving_limits import list_serving_limits
from mqa_convert.targets import list_divisors
from mqa_core.architectures.kv_cache import get_serving_dtype
from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.source import Source


@dataclass(frozen=True)
class Layout:
    """A model at one KV-head count and size. `cache_bytes_per_token` holds until a sliding window is full."""

    kv_heads: int
    head_dim: int
    kind: str
    cache_bytes_per_token: int
    cache_bytes: int
    parameters_saved: int  # Negative if wider Q and O matrices outweigh the smaller K and V.
    attention_flops_ratio: float  # Of the products with cached keys and values, to the source's.
    tensor_parallel_sizes: list[int]
    limits: list[str]


@dataclass(frozen=True)
class Plan:
    model: str
    new_class: str | None
    layers: int
    notes: list[str]  # On what the cache sizes count.
    query_heads: int
    head_dim: int
    context: int
    batch_size: int
    cache_dtype: str
    source: Layout
    targets: list[Layout]
    wide_targets: list[Layout]  # The layouts with a larger head_dim, unless one was requested.
    estimates: list[Estimate]  # For the first of `targets`, with --dry-run.


def _list_notes(architecture: Architecture) -> list[str]:
    converted_count = len(architecture.converted_layer_indices)
    if architecture.is_encoder_decoder:
        return [
            "Half of each size is the self-attention cache of that many target tokens, and half is the "
            "cross-attention cache of as many source tokens."
        ]
    if converted_count < architecture.layer_count:
        return [
            f"Only {converted_count} of the {architecture.layer_count} layers are converted. The sizes include every "
            "KV cache, but not the fixed state of recurrent layers."
        ]
    return []


def build_plan(
    source: Source, architecture: Architecture, targets: list[Architecture], options: ConvertOptions
) -> Plan:
    context = options.context or architecture.settings.get("max_position_embeddings") or 2048
    cache_dtype = options.cache_dtype or get_serving_dtype(source.stored_dtype)

    def build_layout(target: Architecture) -> Layout:
        return Layout(
            kv_heads=target.kv_heads,
            head_dim=target.head_dim,
            attention_flops_ratio=target.head_dim / architecture.head_dim,
            kind=target.attention_kind,
            cache_bytes_per_token=target.cache_layout.compute_bytes(1, cache_dtype),
            cache_bytes=target.cache_layout.compute_bytes(context, cache_dtype) * options.batch_size,
            parameters_saved=architecture.projection_parameter_count - target.projection_parameter_count,
            tensor_parallel_sizes=list_divisors(target.kv_heads),
            limits=list_serving_limits(target),
        )

    return Plan(
        model=source.name,
        new_class=architecture.config["architectures"][0] if architecture.adapted_from else None,
        layers=architecture.block_count,
        notes=_list_notes(architecture),
        query_heads=architecture.query_heads,
        head_dim=architecture.head_dim,
        context=context,
        batch_size=options.batch_size,
        cache_dtype=cache_dtype,
        source=build_layout(architecture),
        targets=[build_layout(target) for target in targets if target.head_dim == targets[0].head_dim],
        wide_targets=[build_layout(target) for target in targets if target.head_dim != targets[0].head_dim],
        estimates=estimate_steps(architecture, targets[0], options.tokens) if options.dry_run and targets else [],
    )
