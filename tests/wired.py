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


def network():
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
