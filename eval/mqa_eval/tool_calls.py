"""Whether a generated response has a valid tool call."""

import json
import re
from contextlib import suppress
from typing import Any

from mqa_core.data.conversations import parse_serialized


def has_valid_tool_call(text: str, tools: list[Any]) -> bool:
    """Whether `text` has a JSON object with the name of one of `tools` and all the arguments that it requires."""
    functions = [tool.get("function", tool) for tool in tools]
    for match in re.finditer(r"\{", text):
        with suppress(ValueError, RecursionError):
            call = json.JSONDecoder().raw_decode(text, match.start())[0]
            arguments = parse_serialized(call.get("arguments", call.get("parameters")))
            for function in functions:
                required = (function.get("parameters") or {}).get("required") or ()
                is_named = "name" in call and call["name"] == function.get("name")
                is_definition = "description" in call  # The model repeats the tool in place of calling it.
                if is_named and not is_definition and isinstance(arguments, dict) and set(required) <= set(arguments):
                    return True
    return False
