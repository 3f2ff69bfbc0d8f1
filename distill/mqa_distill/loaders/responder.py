"""Turn documents into training sequences, with responses from the teacher or the student where they are needed."""

from dataclasses import dataclass
from itertools import compress

from accelerate import Accelerator
from accelerate.utils import gather_object

from mqa_core.data.chat_encoding import encode_conversation, encode_prompt
from mqa_core.data.conversations import Conversation
from mqa_core.data.repetition import is_looping, mark_repeated_tokens
from mqa_core.modeling.loading import Model
from mqa_core.modeling.responses import Sampling, generate_responses
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.runtime.seeding import create_generator
from mqa_distill.loaders.packing import TrainingSequence

_TEMPERATURE = 0.7  # Of the teacher. The student decodes greedily, which exposes its loops.
# A student that loops never stops, and the start of the loop is enough to learn from.
_MAX_TEACHER_TOKENS, _MAX_STUDENT_TOKENS = 1024, 192


@dataclass(frozen=True)
class Responder:
    accelerator: Accelerator
    teacher: Model
    student: Model
    tokenizer: Tokenizer
    seed: int
    can_pack: bool  # Whether both models keep packed sequences apart.
    is_sharded: bool = False

    def _generate(
        self, model: Model, prompts: list[list[int]], length: int, stream_name: str
    ) -> list[TrainingSequence]:
        """Every process gets all responses. With a sharded teacher, they must all run the same forward passes."""
        accelerator, is_teacher = self.accelerator, model is self.teacher
        rank, count = (0, 1) if self.is_sharded else (accelerator.process_index, accelerator.num_processes)
        local_prompts, limit = prompts[rank::count], _MAX_TEACHER_TOKENS if is_teacher else _MAX_STUDENT_TOKENS
        sampling = Sampling(create_generator(self.seed, f"{stream_name} {rank}", model.device), _TEMPERATURE)
        limits = [min(limit, length - len(prompt)) for prompt in local_prompts]
        title = f"The {'teacher' if is_teacher else 'student'} answers"
        responses = generate_responses(
            model, self.tokenizer, local_prompts, limits, sampling if is_teacher else None, title
        )
        chats = []
        for prompt, (ids, has_stopped) in zip(local_prompts, responses, strict=True):
            is_repeated = mark_repeated_tokens(ids) if not is_teacher and (is_looping(ids) or not has_stopped) else []
            loop_indices = list(compress(range(len(prompt), length), is_repeated))
            chats.append(TrainingSequence(prompt + ids, [False] * len(prompt) + [True] * len(ids), loop_indices))
        return gather_object(chats if count > 1 or accelerator.is_main_process else [])

    def encode_conversations(
        self, conversations: list[Conversation], on_policy_count: int, length: int, stream_name: str
    ) -> list[TrainingSequence]:
        """The student answers the first `on_policy_count`, and the teacher those of the rest that have no answer.

        A conversation whose prompt leaves no room within `length` tokens is returned as it is.
        """
        sequences: list[TrainingSequence] = []
        prompts: dict[bool, list[list[int]]] = {True: [], False: []}
        for index, conversation in enumerate(conversations):
            is_on_policy = index < on_policy_count
            request = conversation.remove_answer() if is_on_policy else conversation
            if not request.is_answered and len(prompt := encode_prompt(self.tokenizer, request, length)) < length:
                prompts[is_on_policy].append(prompt)
            else:
                sequences.append(TrainingSequence(*encode_conversation(self.tokenizer, conversation, length), []))
        for is_on_policy, model in ((False, self.teacher), (True, self.student)):
            if prompts[is_on_policy]:
                sequences += self._generate(model, prompts[is_on_policy], length, f"{stream_name} {is_on_policy}")
        return sequences
