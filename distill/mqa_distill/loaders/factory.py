"""Choose the loader of each --data, and connect it to the models."""

from dataclasses import dataclass

from accelerate import Accelerator

from mqa_core.data.mixture import CorpusMixture
from mqa_core.data.tokenization import inspect_conversations
from mqa_core.errors import InputError
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_distill.distributed import is_sharded
from mqa_distill.loaders.base import DataLoader
from mqa_distill.loaders.chat import ChatLoader
from mqa_distill.loaders.mixed import MixedLoader
from mqa_distill.loaders.responder import Responder
from mqa_distill.loaders.text import TextLoader
from mqa_distill.options import DEFAULT_ON_POLICY_FRACTION, DistillOptions


@dataclass(frozen=True)
class CorpusLoaders:
    """Creating them checks the data, before any weights are loaded."""

    mixture: CorpusMixture
    loaders: list[DataLoader]

    @classmethod
    def from_mixture(cls, mixture: CorpusMixture, tokenizer: Tokenizer, seq_len: int, seed: int) -> "CorpusLoaders":
        loaders: list[DataLoader] = []
        for corpus in mixture.corpora:
            is_chat = not corpus.reads_all_candidates and inspect_conversations(corpus, tokenizer)
            loaders.append((ChatLoader if is_chat else TextLoader)(corpus, tokenizer, seq_len, seed))
        return cls(mixture, loaders)

    @property
    def chat_loaders(self) -> list[ChatLoader]:
        return [loader for loader in self.loaders if isinstance(loader, ChatLoader)]

    def connect_models(self, responder: Responder, prompt_weight: float, on_policy_fraction: float) -> DataLoader:
        prompt_weight = 0 if responder.tokenizer.is_encoder_decoder else prompt_weight  # A source is never predicted.
        for loader in self.chat_loaders:
            loader.attach_models(responder, prompt_weight, on_policy_fraction)
        if len(self.loaders) == 1:
            return self.loaders[0]
        return MixedLoader(self.mixture.name, self.loaders, self.mixture.fractions)


def resolve_on_policy_fraction(
    options: DistillOptions, loaders: CorpusLoaders | None, accelerator: Accelerator
) -> float:
    obstacle = None
    if not (loaders and loaders.chat_loaders):
        obstacle = "needs conversations or prompts in --data"
    elif is_sharded(accelerator):
        obstacle = "does not work with FSDP, whose student cannot generate"
    elif options.next_token_share:
        obstacle = "does not work with --next-token-share, which would reinforce the student's own mistakes"
    if options.on_policy_fraction is None:
        return 0.0 if obstacle else DEFAULT_ON_POLICY_FRACTION
    if options.on_policy_fraction and obstacle:
        raise InputError(f"--on-policy-fraction {obstacle}.")
    return options.on_policy_fraction
