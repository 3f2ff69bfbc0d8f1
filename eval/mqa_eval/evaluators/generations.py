"""Greedy responses of each model to the same prompts."""

from dataclasses import replace
from statistics import fmean

from mqa_core.data.chat_encoding import encode_prompt
from mqa_core.data.conversations import Conversation, create_request
from mqa_core.data.corpus import Corpus
from mqa_core.data.repetition import is_looping
from mqa_core.errors import InputError
from mqa_core.modeling.responses import Response, generate_responses
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_eval.evaluators.base import LoadedModel
from mqa_eval.results import Generation, ResponseRates
from mqa_eval.tool_calls import has_valid_tool_call

EXAMPLE_PROMPTS = ("The capital of France is", "Photosynthesis is the process by which", "def is_prime(n):")
_EXAMPLE_TOKENS = 40


def _generate(loaded: LoadedModel, tokenizer: Tokenizer, prompts: list[list[int]], limits: list[int]) -> list[Response]:
    with use_onednn_matmul(loaded.model.device, loaded.model.dtype):
        return generate_responses(loaded.model, tokenizer, prompts, limits, title=f"{loaded.info.name} answers")


class ExampleEvaluator:
    """A few continuations for the report to show."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer, self._limits = tokenizer, [min(_EXAMPLE_TOKENS, max_length // 2)] * len(EXAMPLE_PROMPTS)
        encoded = (
            tokenizer.encode_builtin_chat(create_request(text), True) or tokenizer.encode(text)
            for text in EXAMPLE_PROMPTS
        )
        self._prompts = [(tokenizer.bos_prefix + ids)[-(max_length // 2) :] for ids in encoded]
        self.continuations: dict[str, list[str]] = {}  # By model name.

    def prepare(self, teacher: LoadedModel) -> None:
        self.evaluate(teacher)

    def evaluate(self, student: LoadedModel) -> None:
        responses = _generate(student, self._tokenizer, self._prompts, self._limits)
        self.continuations[student.info.name] = [self._tokenizer.decode(item.ids, True) for item in responses]


def _read_prompts(corpus: Corpus, tokenizer: Tokenizer) -> list[Conversation | str]:
    """Each line of a text file is one prompt. A chat model gets plain text as a user's message."""
    prompts: list[Conversation | str] = []
    for document in corpus.iterate_documents():
        if isinstance(document, Conversation):
            calls = (index for index, message in enumerate(document.messages) if "tool_calls" in message)
            request = replace(
                document, messages=document.messages[: next(calls, len(document.messages)) + 1]
            ).remove_answer()
            is_plain = document.plain_text and not tokenizer.has_chat_template
            prompts.append(request.messages[-1]["content"] if is_plain else request)
            continue
        texts = document if isinstance(document, tuple) else "".join(document).splitlines()
        prompts += [create_request(text) if tokenizer.has_chat_template else text for text in texts if text.strip()]
    if not prompts:
        raise InputError(f"--prompts {corpus.name} holds no prompt.")
    return prompts


class GenerationEvaluator:
    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, max_new_tokens: int, max_length: int, has_student: bool
    ) -> None:
        prompts, self._tokenizer, self._has_student = _read_prompts(corpus, tokenizer), tokenizer, has_student
        self._tools = [None if isinstance(prompt, str) else prompt.tools for prompt in prompts]
        self._prompts = [
            tokenizer.bos_prefix + tokenizer.encode(prompt)
            if isinstance(prompt, str)
            else encode_prompt(tokenizer, prompt)
            for prompt in prompts
        ]
        self._limits = [min(max_new_tokens, max_length - len(prompt)) for prompt in self._prompts]
        if min(self._limits) < 1:
            number = self._limits.index(min(self._limits)) + 1
            raise InputError(f"Prompt {number} of {corpus.name} fills the models' {max_length}-token context.")
        self._max_new_tokens = max_new_tokens
        self.results: list[Generation] = []

    def _measure_rates(self, loaded: LoadedModel) -> ResponseRates:
        responses = _generate(loaded, self._tokenizer, self._prompts, self._limits)
        calls = [
            has_valid_tool_call(self._tokenizer.decode(response.ids), tools)
            for response, tools in zip(responses, self._tools, strict=True)
            if tools
        ]
        return ResponseRates(
            stop_rate=fmean(response.has_stopped for response in responses),
            loop_rate=fmean(is_looping(response.ids) for response in responses),
            tool_call_rate=fmean(calls) if calls else None,
            mean_tokens=fmean(len(response.ids) for response in responses),
        )

    def _append_result(self, loaded: LoadedModel, rates: ResponseRates) -> None:
        self.results.append(
            Generation(loaded.info.name, len(self._prompts), self._max_new_tokens, self._teacher_rates, rates)
        )

    def prepare(self, teacher: LoadedModel) -> None:
        self._teacher_rates = self._measure_rates(teacher)
        if not self._has_student:
            self._append_result(teacher, self._teacher_rates)

    def evaluate(self, student: LoadedModel) -> None:
        self._append_result(student, self._measure_rates(student))
