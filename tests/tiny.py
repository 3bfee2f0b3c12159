"""Tiny random models of real architectures, with tokenizers trained on the bundled sample. All offline."""

import copy
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import layerprobe as lp

VOCABULARY = 700
DEPTH = 3
WIDTH = 32
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

_COMMON = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
_BERT = _COMMON | {"intermediate_size": 48}
_LLAMA = _BERT | {"num_key_value_heads": 2, "head_dim": 8}

CAUSAL = {
    "gpt2": _COMMON,
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "gemma2": _LLAMA | {"sliding_window": 6},
    "mistral": _LLAMA | {"sliding_window": 6},
    "gpt_neox": _BERT,
    "opt": _COMMON | {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": _COMMON,
    "falcon": _COMMON,
}
HYBRID = {  # causal too, with blocks or positions that are not plain attention's
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": _LLAMA
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "granitemoehybrid": _LLAMA
    | {"layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 0, "shared_intermediate_size": 48}
    | {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16},
    "rwkv": {"hidden_size": WIDTH, "num_hidden_layers": DEPTH},
    "mpt": _COMMON,
    "gpt_neo": _COMMON | {"attention_types": [[["local"], DEPTH]]},
    "mixtral": _LLAMA | {"num_local_experts": 4},
}
BIDIRECTIONAL = {
    "bert": _BERT,
    "roberta": _BERT,
    "distilbert": _COMMON | {"hidden_dim": 48},
    "albert": _BERT | {"embedding_size": 16},
    "deberta": _BERT,
    "deberta-v2": _BERT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": _BERT | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "t5": {"d_model": WIDTH, "num_layers": DEPTH, "num_heads": 4, "d_kv": 8, "d_ff": 48},
}


SEES_PADDING = {  # bidirectional too
    "convbert": _BERT | {"embedding_size": WIDTH},
    "fnet": {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "intermediate_size": 48},
}


def tokenizer(kind="bpe"):
    return copy.deepcopy(_trained(kind))


@cache
def _trained(kind):
    specials = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<turn>", "<end>"]
    common = {"vocab_size": VOCABULARY, "special_tokens": specials, "show_progress": False}
    if kind == "bpe":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **common)
    elif kind == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**common)
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        backend.decoder = decoders.Metaspace()
        trainer = trainers.BpeTrainer(**common)
    backend.train_from_iterator([text.text for text in lp.sample().texts], trainer)
    if kind != "bpe":
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)]
        )
    names = ("pad_token", "unk_token", "bos_token", "eos_token", "mask_token")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **dict(zip(names, specials, strict=False))
    )


def model(architecture="gpt2", *, head=None, seed=0, chat=False, **config):
    """A (model, tokenizer) pair. `head` is the end of an Auto class's name, such as "CausalLM"."""
    sizes = (
        (CAUSAL | HYBRID | BIDIRECTIONAL | SEES_PADDING)[architecture] | {"initializer_range": 0.2} | config
    )
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    torch.manual_seed(seed)
    loader = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    network = loader.from_config(transformers.AutoConfig.for_model(architecture, **tokens, **sizes)).eval()
    own = tokenizer("bpe" if architecture in CAUSAL | HYBRID else "wordpiece")
    own.chat_template = CHAT_TEMPLATE if chat else None
    return network, own


def saved(pair, folder):
    for part in pair:
        part.save_pretrained(folder)
    return str(folder)


def sharded(pair, folder):
    """Saved as large models are: in bfloat16, and in several files."""
    pair[0].to(torch.bfloat16).save_pretrained(folder, max_shard_size="20kB")
    pair[1].save_pretrained(folder)
    return str(folder)


def hooks_on(network):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in network.modules())
