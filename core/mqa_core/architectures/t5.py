"""The family of the T5 subclass in mqa_core/modeling/modeling_mqa_t5.py."""

from mqa_core.architectures.family import LM_HEAD_WEIGHT, Family

T5_MODEL_TYPE = "mqa_t5"
ENCODER_DECODER_TYPES = ("t5", "mt5", T5_MODEL_TYPE)
T5_CLASS = "MqaT5ForConditionalGeneration"
T5_POSITION_BIAS = "position_bias_table"
_ATTENTION_NAMES = ("SelfAttention", "EncDecAttention", "")
_MODULE = "modeling_mqa_t5"


class _T5Family(Family):
    """A decoder block is three layers: self-attention, cross-attention and the MLP."""

    @property
    def tied_weights(self) -> tuple[str, ...]:
        return "shared.weight", "encoder.embed_tokens.weight", self.embedding_weight, LM_HEAD_WEIGHT

    def get_layer_name(self, layer_index: int) -> str:
        return "decoder.block.{}.layer.{}".format(*divmod(layer_index, self.layers_per_block))

    def get_relative_attention_name(self, layer_index: int) -> str:
        return _ATTENTION_NAMES[layer_index % self.layers_per_block]

    def is_cross_attention(self, layer_index: int) -> bool:
        return layer_index % self.layers_per_block == 1


T5_FAMILY = _T5Family(
    base_model="decoder",
    other_top_level_modules=("lm_head", "shared", "encoder"),
    layers="block",
    final_norm="final_layer_norm",
    qkv_projections=("q", "k", "v"),
    output_projection="o",
    per_query_head_tensors=(T5_POSITION_BIAS,),
    layers_per_block=len(_ATTENTION_NAMES),
    defaults={"tie_word_embeddings": True, "max_position_embeddings": 512},
    has_attention=lambda config, index: bool(_ATTENTION_NAMES[index % len(_ATTENTION_NAMES)]),
    code_file=f"{_MODULE}.py",
    auto_map={"AutoConfig": f"{_MODULE}.MqaT5Config", "AutoModelForSeq2SeqLM": f"{_MODULE}.{T5_CLASS}"},
)
