"""A GPT-2 wired by hand, in which one head hands a property from the subject to the last word.

A text is "the SUBJECT FILLER end". Odd subjects call for " are" and even ones for " is". Head 2 of layer 2, at
"end", copies that from the subject, and the output reads nothing else. Head 1 of layer 1 copies it idly.
"""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SUBJECTS, FILLERS = 40, 10
WORDS = [
    *(f"s{number}" for number in range(SUBJECTS)),
    *(f"f{number}" for number in range(FILLERS)),
    *("the", "end", "is", "are", "<s>", "<unk>", "has", "have", "goes", "go"),
]
VERBS = [("is", "are"), ("has", "have"), ("goes", "go")]
_WIDTH, _HEAD = 64, 16
_NUMBER, _IS_SUBJECT, _IS_END, _COPY, _IDLE_COPY, _NOISE = range(6)


def network():
    torch.manual_seed(0)
    ids = {word: number for number, word in enumerate(WORDS)}
    sizes = {"n_embd": _WIDTH, "n_layer": 3, "n_head": 4, "vocab_size": len(WORDS)}
    special = {"bos_token_id": ids["<s>"], "eos_token_id": ids["<s>"]}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **special, tie_word_embeddings=False)
    )
    with torch.no_grad():
        table = model.transformer.wte.weight.normal_(std=0.5)
        table[:, :_NOISE] = 0
        table[:SUBJECTS, _NUMBER] = 4.0 * (torch.arange(SUBJECTS) % 2) - 2
        table[:SUBJECTS, _IS_SUBJECT], table[ids["end"], _IS_END] = 2, 2
        table[:, _NOISE:] -= table.sum(1, keepdim=True) / (_WIDTH - _NOISE)  # or layer norm would mix them
        model.transformer.wpe.weight.zero_()
        for block in model.transformer.h:
            for module in (block.attn.c_attn, block.attn.c_proj, block.mlp.c_proj):
                module.weight.zero_()
        _copy_from_subject(model.transformer.h[0].attn, head=1, into=_IDLE_COPY)
        _copy_from_subject(model.transformer.h[1].attn, head=2, into=_COPY)
        model.lm_head.weight.zero_()
        for singular, plural in VERBS:
            model.lm_head.weight[[ids[singular], ids[plural]], _COPY] = torch.tensor([-1.0, 1.0])
    backend = Tokenizer(models.WordLevel(ids, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", unk_token="<unk>"
    )
    return model.eval(), tokenizer


def lookup():
    """A model of facts: after a subject comes that same subject. No direction serves two of them."""
    model, tokenizer = network()
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_proj.weight.zero_()
        model.transformer.wte.weight[:SUBJECTS] = torch.eye(SUBJECTS, _WIDTH)
        model.lm_head.weight.zero_()[:SUBJECTS] = torch.eye(SUBJECTS, _WIDTH)
    return model, tokenizer


def _copy_from_subject(attention, head, into):
    query, key, value = (part * _WIDTH + head * _HEAD for part in range(3))
    attention.c_attn.weight[_IS_END, query] = attention.c_attn.weight[_IS_SUBJECT, key] = 3
    attention.c_attn.weight[_NUMBER, value] = 1
    attention.c_proj.weight[head * _HEAD, [into, _NOISE]] = torch.tensor([0.3, -0.3])


def pairs(subjects=SUBJECTS // 2):
    """In every third pair, the source's filler has one token more than the base's."""
    return [
        {
            "base": ["the", f"s{2 * number}", f"f{number % FILLERS}", "end"],
            "source": [
                "the",
                f"s{2 * number + 1}",
                "f0 " * (number % 3 == 0) + f"f{number % FILLERS}",
                "end",
            ],
            "base_next": " is",
            "source_next": " are",
        }
        for number in range(subjects)
    ]
