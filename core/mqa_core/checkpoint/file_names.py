"""The names of the files in a checkpoint directory."""

from fnmatch import fnmatchcase
from pathlib import Path

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# In transformers' order of preference. Each is a single file, and the index of a sharded one.
WEIGHT_FORMATS = ((WEIGHTS_FILE, INDEX_FILE), ("pytorch_model.bin", "pytorch_model.bin.index.json"))
CARD_FILE = "README.md"
RECIPE_FILE = "mqa_recipe.yaml"
METRICS_FILE = "mqa_metrics.jsonl"
MANIFEST_FILE = "mqa_manifest.json"

# An allowlist, so that a training run's logs, secrets and remote code never reach an output.
COMPANION_PATTERNS = (
    GENERATION_CONFIG_FILE,
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)
_LICENSE_WORDS = ("license", "licence", "copying", "copyright", "notice", "use?policy", "terms?of?use")
# The hub matches patterns case-sensitively.
LICENSE_PATTERNS = tuple(
    "*" + "".join(f"[{char}{char.upper()}]" if char.isalpha() else char for char in word) + "*"
    for word in _LICENSE_WORDS
)
_DOCUMENT_SUFFIXES = ("", ".txt", ".md", ".rst", ".pdf", ".html", ".docx")


def is_license_file(path: Path) -> bool:
    """LICENSE.MIT and MODEL_LICENSE are licence files. check_license.py and license.key are not."""
    is_document = path.suffix.lower() in _DOCUMENT_SUFFIXES or path.name.startswith(("LICEN", "COPYING", "NOTICE"))
    return is_document and any(fnmatchcase(path.name, pattern) for pattern in LICENSE_PATTERNS)


def find_companion_files(directory: Path) -> list[Path]:
    """Return the tokenizer, template, generation and licence files in `directory`."""
    paths = {path for pattern in COMPANION_PATTERNS for path in directory.glob(pattern)}
    return sorted(filter(Path.is_file, paths | set(filter(is_license_file, directory.iterdir()))))


def find_metadata_files(directory: Path) -> set[Path]:
    """Return the files other than weights that belong to the checkpoint in `directory`, if it holds one."""
    weight_names = [name for names in WEIGHT_FORMATS for name in names]
    if not (directory / CONFIG_FILE).is_file() or not any((directory / name).is_file() for name in weight_names):
        return set()
    names = (CONFIG_FILE, METRICS_FILE, MANIFEST_FILE, *weight_names)
    return {*find_companion_files(directory), *(directory / name for name in names)}
