"""Windows of whole conversations, each of which attends only to itself."""

import json
import random
from collections.abc import Iterator
from itertools import batched, chain, islice

import xxhash

from mqa_core.data.conversations import Conversation
from mqa_core.data.corpus import Corpus
from mqa_core.data.tokenization import encode_chunks, iterate_model_documents
from mqa_core.data.windows import HELD_OUT_DIVISOR, MAX_HELD_OUT_TOKENS, count_held_out_tokens
from mqa_core.errors import InputError
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.reporting import logger
from mqa_distill.loaders.base import DataLoader, DataLoaderState, TrainingBatch
from mqa_distill.loaders.packing import PackedWindow, TrainingSequence, build_packed_batch, pack_sequences
from mqa_distill.loaders.responder import Responder

Document = Conversation | list[int]  # Text among the conversations is split to fit a window.
_SHUFFLE_BLOCK_DOCUMENTS = 4096
# Documents that are answered and packed together: enough for efficient generation, and few enough that the student's
# responses are still its own when it trains on them.
_CPU_ROUND_DOCUMENTS, _GPU_ROUND_DOCUMENTS = 64, 1024
_ASSUMED_RESPONSE_TOKENS = 128


class ChatLoader(DataLoader):
    """`attach_models` must be called before `load_state`. The first documents are held out."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int, seed: int) -> None:
        self.name, self._corpus, self._tokenizer = corpus.name, corpus, tokenizer
        self._length, self._seed, self._has_truncated = seq_len + 1, seed, False
        self.has_unanswered_rows, offsets = False, [0]
        for document in self._iterate_documents():
            offsets.append(offsets[-1] + self._estimate_length(document))
            self.has_unanswered_rows |= isinstance(document, Conversation) and not document.is_answered
            if offsets[-1] >= HELD_OUT_DIVISOR * MAX_HELD_OUT_TOKENS:
                break
        if (count := len(offsets) - 1) < 2:
            raise InputError(f"The data {corpus.name} is too short: it has one conversation, and one is held out.")
        self._held_out_count = min(count // 2, sum(offset < count_held_out_tokens(offsets[-1]) for offset in offsets))

    def attach_models(self, responder: Responder, prompt_weight: float, on_policy_fraction: float) -> None:
        self._responder, self._prompt_weight, self._on_policy_fraction = responder, prompt_weight, on_policy_fraction
        self._round_size = _CPU_ROUND_DOCUMENTS if responder.teacher.device.type == "cpu" else _GPU_ROUND_DOCUMENTS

    def _iterate_documents(self) -> Iterator[Document]:
        tokenizer = self._tokenizer
        for document in iterate_model_documents(self._corpus, tokenizer):
            if isinstance(document, Conversation):
                yield document
            else:
                tokens = chain(*encode_chunks(tokenizer, document), tokenizer.eos_suffix)
                for part in batched(tokens, self._length - len(tokenizer.bos_prefix)):
                    yield [*tokenizer.bos_prefix, *part]

    def _estimate_length(self, document: Document) -> int:
        if not isinstance(document, Conversation):
            return len(document)
        length = len(self._tokenizer.encode(self._tokenizer.render_chat(document)))
        return min(self._length, length + (0 if document.is_answered else _ASSUMED_RESPONSE_TOKENS))

    def _update_hash(self, documents: list[Document]) -> None:
        for document in documents:
            content = [document.messages, document.tools] if isinstance(document, Conversation) else document
            self._digest.update(json.dumps(content, default=str).encode())

    def _build_windows(self, documents: list[Document], on_policy_fraction: float, name: str) -> list[PackedWindow]:
        conversations = [document for document in documents if isinstance(document, Conversation)]
        on_policy_count, length = round(on_policy_fraction * len(conversations)), self._length
        sequences = self._responder.encode_conversations(conversations, on_policy_count, length, f"responses {name}")
        sequences += [TrainingSequence(ids, [True] * len(ids), []) for ids in documents if isinstance(ids, list)]
        if not self._has_truncated and (count := sum(len(sequence.ids) > length for sequence in sequences)):
            self._has_truncated = True
            logger.warning(f"{count} of {len(sequences)} conversations of {self.name} are truncated at --seq-len.")
        sequences = [sequence.truncate(length) for sequence in sequences]
        windows = pack_sequences(sequences, length) if self._responder.can_pack else [[item] for item in sequences]
        random.Random(f"{name}:{self._seed}").shuffle(windows)
        return windows

    def load_state(self, state: DataLoaderState) -> None:
        self.state, self._digest = state, xxhash.xxh3_128()
        state.held_out_document_count = state.held_out_document_count or self._held_out_count
        state.read_document_count = state.read_document_count or state.held_out_document_count
        for block in batched(islice(self._iterate_documents(), state.read_document_count), _SHUFFLE_BLOCK_DOCUMENTS):
            self._update_hash(list(block))
        state.check_text_hash(self._digest.hexdigest(), f"{state.read_document_count:,} rows of --data {self.name}")
        windows = self._build_windows(
            list(islice(self._iterate_documents(), state.held_out_document_count)), 0, "held-out"
        )
        self.validation_batch = build_packed_batch(windows, self._length, 0)
        if not self.validation_batch.token_weights.any():
            raise InputError(
                f"The first conversations of {self.name} have no assistant token within --seq-len. Raise it."
            )
        self._pending, self._documents = json.loads(state.pending_windows), self._iterate_epoch()

    def _iterate_epoch(self) -> Iterator[Document]:
        """Yield the current epoch's remaining documents."""
        state = self.state
        rng, offset = random.Random(f"{self._seed}:{state.epoch}"), state.held_out_document_count
        skipped_count = state.epoch_document_count
        for block in map(list, batched(islice(self._iterate_documents(), offset, None), _SHUFFLE_BLOCK_DOCUMENTS)):
            self._update_hash(block[state.read_document_count - offset :])
            offset += len(block)
            state.read_document_count, state.text_hash = (
                max(state.read_document_count, offset),
                self._digest.hexdigest(),
            )
            rng.shuffle(block)
            yield from block[skipped_count:]
            skipped_count = max(0, skipped_count - len(block))

    def is_ready(self, window_count: int) -> bool:
        return len(self._pending) - self.state.pending_index >= window_count

    def prepare_batch(self, window_count: int) -> None:
        state = self.state
        while not self.is_ready(window_count):
            if documents := list(islice(self._documents, self._round_size)):
                name = f"{state.epoch} {state.epoch_document_count}"
                windows = self._build_windows(documents, self._on_policy_fraction, name)
                state.unique_window_count += 0 if state.epoch else len(windows)
                state.epoch_document_count += len(documents)
                self._pending, state.pending_index = self._pending[state.pending_index :] + windows, 0
                state.pending_windows = json.dumps(self._pending)
            elif not state.epoch_document_count:
                raise InputError(f"The data {self.name} was truncated during the run.")
            else:
                state.epoch_document_count, state.epoch = 0, state.epoch + 1
                self._documents = self._iterate_epoch()
                logger.info(f"Starting epoch {state.epoch + 1} of {self.name}.")

    def get_next_batch(self, window_count: int) -> TrainingBatch:
        state = self.state
        windows = self._pending[state.pending_index :][:window_count]
        state.pending_index += window_count
        state.consumed_window_count += window_count
        return build_packed_batch(windows, self._length, self._prompt_weight)
