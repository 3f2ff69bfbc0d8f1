"""Select the target architectures that the options ask for."""

from mqa_convert.options import ConvertOptions
from mqa_core.architectures.spec import Architecture
from mqa_core.architectures.wide_heads import MAX_HEAD_DIM, get_fixed_head_dim_reason
from mqa_core.errors import InputError

# So that --cache-fraction 0.333 means a third.
_FRACTION_TOLERANCE = 1.002
_MEASURED_WIDTH_FACTORS = (2, 4)


def list_divisors(value: int) -> list[int]:
    return [divisor for divisor in range(1, value + 1) if value % divisor == 0]


def compute_cache_fraction(source: Architecture, target: Architecture) -> float:
    return target.kv_heads * target.head_dim / (source.kv_heads * source.head_dim)


def _get_width_error(source: Architecture, head_dim: int, method: str) -> str | None:
    if method == "mean":
        return "--method mean keeps the head size"
    if reason := get_fixed_head_dim_reason(source.settings):
        return reason
    if head_dim % source.head_dim or head_dim > MAX_HEAD_DIM:
        return f"it must be a multiple of the model's {source.head_dim}, and at most {MAX_HEAD_DIM}"
    return (
        None
        if head_dim < source.kv_heads * source.head_dim
        else "even one head of that size would not shrink the cache"
    )


def _list_width_factors(model_name: str, source: Architecture, options: ConvertOptions) -> list[int]:
    if options.head_dim not in (None, source.head_dim):
        assert options.head_dim
        if reason := _get_width_error(source, options.head_dim, options.method):
            raise InputError(f"{model_name} cannot have --head-dim {options.head_dim}: {reason}.")
        return [options.head_dim // source.head_dim]
    # Every attention kernel has the sizes that are powers of two.
    if options.head_dim or options.kv_heads or source.head_dim.bit_count() != 1:
        return [1]
    return [1] + [
        factor
        for factor in _MEASURED_WIDTH_FACTORS
        if not _get_width_error(source, factor * source.head_dim, options.method)
    ]


def _select_by_fraction(
    model_name: str, source: Architecture, targets: list[Architecture], limit: float
) -> Architecture:
    """The largest cache loses least, and at equal size the wider heads do."""
    fractions = [compute_cache_fraction(source, target) for target in targets]
    allowed = [
        target for target, fraction in zip(targets, fractions, strict=True) if fraction <= limit * _FRACTION_TOLERANCE
    ]
    if not allowed:
        raise InputError(f"--cache-fraction {limit} is below {min(fractions):.3g}, the smallest for {model_name}.")
    return max(allowed, key=lambda target: (target.kv_heads * target.head_dim, target.head_dim))


def _explain_invalid_count(model_name: str, source: Architecture, options: ConvertOptions) -> str:
    if options.kv_heads is None:
        return "Missing option --kv-heads or --cache-fraction"
    if source.kv_heads % options.kv_heads:
        return f"--kv-heads {options.kv_heads} does not divide the {source.kv_heads} KV heads of {model_name}"
    if options.kv_heads == source.kv_heads:
        return f"{model_name} already has {source.kv_heads} KV heads"
    if not source.supports_kv_heads(options.kv_heads):
        return f"No stock class supports {model_name} with {options.kv_heads} KV heads"
    return f"{options.kv_heads} KV heads of size {options.head_dim} would not shrink the cache of {model_name}"


def select_targets(model_name: str, source: Architecture, options: ConvertOptions) -> list[Architecture]:
    """Return the requested target, or every possible one for a --dry-run that requests none."""
    if options.kv_heads and options.cache_fraction:
        raise InputError("Give either --kv-heads or --cache-fraction.")
    targets = [
        source.resize_attention(kv_heads, width_factor)
        for width_factor in _list_width_factors(model_name, source, options)
        for kv_heads in reversed(list_divisors(source.kv_heads))
        if kv_heads * width_factor < source.kv_heads and source.supports_kv_heads(kv_heads)
    ]
    if options.dry_run and not (options.kv_heads or options.cache_fraction):
        return targets
    if not targets:
        raise InputError(f"{model_name} already has one KV head, so there is nothing to convert.")
    if options.cache_fraction:
        return [_select_by_fraction(model_name, source, targets, options.cache_fraction)]
    if matches := [target for target in targets if target.kv_heads == options.kv_heads]:
        return matches
    valid_counts = ", ".join(
        str(target.kv_heads) for target in targets if target.width_factor == targets[0].width_factor
    )
    raise InputError(f"{_explain_invalid_count(model_name, source, options)}. Valid counts: {valid_counts}.")
