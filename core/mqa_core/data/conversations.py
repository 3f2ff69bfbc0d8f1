"""Normalize the common forms of a conversation to the messages that a chat template takes."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mqa_core.errors import InputError

Message = dict[str, Any]
SURROGATE = re.compile("[\ud800-\udfff]")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    location: str = "A built-in conversation"
    # For a prompt and its answer: what a tokenizer without a chat template gets.
    plain_text: str | None = None

    @property
    def is_answered(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    def remove_answer(self) -> "Conversation":
        """Return the prompt: all messages before the last one, if that is the assistant's."""
        has_prompt = self.is_answered and len(self.messages) > 1
        return Conversation(self.messages[:-1], self.tools, self.location) if has_prompt else self


def check_unicode(text: str, location: str) -> str:
    if match := SURROGATE.search(text):
        raise InputError(f"{location} has half of a surrogate pair, {match[0]!a}. Its text was probably truncated.")
    return text


def create_request(text: str) -> Conversation:
    return Conversation([{"role": "user", "content": text}], plain_text=text)


def parse_serialized(value: Any) -> Any:
    """Parse a list or an object that a table holds as JSON or, from pandas, as a Python literal."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def is_message_list(value: Any) -> bool:
    first = parse_serialized(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _parse_content(content: Any, role: str, location: str) -> str:
    if content is None or isinstance(content, str):
        return (content or "").replace("\r\n", "\n")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if all(isinstance(text, str) for text in texts):
        return "".join(map(str, texts)).replace("\r\n", "\n")
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise InputError(f"{location} has a {role} message whose content is not text: {str(content)[:60]!r}.")


def _parse_tool_call(call: Any, location: str) -> dict[str, Any]:
    """Templates serialize the arguments themselves, so a string of JSON would be quoted twice."""
    call = parse_serialized(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise InputError(f"{location} has a tool call without a function name: {str(call)[:60]!r}.")
    arguments = parse_serialized(function.get("arguments") or {})
    identifier = {"id": call["id"]} if "id" in call else {}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_message(raw: Any, location: str) -> Message:
    if not is_message_list([raw]):
        raise InputError(f"{location} has a message without a role: {str(raw)[:60]!r}.")
    message = {key: value for key, value in parse_serialized(raw).items() if value is not None}
    name = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    role, content = _ROLE_ALIASES.get(name, name), message.pop("content", None)
    content = message.pop("value", None) if content is None else content
    calls = parse_serialized(message.pop("tool_calls", None) or message.pop("function_call", None))
    if name == "function_call":
        content, calls = None, parse_serialized(content)
    if content is None and not calls and (unread := [key for key in ("text", "message", "parts") if key in message]):
        raise InputError(f"{location} has a message with its text in {unread[0]!r}. Rename that key to 'content'.")
    if calls:
        message["tool_calls"] = [
            _parse_tool_call(call, location) for call in (calls if isinstance(calls, list) else [calls])
        ]
    return {"role": role, "content": _parse_content(content, role, location)} | message


def parse_conversation(
    raw_messages: list[Any], cells: dict[str, Any], location: str, plain_text: str | None = None
) -> Conversation:
    """`cells` are the row's other columns, of which `system` and `tools` belong to the conversation."""
    messages = [_parse_message(message, location) for message in raw_messages]
    if (system := cells.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _parse_content(system, "system", location)})
    tools = parse_serialized(cells.get("tools") or cells.get("functions")) or []
    tools = list(map(parse_serialized, tools if isinstance(tools, list) else [tools]))
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{location} has tools that are not a list of JSON objects.")
    check_unicode(json.dumps([messages, tools], ensure_ascii=False, default=str), location)
    return Conversation(messages, tools or None, location, plain_text)
