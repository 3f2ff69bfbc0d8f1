"""The mqa-distill command."""

import os

from mqa_core.config.command import build_command
from mqa_core.data.corpus import format_text_name
from mqa_core.scores import format_retrieval
from mqa_distill.api import distill
from mqa_distill.options import DistillOptions
from mqa_distill.results import Distillation


def _format_result(result: Distillation) -> str:
    kept = f"the weights of step {result.best_step:,}" if result.best_step else "no step helped, so they are unchanged"
    epochs = f" ({result.passes_over_text:.1f} epochs)" if result.passes_over_text > 1 else ""
    skipped = f"  Skipped   {result.skipped_steps:,} steps with a non-finite loss\n" if result.skipped_steps else ""
    text_name = format_text_name(result.text, result.split)
    return (
        f"Wrote {result.output} in {result.seconds:,.0f} s ({kept}).\n"
        f"  Trained   {result.steps:,} steps on {result.tokens:,} tokens of {text_name}"
        f"{epochs}, at {result.tokens_per_second:,.0f} tokens/s\n{skipped}"
        f"  Drift     {result.drift_before:+.3f} -> {result.drift_after:+.3f} nats "
        f"(KL {result.kl_before:.3f} -> {result.kl_after:.3f}) on {result.held_out_tokens:,} held-out tokens\n"
        f"  Retrieval {format_retrieval(result.retrieval_after, result.retrieval_before)}\n"
        f"Next: {result.next_command}"
    )


main = build_command(DistillOptions, distill, _format_result, should_print=lambda: os.environ.get("RANK", "0") == "0")
