"""Any of transformers' language and vision-language architectures, shrunk to many small layers."""

import math

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.children import MiB

WEIGHT_BYTES = 32 * MiB
VOCABULARY = 500
_FIRST_DEPTH, _TOWER_DEPTH, _TOWER_WIDTH = 8, 2, 128
_DEPTHS = {"num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "num_blocks"}
_DEPTHS |= {"encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"}
_NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size unpadded_vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab
        decoder_vocab_size""",
    512: """intermediate_size ffn_dim n_inner d_ff d_inner dff dim_ff ffn_hidden_size encoder_ffn_dim
        decoder_ffn_dim intermediate_size_mlp mlp_dim dense_intermediate_size mamba_d_ssm
        prefix_dense_intermediate_size""",
    256: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width
        attention_hidden_size out_hidden_size projection_dim output_dim embedding_dim text_hidden_size
        projector_hidden_size output_proj_dim input_embedding_size output_embedding_size""",
    128: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size q_lora_rank
        shared_intermediate_size moe_shared_expert_intermediate_size max_position_embeddings n_positions
        expert_intermediate_size share_expert_dim o_lora_rank""",
    64: """head_dim d_head d_kv kv_channels v_head_dim kv_lora_rank qk_head_dim linear_key_head_dim
        linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim global_head_dim swa_head_dim
        attention_head_dim dim_head linear_head_dim""",
    32: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads
        n_mamba_heads state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads index_n_heads
        decoder_attention_heads num_key_value_heads num_kv_heads linear_num_key_heads linear_num_value_heads
        linear_num_heads swa_num_attention_heads swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts zero_expert_num",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_LEFT_OPEN = {
    "head_dim",
    "num_key_value_heads",
    "n_routed_experts",
    "num_experts_per_tok",
    "n_shared_experts",
}
_OWN_SIZES = {
    "mamba2": {"num_heads": 8},
    # It seeds its dropout and its hashing anew in each pass.
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "hash_seed": 0}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "qwen2_vl_text": {"num_attention_heads": 2, "num_key_value_heads": 2},
    "qwen2_5_vl_text": {"num_attention_heads": 2, "num_key_value_heads": 2},
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 1},
    # Autograd holds the gradients of looped layers until their last pass, so the loop is one small layer.
    "inkling2_loop_text": {"loop_layer_index_end": 7, "n_layers_per_attn_res_block": 1}
    | {"moe_intermediate_size": 32},
    "zaya": {"num_experts_per_tok": 1},
    "llava": {"image_seq_length": 4},
    "clip_vision_model": {"image_size": 28, "patch_size": 14},
}
# Their activations take more than the tests leave room for.
NEED_CHECKPOINTING = {"kimi_linear", "inkling2_loop_text"}
_AUTO_CLASSES = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM"),
    **dict.fromkeys(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "AutoModelForImageTextToText"),
}
ARCHITECTURES = sorted(_AUTO_CLASSES)


def auto_class(kind):
    return getattr(transformers, _AUTO_CLASSES[kind])


def _shrunk(settings, depth):
    full_depths = [value for name, value in settings.items() if name in _DEPTHS]

    def shrink(name, value):
        if isinstance(value, list) and len(value) in full_depths:
            return [shrink(name, value[at % len(value)]) for at in range(depth)]
        if name == "per_layer_config" and value:
            return {at: _shrunk(layer, depth) for at, layer in value.items() if int(at) < depth}
        if isinstance(value, dict) and (name.endswith("config") or name == "rope_parameters"):
            if "vision" in name or "audio" in name:
                narrow = {width: _TOWER_WIDTH for width in ("hidden_size", "embed_dim") if width in value}
                return _shrunk(value, _TOWER_DEPTH) | narrow
            return _shrunk(value, depth)
        if name == "mrope_section" and value:
            return [8, 12, 12]
        if name in _LEFT_OPEN and value is None:
            return _SIZES[name]
        if type(value) is not int:
            return value
        if name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 64
        return depth if name in _DEPTHS else value and _SIZES.get(name, value)

    own = _OWN_SIZES.get(settings.get("model_type"), {})
    if "head_dim" in settings and settings["head_dim"] == settings.get("qk_rope_head_dim", 0):
        own = {"head_dim": _SIZES["qk_rope_head_dim"]} | own
    has_experts = any(settings.get(name) for name in ("num_experts", "num_local_experts", "moe_num_experts"))
    if has_experts and "intermediate_size" in settings:
        own = {"intermediate_size": _SIZES["moe_intermediate_size"]} | own
    return {name: shrink(name, value) for name, value in settings.items()} | own


def _sized(kind, depth):
    cls = transformers.CONFIG_MAPPING[kind]
    config = cls.from_dict(_shrunk(cls().to_dict(), depth))
    with torch.device("meta"):
        return config, [param.nbytes for param in auto_class(kind).from_config(config).parameters()]


def small_config(kind):
    """With about `WEIGHT_BYTES`, and no large tensor. It raises if the table of sizes does not get there."""
    config, sizes = _sized(kind, _FIRST_DEPTH)
    if sum(sizes) < WEIGHT_BYTES:
        config, sizes = _sized(kind, min(math.ceil(_FIRST_DEPTH * WEIGHT_BYTES / sum(sizes)), 24))
    if not 0.85 * WEIGHT_BYTES < sum(sizes) < 2.5 * WEIGHT_BYTES or max(sizes) > 3 * MiB:
        raise ValueError(f"{sum(sizes) // MiB} MiB, of which {max(sizes) // MiB} MiB are in one tensor")
    return config


def batch(config, step):
    tokens = torch.arange(8, 24).view(2, 8) + step
    if config.model_type != "llava":
        return {"input_ids": tokens, "labels": tokens}
    tokens[:, :4] = config.image_token_id
    pixels = torch.linspace(-1, 1, 2 * 3 * 28 * 28).view(2, 3, 28, 28)
    return {"input_ids": tokens, "labels": tokens, "pixel_values": pixels}
