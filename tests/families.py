"""A tiny random model of any causal family in transformers, made by shrinking its default config."""

from dataclasses import fields

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.tiny import VOCABULARY

CAUSAL_FAMILIES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

_MOST_PARAMETERS = 5_000_000
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks depth"
_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    256: "max_position_embeddings n_positions",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff intermediate_size_mlp "
    "dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    32: "hidden_size n_embd d_model emb_dim embedding_dim embedding_size input_embedding_size lru_width "
    "output_embedding_size word_embed_proj_dim attention_hidden_size ple_embed_dim out_hidden_size "
    "adapter_in_dim adapter_out_dim adapter_input_size adapter_output_size",
    16: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size kv_lora_rank "
    "q_lora_rank o_lora_rank shared_experts_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size chunk_size "
    "router_hidden_size hc_lowrank",
    8: "head_dim swa_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim linear_head_dim kv_channels "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input global_head_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads rotary_dim "
    "encoder_attention_heads swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads "
    "mamba_num_heads mamba_d_state state_size ssm_state_size num_experts n_routed_experts num_local_experts "
    "moe_num_experts zero_expert_num",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 2048}
_INDEXER |= {"indexer_compress_ratio": 4}

# What the rules above miss. A hybrid whose default has one kind of block is given both.
_OWN = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "mamba2": {"head_dim": 16},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "dots1": {"n_shared_experts": 1},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 64},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2], "index_layers": [1], "head_dim": 16, "index_num_heads": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "qwen4_exp_text": _INDEXER,
    "dots3_note_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
    | {"swa_kv_lora_rank": 16, "swa_q_lora_rank": 16},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "hidden_size": 32},
    },
}


def build(family, **config):
    """The family's causal language model."""
    options = _shrunk(transformers.AutoConfig.for_model(family)) | config
    with torch.device("meta"):
        size = _from_options(family, options).num_parameters()
    assert size < _MOST_PARAMETERS, f"it still has {size:,} parameters"
    torch.manual_seed(0)
    return _from_options(family, options).eval()


def _from_options(family, options):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **options))


def _shrunk(default):
    values = {field.name: vars(default).get(field.name) for field in fields(default)}
    options = {name: size for name, size in _SIZES.items() if name in values and values[name] != 0}
    options |= {name: 1 for name, value in values.items() if name.endswith("_token_id") and value}
    options |= {name: on for name, on in [("is_decoder", True), ("initializer_range", 0.2)] if name in values}
    if "kv_lora_rank" in values:  # latent attention has no grouped queries
        options["num_key_value_heads"] = 4
    for name in default.sub_configs:
        if part := getattr(default, name):
            options[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
    return options | _one_block_of_each_kind(values) | _OWN.get(default.model_type, {})


def _one_block_of_each_kind(values):
    depths = [name for name in _DEPTHS.split() if values.get(name)]
    lengths = {values[name] for name in depths}
    lists = {
        name: value for name, value in values.items() if isinstance(value, list) and len(value) in lengths
    }
    kinds = list(zip(*(value for name, value in lists.items() if "type" in name), strict=True))
    kept = sorted({0, -1 % max(lengths, default=2), *map(kinds.index, kinds)})
    return dict.fromkeys(depths, len(kept)) | {
        name: [value[k] for k in kept] for name, value in lists.items()
    }
