"""The KL that 4-bit rounding adds to each model, against that model without it. Weights are rounded as in Q4_0."""

from pathlib import Path

import click
import torch

from measure import print_table
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.modeling.cache_quantization import CacheFormat, QuantizingCache, round_to_blocks
from mqa_core.modeling.forward import compute_hidden_states, list_decoder_layers
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import load_model
from mqa_core.modeling.tokenizer import load_tokenizer
from mqa_core.runtime.device import select_device
from mqa_core.training.token_metrics import compute_token_metrics


@torch.no_grad()
def measure_model(name: str, text: str, window_count: int, seq_len: int) -> dict[str, object]:
    source = resolve_model_source(name)
    model, tokens = load_model(source, select_device("auto"), torch.float32), load_tokenizer(source).encode(text)
    windows = torch.tensor(tokens, device=model.device).unfold(0, seq_len, len(tokens) // window_count)[:window_count]
    head, expected = LMHead.from_model(model), compute_hidden_states(model, windows).flatten(0, 1)

    def measure_kl(cache_format: CacheFormat | None) -> float:
        actual = compute_hidden_states(model, windows, QuantizingCache(model.config, cache_format, False))
        return float(compute_token_metrics(head, expected, head, actual.flatten(0, 1), windows.flatten()).kl.mean())

    row = {"Model": name, "4-bit cache": measure_kl(CacheFormat(4))}
    for layer in list_decoder_layers(model):
        for weight in layer.parameters():
            weight.copy_(round_to_blocks(weight, 4) if weight.ndim > 1 else weight)
    return row | {"4-bit weights": measure_kl(None), "Both": measure_kl(CacheFormat(4))}


@click.command(help=__doc__)
@click.argument("text_file", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, required=True)
@click.option("--windows", default=4)
@click.option("--seq-len", default=512)
def main(text_file: Path, models: tuple[str, ...], windows: int, seq_len: int) -> None:
    text = text_file.read_text(encoding="utf-8")[: 2**18]
    print_table([measure_model(name, text, windows, seq_len) for name in models])


if __name__ == "__main__":
    main()
