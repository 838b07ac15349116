"""A tiny, random model of any model type of transformers."""

import contextlib
import copy
import dataclasses

import torch

from tests.support.optional import needs

transformers = needs("transformers")
auto = needs("transformers.models.auto.modeling_auto")

TASKS = {
    "causal": (transformers.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
_MOST_PARAMETERS = 8_000_000
_LAYERS = 2

# Each value, and the names under which configs know it.
_SIZES = [
    (128, "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size mamba_d_ssm"),
    (64, "hidden_size dim d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim"),
    (32, "intermediate_size ffn_dim n_inner dff d_ff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size"),
    (32, "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size"),
    (32, "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"),
    (32, "intermediate_size_mlp hidden_dim mlp_only_intermediate_size entity_vocab_size entity_emb_size"),
    (32, "pronunciation_vocab_size pronunciation_embed_dim shape_vocab_size shape_embed_dim"),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (_LAYERS, "num_encoder_layers num_decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_encoder_attention_heads num_decoder_attention_heads"),
    (2, "num_key_value_heads o_groups index_n_heads linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (16, "head_dim kv_channels d_kv d_head v_head_dim index_head_dim hidden_size_per_layer_input"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (8, "rotary_dim qk_rope_head_dim qk_nope_head_dim index_topk"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts zero_expert_num"),
    (1, "depth index_kv_heads index_num_heads"),
    (
        1,
        "n_shared_experts n_group n_groups topk_group first_k_dense_replace num_dense_layers",
    ),
    (16, "mamba_d_head mamba_head_dim"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size mamba_chunk_size chunk_size"),
    (6, "sliding_window attention_chunk_size window_size"),
    (0, "pad_token_id num_kv_shared_layers"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (0.1, "initializer_range init_std"),
]
_VALUES = {name: value for value, names in _SIZES for name in names.split()}
_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "doge": {"is_moe": True},
    "esmc": {"num_key_value_heads": 4},
    "flint": {"mlp_only_layers": []},
    "gemma3n_text": _SHARING,
    "gemma4_text": _SHARING | {"global_head_dim": 16, "enable_moe_block": True},
    "gemma4_unified_text": _SHARING | {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "attention_head_size": 16},
    "t5": {"decoder_start_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "n_mamba_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _options(config_class):
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    options = {
        name: _VALUES[name]
        for name, default in defaults.items()
        if name in _VALUES and not isinstance(default, (list, tuple))
    }
    for window in ("sliding_window", "attention_chunk_size"):
        if defaults.get(window) is None:
            options.pop(window, None)
    if "kv_lora_rank" in defaults:  # Latent attention has keys for every head, of a size that it derives.
        options["num_key_value_heads"] = options.get("num_attention_heads")
        options.pop("head_dim", None)
    full_size = None
    with contextlib.suppress(Exception):  # Some have no defaults.
        full_size = config_class()
    if "layer_types" in defaults and "num_hidden_layers" in options and getattr(full_size, "layer_types", None):
        layer_types = list(dict.fromkeys(full_size.layer_types))
        options["num_hidden_layers"] = max(_LAYERS, len(layer_types))
        options["layer_types"] = (layer_types * _LAYERS)[: options["num_hidden_layers"]]
    for name in config_class.sub_configs:
        part = getattr(full_size, name, None)
        if part is not None:
            options[name] = type(part)(**_options(type(part)))
    return options | _EXCEPTIONS.get(config_class.model_type, {})


def tiny_config(model_type, task="causal", **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    options = _options(config_class)
    if task == "causal" and hasattr(config_class, "is_decoder"):
        options["is_decoder"] = True
    return config_class(**options | changes)


def build(config, task="causal", **options):
    """The same weights for any `options`. It raises `MemoryError` before a model that is not tiny fills the memory."""
    count = 0

    def limit(module, name, parameter):
        nonlocal count
        count += parameter.numel()
        if count > _MOST_PARAMETERS:
            raise MemoryError(f"{config.model_type} has sizes that are not known here")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(limit):
        return TASKS[task][0].from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()


def tiny_model(model_type, task="causal", **options):
    return build(tiny_config(model_type, task), task, **options)
