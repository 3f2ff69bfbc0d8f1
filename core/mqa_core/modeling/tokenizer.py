"""A model's tokenizer, restricted to the ids that the model has and with a repeatable chat template."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from transformers import AutoTokenizer

from mqa_core.architectures.t5 import ENCODER_DECODER_TYPES
from mqa_core.checkpoint.companions import read_companion_json
from mqa_core.checkpoint.source import Source
from mqa_core.data.conversations import Conversation
from mqa_core.errors import InputError
from mqa_core.modeling.encoder_decoder import get_decoder_start_id
from mqa_core.modeling.loading import explain_load_error, load_config

PAIR_TOKENS = 512  # The length that T5 was trained at, which its config does not enforce.
# A template that inserts the current date gets this one, so that results do not depend on the day.
_TEMPLATE_DATE = datetime(2025, 1, 15, 12)
_DATE_FIELDS = {f"%{code}": _TEMPLATE_DATE.strftime(f"%{code}") for code in "aAbBcdeFHIjmMpSTxXyYzZ"} | {
    "%-d": "15",
    "%-m": "1",
}
# transformers passes only plain data to a template, so a macro shadows its strftime_now.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for code, value in date_fields.items() %}{% set result.text = result.text.replace(code, value) %}{% endfor %}"
    "{{ result.text }}{% endmacro %}\n"
)


class Tokenizer:
    is_encoder_decoder = False

    def __init__(self, backend: Any, model_vocab_size: int, model_name: str = "the model") -> None:
        self.backend, self._model_vocab_size, self._model_name = backend, model_vocab_size, model_name
        self.vocab_size = min(len(backend), model_vocab_size)
        self.has_chat_template = bool(backend.chat_template)
        bos, eos = backend.bos_token_id, backend.eos_token_id
        # Each of these is a list of one id, or empty. `bos_prefix` is what the tokenizer itself prepends.
        self.bos_prefix = self._check_ids([bos] if backend.encode("a")[:1] == [bos] else [])
        self.eos_suffix = self._check_ids([] if eos is None else [eos])
        self.separator: list[int] = []  # Between the source and the target of an encoder-decoder.
        # The token that preceded a document in pretraining, whether or not the tokenizer prepends it.
        self.document_start = [token for token in (bos, eos) if token is not None and token < model_vocab_size][:1]

    def _check_ids(self, ids: list[int]) -> list[int]:
        """Unused tokens beyond the embedding are common and harmless, so only those that occur are errors."""
        if (largest := max(ids, default=0)) >= self._model_vocab_size:
            raise InputError(
                f"The tokenizer of {self._model_name} does not match the model: it gives {self.decode([largest])!r} "
                f"the id {largest}, but vocab_size in config.json is {self._model_vocab_size}. Resize the embedding."
            )
        return ids

    @property
    def bos_probability(self) -> float:
        """The fraction of training windows that get `document_start`. A model must see both kinds of window."""
        return 0.75 if self.bos_prefix else 0.125

    def encode(self, text: str) -> list[int]:
        return self._check_ids(self.backend.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def remove_special_tokens(self, ids: Sequence[int]) -> Sequence[int]:
        """Return `ids` unchanged if nothing would remain."""
        special_ids = set(self.backend.all_special_ids)
        return [token for token in ids if token not in special_ids] or ids

    def render_chat(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """Apply the chat template. The result has no `bos_prefix`, since windows add their own."""
        if not self.has_chat_template:
            raise InputError(
                f"{conversation.location} holds chat messages, but the tokenizer has no chat template. Give plain text."
            )
        try:
            text = self.backend.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=_DATE_MACRO + self.backend.get_chat_template(tools=conversation.tools),
                date_fields=_DATE_FIELDS,
            )
        except Exception as error:  # A template can raise any exception.
            raise InputError(
                f"{conversation.location}: the chat template of {self._model_name} rejects the conversation: {error}"
            ) from error
        return text.removeprefix(self.backend.bos_token) if self.bos_prefix else text

    def encode_builtin_chat(self, conversation: Conversation, add_generation_prompt: bool = False) -> list[int]:
        """Return [] if there is no template or it rejects the conversation, as a task-specific template may."""
        try:
            return self.encode(self.render_chat(conversation, add_generation_prompt))
        except InputError:
            return []


class PairTokenizer(Tokenizer):
    """For an encoder-decoder. A conversation's last answer is the target, and its other messages are the source."""

    is_encoder_decoder = True

    def __init__(self, backend: Any, model_vocab_size: int, model_name: str, config: Any) -> None:
        super().__init__(backend, model_vocab_size, model_name)
        self.has_chat_template, self.bos_prefix, self._start_id = True, [], get_decoder_start_id(config)
        self.separator = [*self.eos_suffix, self._start_id]
        tasks = (getattr(config, "task_specific_params", None) or {}).values()
        self.task_prefixes = [str(task["prefix"]) for task in tasks if "prefix" in task]

    def encode(self, text: str) -> list[int]:
        return [token for token in super().encode(text) if token != self._start_id]

    def render_chat(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        return "\n".join(message["content"] for message in conversation.messages)

    def encode_builtin_chat(self, conversation: Conversation, add_generation_prompt: bool = False) -> list[int]:
        return self.encode_pair(conversation, PAIR_TOKENS)

    def encode_pair(self, conversation: Conversation, max_length: int) -> list[int]:
        """Return the source, `separator` and the target, if there is one. A long source is cut before the target."""
        prompt, length = conversation.remove_answer(), max_length - len(self.separator)
        target = []
        if prompt is not conversation:
            target = self.encode(conversation.messages[-1]["content"]) + self.eos_suffix
        source = self.encode(self.render_chat(prompt))[: max(length // 2, length - (len(target) or length // 4 + 1))]
        return source + self.separator + target[: length - len(source)]

    def count_source_tokens(self, pair_ids: list[int]) -> int:
        """The next token is the decoder's start token."""
        return pair_ids.index(self._start_id)


def has_tokenizer(source: Source) -> bool:
    patterns = ("tokenizer.json", "*.model", "vocab.*", "tekken.json")
    return any(any(source.metadata_directory.glob(pattern)) for pattern in patterns)


def load_tokenizer_backend(source: Source) -> Any:
    if not has_tokenizer(source):
        raise InputError(f"{source.name} has no tokenizer: {source.directory / 'tokenizer.json'} is missing.")
    load_config(source)
    file_names = ", ".join(sorted(path.name for path in source.directory.glob("tokenizer*")))
    try:
        with explain_load_error(f"the tokenizer of {source.name} ({file_names})"):
            return AutoTokenizer.from_pretrained(source.directory, trust_remote_code=False)
    except InputError:
        read_companion_json(source.directory)  # Names a damaged file, which transformers does not.
        raise


def load_tokenizer(teacher: Source, *students: Source) -> Tokenizer:
    """Return the tokenizer of `teacher`, which all `students` must share."""
    backend = load_tokenizer_backend(teacher)
    for student in students:
        differing = backend.get_vocab().items() ^ load_tokenizer_backend(student).get_vocab().items()
        if token_count := len({token for token, _ in differing}):
            raise InputError(f"{student.name} has another tokenizer than the teacher: {token_count:,} tokens differ.")
    configs = {source.name: load_config(source) for source in (teacher, *students)}
    sizes, teacher_config = (
        {name: config.get_text_config().vocab_size for name, config in configs.items()},
        configs[teacher.name],
    )
    smallest = min(sizes, key=sizes.__getitem__)
    for name, config in configs.items():
        if config.is_encoder_decoder and config.model_type not in ENCODER_DECODER_TYPES:
            raise InputError(f"{name} is an encoder-decoder other than T5, Flan-T5 or mT5, which is not supported.")
    if len({config.is_encoder_decoder for config in configs.values()}) > 1:
        raise InputError(f"Either all or none of {', '.join(configs)} must be encoder-decoders.")
    if teacher_config.is_encoder_decoder:
        return PairTokenizer(backend, sizes[smallest], smallest, teacher_config)
    return Tokenizer(backend, sizes[smallest], smallest)
