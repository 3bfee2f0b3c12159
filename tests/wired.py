"""A GPT-2 wired by hand. Each word carries two equally plain properties, and the output reads only one.

After a word that is `read` = hi comes a word from the upper half of the vocabulary, and after lo from the
lower half. `idle` is stored just as clearly and affects nothing.
"""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 200
WIDTH = 32


def network(size=1.0):
    """`size` is how large both properties are stored."""
    torch.manual_seed(0)
    sizes = {
        "n_embd": WIDTH,
        "n_layer": 2,
        "n_head": 2,
        "vocab_size": WORDS + 2,
        "tie_word_embeddings": False,
    }
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=WORDS, eos_token_id=WORDS)
    )
    number = torch.arange(WORDS)
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_proj.weight.zero_()
            block.mlp.c_proj.weight.zero_()
        table = model.transformer.wte.weight.normal_()
        table[:WORDS, 0], table[:WORDS, 1] = 2.0 * (number % 2) - 1, 2.0 * (number // 2 % 2) - 1
        table[:, :2] *= size
        table[WORDS:, :2] = 0
        model.lm_head.weight.zero_()[:WORDS, 0] = torch.where(number >= WORDS // 2, 3.0, -3.0)
    backend = Tokenizer(
        models.WordLevel({f"w{n}": n for n in range(WORDS)} | {"<s>": WORDS, "<unk>": WORDS + 1}, "<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model.eval(), transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", unk_token="<unk>"
    )


def sentences(count=400):
    source, rows = np.random.default_rng(0), []
    for _ in range(count):
        numbers = [int(source.integers(WORDS))]
        while len(numbers) < 10:
            numbers.append(int(source.integers(WORDS // 2)) + WORDS // 2 * (numbers[-1] % 2))
        read, idle = ([("lo", "hi")[n // step % 2] for n in numbers] for step in (1, 2))
        rows.append({"words": [f"w{n}" for n in numbers], "read": read, "idle": idle})
    return rows


def circuit():
    """The same behaviour, by way of head 2 of layer 1 and then neuron 5 of layer 2.

    Head 1 of layer 2 and the neurons of layer 1 also hold `read`, to no effect.
    """
    torch.manual_seed(0)
    plain, tokenizer = network()
    width, key = 64, slice(8, 24)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**plain.config.to_dict() | {"n_embd": width, "n_head": 4, "n_inner": 24})
    )
    first, second = model.transformer.h
    with torch.no_grad():
        table = model.transformer.wte.weight.normal_()
        table[:, :2], table[:, 2:4] = plain.transformer.wte.weight[:, :2], 0
        table[:, key] = 4 * torch.nn.functional.normalize(table[:, key])
        table[:, 24:] -= table.sum(1, keepdim=True) / (width - 24)  # or layer norm would mix the properties
        for block in (first, second):
            attention = block.attn.c_attn.weight.zero_()
            attention[key, : 2 * width] = 4 * torch.eye(16).repeat(
                1, 8
            )  # every head attends to its own token
            attention[24:, 2 * width :].normal_(std=0.15)
            block.mlp.c_fc.weight.zero_()[24:].normal_(std=0.15)
            for output in (block.attn.c_proj.weight, block.mlp.c_proj.weight):
                output.zero_()[8:, 24:].normal_(std=0.05)
                output[:, 24:] -= output.sum(1, keepdim=True) / (width - 24)
        carrier, decoy = 2 * 16, 1 * 16
        first.attn.c_attn.weight[:, 2 * width + carrier] = torch.eye(width)[0]
        second.attn.c_attn.weight[0, 2 * width + decoy] = 1
        first.attn.c_proj.weight[carrier, 2] = 1
        first.mlp.c_fc.weight[0, 7] = 3
        second.mlp.c_fc.weight[:, 5] = 3 * torch.eye(width)[2]
        second.mlp.c_proj.weight[5, 3], second.mlp.c_proj.bias[3] = 2 / 3, -1
        model.lm_head.weight.zero_()[:, 3] = plain.lm_head.weight[:, 0]
    return model.eval(), tokenizer


def pairs(count=60):
    """The good next word is from the half that the prompt's last word calls for."""
    source, rows = np.random.default_rng(1), []
    for _ in range(count):
        first, last, lower = source.integers([WORDS, WORDS, WORDS // 2]).tolist()
        sides = [f" w{lower}", f" w{lower + WORDS // 2}"]
        kind = ("lo", "hi")[last % 2]
        rows.append(
            {"prompt": f"w{first} w{last}", "good": sides[last % 2], "bad": sides[1 - last % 2], "kind": kind}
        )
    return rows
