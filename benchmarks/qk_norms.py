"""Train small twins with and without Q and K norms until they copy from context, and compare their KL after a fit.

\b
Example: qk_norms.py DATA.jsonl DIRECTORY llama qwen3 olmo2
"""

import json
from functools import cache
from pathlib import Path

import click
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from measure import print_table
from mqa_convert import convert
from mqa_core.training.lr_schedule import compute_lr_multiplier

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 384}
SIZES |= {"initializer_range": 0.05}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32, "max_position_embeddings": 96}
BATCH_SIZE, LENGTH, SPAN_TOKENS, LEARNING_RATE = 16, 96, 24, 1e-3
COPIED_TOKEN_COUNT, COPYING_LOSS, MAX_COPYING_STEPS = 32, 0.3, 1200


@cache
def find_frequent_tokens(tokens: Tensor) -> Tensor:
    """Random spans use only these, since a model this small takes far longer to copy every token."""
    return tokens.bincount().topk(COPIED_TOKEN_COUNT).indices


def draw_batch(tokens: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return [windows, length] ids, and a mask of the repetition of a random span in every second window."""
    ids = tokens[torch.randint(len(tokens) - LENGTH, (BATCH_SIZE, 1), generator=generator) + torch.arange(LENGTH)]
    is_copy = torch.zeros_like(ids, dtype=torch.bool)
    for row in range(0, BATCH_SIZE, 2):
        span = find_frequent_tokens(tokens)[torch.randperm(COPIED_TOKEN_COUNT, generator=generator)[:SPAN_TOKENS]]
        first, second = torch.randint(LENGTH // 2 - SPAN_TOKENS, (2,), generator=generator).tolist()
        second += LENGTH // 2
        ids[row, first : first + SPAN_TOKENS] = ids[row, second : second + SPAN_TOKENS] = span
        is_copy[row, second + 2 : second + SPAN_TOKENS] = True
    return ids, is_copy


@torch.no_grad()
def measure_copying(directory: Path, tokens: Tensor) -> float:
    model, generator = AutoModelForCausalLM.from_pretrained(directory), torch.Generator().manual_seed(1)
    ids, is_copy = map(torch.cat, zip(*(draw_batch(tokens, generator) for _ in range(8)), strict=True))
    return float((model(ids).logits[:, :-1].argmax(-1) == ids[:, 1:])[is_copy[:, 1:]].float().mean())


def draw_periodic_batch(tokens: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return ids and labels of short repeating sequences. Text alone would take far longer to teach copying."""
    periods, positions = torch.randint(6, 16, (32, 1), generator=generator), torch.arange(24)
    indices = torch.rand(32, COPIED_TOKEN_COUNT, generator=generator).argsort(1).gather(1, positions % periods)
    ids = find_frequent_tokens(tokens)[indices]
    return ids, ids.masked_fill(positions <= periods, -100)


def train_model(model_type: str, tokens: Tensor, step_count: int) -> torch.nn.Module:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, bos_token_id=0, eos_token_id=0, pad_token_id=None)
    model, generator = AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    # Gains learn faster than matrices, so that in a short run they spread as those of published models do.
    groups = [{"params": [weight for weight in model.parameters() if weight.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, (0.9, 0.95), fused=True)

    def run_step(ids: Tensor, labels: Tensor, lr_multiplier: float) -> float:
        for group, factor in zip(optimizer.param_groups, (1, 15), strict=True):
            group["lr"] = factor * LEARNING_RATE * min(1, lr_multiplier)
        (loss := model(ids, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    for step in range(MAX_COPYING_STEPS):
        if (loss := run_step(*draw_periodic_batch(tokens, generator), (step + 1) / 20)) < COPYING_LOSS:
            break
    click.echo(f"{model_type} copies with a loss of {loss:.2f} after {step + 1} steps.", err=True)
    for step in range(step_count):
        ids = draw_batch(tokens, generator)[0]
        batch = (ids, ids) if step % 4 else draw_periodic_batch(tokens, generator)
        run_step(*batch, 3 * compute_lr_multiplier(step, step_count))
    return model


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("model_types", nargs=-1)
@click.option("--steps", default=700, help="Steps on text.")
@click.option("--kv-heads", default=(2, 1), multiple=True)
def main(data: Path, directory: Path, model_types: tuple[str, ...], steps: int, kv_heads: tuple[int, ...]) -> None:
    texts, backend, rows = [json.loads(line)["text"] for line in data.open()], ByteLevelBPETokenizer(), []
    backend.train_from_iterator(texts, SIZES["vocab_size"], show_progress=False, special_tokens=["</s>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(backend.to_str()), eos_token="</s>")
    tokens = torch.tensor([token for ids in tokenizer(texts).input_ids for token in (*ids, 0)])
    for model_type in model_types:
        if not (model := directory / model_type).exists():
            train_model(model_type, tokens, steps).save_pretrained(model)
            tokenizer.save_pretrained(model)
        rows.append({"Model": model_type, "KV heads": 4, "KL": 0, "Copied": measure_copying(model, tokens)})
        for count in kv_heads:
            output = directory / f"{model_type}-kv{count}"
            fit = convert(model=model, kv_heads=count, data=data, output=output, overwrite=True, quiet=True).fit
            rows.append(
                {"Model": model_type, "KV heads": count, "KL": fit.kl, "Copied": measure_copying(output, tokens)}
            )
    print_table(rows)


if __name__ == "__main__":
    main()
