"""JSON files that hold one object."""

import json
from pathlib import Path
from typing import Any

from mqa_core.errors import InputError

_MAX_JSON_BYTES = 2**25


def read_json(path: Path, max_bytes: int = _MAX_JSON_BYTES) -> dict[str, Any]:
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"it is larger than {max_bytes:,} bytes")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
