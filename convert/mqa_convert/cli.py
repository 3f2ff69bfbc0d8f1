"""The mqa-convert command."""

import math

from mqa_convert.api import convert
from mqa_convert.options import ConvertOptions
from mqa_convert.plan import Plan
from mqa_convert.results import Conversion
from mqa_core.config.command import build_command
from mqa_core.data.corpus import format_text_name
from mqa_core.reporting import format_bytes
from mqa_core.scores import format_retrieval


def _format_estimates(plan: Plan) -> str:
    from tabulate import tabulate

    if not plan.estimates:
        return ""
    rows = [
        {
            "Machine": item.machine,
            "Step": item.step,
            "Tokens": f"{item.tokens:,}",
            "Time": f"{item.seconds / 3600:,.1f} h" if item.seconds > 7200 else f"{math.ceil(item.seconds / 60)} min",
            "Memory": format_bytes(item.memory_bytes),
            "Disk": format_bytes(item.disk_bytes),
        }
        for item in plan.estimates
    ]
    title = (
        f"Rough costs at {plan.targets[0].kv_heads} x {plan.targets[0].head_dim}, with --data and without activations:"
    )
    return f"\n\n{title}\n\n{tabulate(rows, 'keys', disable_numparse=True)}"


def _format_plan(plan: Plan) -> str:
    from tabulate import tabulate

    targets = plan.targets + plan.wide_targets
    rows = [
        [
            f"{layout.kv_heads} (now)" if layout is plan.source else layout.kv_heads,
            layout.head_dim,
            layout.kind,
            format_bytes(layout.cache_bytes_per_token),
            format_bytes(layout.cache_bytes),
            f"{layout.parameters_saved:,}",
            f"{layout.attention_flops_ratio:g}x",
            ", ".join(map(str, layout.tensor_parallel_sizes)),
        ]
        for layout in (plan.source, *targets)
    ]
    headers = [
        "KV heads",
        "Size",
        "Kind",
        "Cache/token",
        "Cache total",
        "Parameters saved",
        "Attention FLOPs",
        "TP sizes",
    ]
    class_change = [f"The output will be a {plan.new_class}, which has a KV-head setting."] if plan.new_class else []
    limits = [f"At {layout.kv_heads} x {layout.head_dim}: {limit}." for layout in targets for limit in layout.limits]
    return (
        f"{plan.model} is {plan.source.kind}: {plan.layers} layers, {plan.query_heads} query heads and "
        f"{plan.source.kv_heads} KV heads of size {plan.head_dim}.\n"
        f"Cache in {plan.cache_dtype}, for {plan.context:,} tokens at batch size {plan.batch_size}:\n\n"
        + tabulate(rows, headers, disable_numparse=True)
        + "\n".join(["\n", *plan.notes, *class_change, *limits]).rstrip()
        + _format_estimates(plan)
    )


def _format_result(result: Conversion | Plan) -> str:
    if isinstance(result, Plan):
        return _format_plan(result)
    before, after, fit = result.before, result.after, result.fit
    quality = "not measured. Mean pooling gives noise until it is distilled; --method fit does not."
    class_change = f"  Class     now {result.new_class}, which has a KV-head setting\n" if result.new_class else ""
    head_size = f", of size {before.head_dim} -> {after.head_dim}" if after.head_dim != before.head_dim else ""
    head_size += f", which adds {-after.parameters_saved:,} parameters" if after.parameters_saved < 0 else ""
    if fit:
        text_name = format_text_name(fit.text, fit.split)
        quality = f"{fit.drift:+.3f} nats on {fit.held_out_tokens:,} held-out tokens of {text_name}"
    return (
        f"Wrote {result.output} in {result.seconds:,.1f} s ({result.method}).\n"
        f"  KV heads  {before.kv_heads} ({before.kind}) -> {after.kv_heads} ({after.kind}){head_size}\n"
        f"{class_change}"
        f"  Cache     {format_bytes(before.cache_bytes_per_token)} -> {format_bytes(after.cache_bytes_per_token)} "
        f"per token; {format_bytes(before.cache_bytes)} -> {format_bytes(after.cache_bytes)} "
        f"for {result.context:,} tokens at batch size {result.batch_size}\n"
        f"  Drift     {quality}\n"
        f"  Retrieval {format_retrieval(fit.retrieval if fit else None)}\n"
        f"Next: {result.next_command}"
    )


main = build_command(ConvertOptions, convert, _format_result)
