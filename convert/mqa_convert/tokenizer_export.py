"""transformers selects a tokenizer class by the model's class, so an adapted model needs an explicit tokenizer."""

from pathlib import Path
from typing import Any

from mqa_core.checkpoint.companions import remove_paths_from_configs
from mqa_core.checkpoint.source import Source
from mqa_core.errors import RunError
from mqa_core.modeling.tokenizer import has_tokenizer, load_tokenizer_backend

_SAMPLE_TEXT = " The naïve  fox's 12,345 jumps…\n\n\tdef f(x):  # 日本語 🙂 "


def _get_signature(tokenizer: Any) -> tuple[object, ...]:
    special_ids = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
    return tokenizer.get_vocab(), special_ids, tokenizer.encode(_SAMPLE_TEXT + (tokenizer.eos_token or ""))


def export_tokenizer(source: Source, output_directory: Path) -> None:
    if has_tokenizer(source):
        tokenizer = load_tokenizer_backend(source)
        tokenizer.save_pretrained(output_directory)
        remove_paths_from_configs(output_directory)
        exported = load_tokenizer_backend(Source(output_directory.name, output_directory))
        if _get_signature(exported) != _get_signature(tokenizer):
            raise RunError(f"The tokenizer of {source.name} gives other ids under the new class. Nothing was written.")
