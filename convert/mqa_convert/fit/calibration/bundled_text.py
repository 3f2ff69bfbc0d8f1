"""Text that is added to the user's. Heads that the calibration data does not activate are poorly reconstructed."""

import json
from importlib.resources import files
from itertools import cycle

import torch
from torch import Tensor

from mqa_core.data.conversations import Conversation
from mqa_core.modeling.tokenizer import Tokenizer


def _read_resource(name: str) -> str:
    return files(__package__).joinpath("bundled", name).read_text(encoding="utf-8")


def encode_bundled_text(tokenizer: Tokenizer) -> Tensor:
    """Return [tokens] of code, manuals, maths and other genres, and of dialogue if there is a chat template."""
    ids = tokenizer.encode(_read_resource("text.txt"))
    for turns in json.loads(_read_resource("chats.json")):
        messages = [{"role": role, "content": text} for text, role in zip(turns, cycle(("user", "assistant")))]
        if chat := tokenizer.encode_builtin_chat(Conversation(messages)):
            ids += tokenizer.bos_prefix + chat
    return torch.tensor(ids)
