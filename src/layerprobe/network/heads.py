"""What a model's head predicts, and generating with it."""

from typing import Literal

import torch
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.network.discovery import base_of
from layerprobe.network.loading.failures import quiet_transformers
from layerprobe.network.media.families import is_classifier
from layerprobe.network.network import Network
from layerprobe.network.pretrained import Pretrained
from layerprobe.network.text.model import TextModel

Head = Literal["next_token", "masked_token", "task", "each_position"]


def head_of(model: Network) -> Head:
    if isinstance(model, TextModel):
        return _text_head(model)
    if isinstance(model, Pretrained):
        return _classifier_head(model)
    return "each_position" if model.answers_at_each_position else "task"


def _classifier_head(model: Pretrained) -> Head:
    config = model.module.config
    if not is_classifier(type(model.module).__name__) or config.num_labels < 2:
        raise LayerprobeError(
            f"{model.name} has no classification head, so it has no loss to measure. Sweep a checkpoint that was "
            "fine-tuned to classify, such as google/vit-base-patch16-224."
        )
    if getattr(config, "use_weighted_layer_sum", False):
        raise LayerprobeError(
            f"The head of {model.name} sums all the layers, reading each before an edit would reach it. "
            "Use a classifier that reads only the last."
        )
    return "task"


def _text_head(model: TextModel) -> Head:
    network = model.module
    if not network.config.is_encoder_decoder and network is not base_of(network):
        if "ForSequenceClassification" in type(network).__name__ and network.config.num_labels > 1:
            return "task"
        if network.get_output_embeddings() is not None:
            if model.layout.causal:
                return "next_token"
            has_mask = getattr(model.tokenizer, "mask_token_id", None) is not None
            if has_mask and "ForMaskedLM" in type(network).__name__:
                return "masked_token"
    raise LayerprobeError(
        f"{model.name} ({type(network).__name__}) has no head to measure. Use a causal or masked language model "
        "or a sequence classifier, loaded with its head and, if it masks, its tokenizer; or pass metric= in Python."
    )


def continue_greedily(model: TextModel, prompts: list[list[int]], new_tokens: int) -> list[str]:
    """Under whatever edits are live."""
    ids = _left_padded(model, prompts, model.pad_id)
    room = min(new_tokens, (model.max_tokens or ids.shape[1] + new_tokens) - ids.shape[1])
    if room < 1:
        return [""] * len(prompts)
    stop = model.module.generation_config.eos_token_id
    stop = stop[0] if isinstance(stop, list) else stop
    with quiet_transformers():
        output = model.module.generate(
            input_ids=ids,
            attention_mask=_left_padded(model, [[1] * len(prompt) for prompt in prompts], 0),
            max_new_tokens=room,
            do_sample=False,
            num_beams=1,
            pad_token_id=model.pad_id if stop is None else stop,
        )
    return model.tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)


def _left_padded(model: TextModel, rows: list[list[int]], filler: int) -> Tensor:
    length = max(map(len, rows))
    return torch.tensor([[filler] * (length - len(row)) + row for row in rows], device=model.device)
