"""Write a sharded Llama with random weights, for measuring time and memory at any size. Nothing is downloaded."""

import random
import string
from pathlib import Path
from typing import NamedTuple

import click
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from mqa_core.runtime.device import select_device


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    vocab_size: int
    tie_word_embeddings: bool


SHAPES = {
    "tiny": Shape(128, 384, 8, 2, 2048, True),
    "small": Shape(768, 2048, 12, 12, 49152, True),
    "1.7b": Shape(2048, 8192, 32, 24, 49152, True),  # SmolLM2-1.7B
    "7b": Shape(4096, 11008, 32, 32, 32000, False),  # Llama-2-7B
}


def generate_documents(word_count: int) -> list[str]:
    rng = random.Random(0)
    lexicon = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(30000)]
    return [" ".join(rng.choices(lexicon, k=500)) for _ in range(-(-word_count // 500))]


def _train_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(generate_documents(200000), vocab_size, show_progress=False, special_tokens=["</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.to_str()), eos_token="</s>")


def write_random_model(shape_name: str, directory: Path, layer_count: int | None = None) -> Path:
    shape = SHAPES[shape_name]
    shape = shape._replace(num_hidden_layers=layer_count or shape.num_hidden_layers)
    config = LlamaConfig(**shape._asdict(), max_position_embeddings=4096, bos_token_id=0, eos_token_id=0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=select_device("auto")).tie_weights()
    torch.manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.uniform_(-0.03, 0.03) if weight.ndim == 2 else weight.fill_(1)
    model.save_pretrained(directory, max_shard_size="2GB")
    _train_tokenizer(shape.vocab_size).save_pretrained(directory)
    return directory


@click.command(help=__doc__)
@click.argument("shape", type=click.Choice(list(SHAPES)))
@click.argument("layers", type=int)
@click.argument("directory", type=click.Path(path_type=Path))
def main(shape: str, layers: int, directory: Path) -> None:
    write_random_model(shape, directory, layers)


if __name__ == "__main__":
    main()
