"""A name, a folder or a loaded pair becomes a `TextModel`. At the end, its tokenizer as a probe file keeps it."""

import copy
import json
from base64 import b64decode, b64encode
from contextlib import nullcontext, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import tokenizers
import torch
import transformers

from layerprobe.devices import choose_device
from layerprobe.errors import LayerprobeError
from layerprobe.network.clone import settled
from layerprobe.network.discovery import base_of, find_sites, trunk_of
from layerprobe.network.loading.adapters import require_steady_adapters
from layerprobe.network.loading.casting import checked_pair, name_of, private_network
from layerprobe.network.loading.checkpoints import (
    checked_name,
    checkpoint_tokenizer,
    commit_of,
    lacks_any_weight,
    read_config,
    read_network,
)
from layerprobe.network.loading.failures import explaining_failure, quiet_transformers
from layerprobe.network.loading.sizing import Placement, headless_loader, place_checkpoint, place_loaded
from layerprobe.network.network import Network
from layerprobe.network.text.model import TextModel
from layerprobe.settings.model import LoadSettings

HeadWanted = bool | Literal["if_saved"]

_ROUND_TRIP = "the cat is on a mat"
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "mask_token", "cls_token", "sep_token")


def load_model(
    source: Any,
    settings: LoadSettings,
    *,
    with_head: HeadWanted = False,
    on_demand: bool | None = None,
    reads_ids: bool = False,
) -> TextModel:
    """Load a checkpoint, or wrap a (model, tokenizer) pair without changing either.

    `on_demand` leaves a checkpoint's weights on disk until each is used. By default, a model that would not fit does.
    With `reads_ids`, it needs no tokenizer.
    """
    if isinstance(source, TextModel):
        return source
    if isinstance(source, Network):
        raise LayerprobeError(f"This reads texts with a transformers model, and {source.name} is a Network.")
    with quiet_transformers():
        if isinstance(source, str | PathLike):
            model = _load_checkpoint(checked_name(source), settings, with_head, on_demand, reads_ids)
        else:
            model = _wrap_objects(as_pair(source) if reads_ids else source, settings)
        if not reads_ids:
            _check_tokenizer(model)
    return replace(
        model,
        reads_ids=reads_ids,
        **settings.model_dump(include={"chat_date", "special_tokens", "line_breaks"}),
    )


def as_pair(source: Any) -> Any:
    """A loaded model that came alone, with None for its tokenizer."""
    return (source, None) if isinstance(source, torch.nn.Module) else source


def measure_model(source: Any, settings: LoadSettings) -> Placement:
    """The model's size, and the precision that loading would give it. Of a checkpoint, only the config is read."""
    if isinstance(source, TextModel):
        return replace(place_loaded(source.module, settings), dtype=source.dtype)
    if not isinstance(source, str | PathLike):
        return place_loaded(checked_pair(source, None)[0], settings)
    with quiet_transformers():
        return place_checkpoint(read_config(checked_name(source), settings), settings)


def _load_checkpoint(
    name: str, settings: LoadSettings, with_head: HeadWanted, on_demand: bool | None, reads_ids: bool
) -> TextModel:
    choose_device(settings.device)
    config = read_config(name, settings)
    with explaining_failure(name, config, settings):
        tokenizer = None
        with (
            suppress(Exception) if reads_ids else nullcontext()
        ):  # of token ids, only masking and a metric may want one
            tokenizer = checkpoint_tokenizer(name, settings)
        loader = _loader_with_head(config) if with_head else headless_loader(config)
        network, missing = read_network(name, loader, config, settings, on_demand)
        if _lacks_tied_embeddings(network, missing):
            del network  # so that two are never in memory
            network, missing = _read_through_head(name, config, settings, on_demand)
    require_steady_adapters(name, network)
    sites = find_sites(settled(network))
    if lacks_any_weight(name, network, trunk_of(network), sites, missing) and network is not base_of(network):
        if with_head is True:
            raise LayerprobeError(
                f"{name} was saved without a head, so it has no behaviour to measure. Use a checkpoint with a "
                "language-model or classification head, or pass metric= to erase in Python."
            )
        network = base_of(network)
    revision = commit_of(name, settings.revision)
    if reads_ids and tokenizer is not None and not _has_vocabulary(tokenizer):
        tokenizer = None  # transformers makes up an empty one for a folder that has none
    return TextModel(name, sites, network, tokenizer, revision=revision, reloadable=True)


def _lacks_tied_embeddings(network: Any, missing: set[str]) -> bool:
    is_tied = getattr(network.config.get_text_config(), "tie_word_embeddings", False)
    if not (missing and is_tied and network is base_of(network)):
        return False
    table = trunk_of(network).get_input_embeddings().weight
    return any(key in missing for key, weight in network.named_parameters() if weight is table)


def _read_through_head(
    name: str, config: Any, settings: LoadSettings, on_demand: bool | None
) -> tuple[Any, set[str]]:
    """The network without its head. safetensors' `save_model` keeps tied embeddings under the head's name alone."""
    loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else _loader_with_head(config)
    whole, missing = read_network(name, loader, config, settings, on_demand)
    lacking = {id(weight) for key, weight in whole.named_parameters() if key in missing}
    base = base_of(whole)
    return base, {key for key, weight in base.named_parameters() if id(weight) in lacking}


def _loader_with_head(config: Any) -> Any:
    saved_as = "".join(config.architectures or ())
    if "ForSequenceClassification" in saved_as:
        return transformers.AutoModelForSequenceClassification
    if config.is_encoder_decoder or headless_loader(config) is not transformers.AutoModel:
        return headless_loader(config)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText  # whose base, unlike a causal model's, is AutoModel's
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "ForCausalLM" in saved_as:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def _wrap_objects(source: Any, settings: LoadSettings) -> TextModel:
    original, tokenizer = checked_pair(source, None)
    name = name_of(original)
    require_steady_adapters(name, original)
    network = private_network(original, settings)
    # Encoding changes a tokenizer's padding and special-token state.
    return TextModel(name, find_sites(network), network, copy.deepcopy(tokenizer))


def _has_vocabulary(tokenizer: Any) -> bool:
    return len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1


def _check_tokenizer(model: TextModel) -> None:
    tokenizer = model.tokenizer
    is_fast = getattr(tokenizer, "is_fast", False)
    if not is_fast and not isinstance(tokenizer, transformers.PreTrainedTokenizer):
        raise LayerprobeError(
            f"The tokenizer of {model.name} gives neither character offsets nor tokens to match to a text. "
            "Use a fast tokenizer (one with a tokenizer.json)."
        )
    if not _has_vocabulary(tokenizer):
        raise LayerprobeError(f"{model.name} has no vocabulary. Save the tokenizer beside the model.")
    if not is_fast:  # its tokens are matched to each text
        return
    ids = tokenizer(_ROUND_TRIP, add_special_tokens=False)["input_ids"]
    decoded = tokenizer.decode(ids)
    if tokenizer.unk_token_id not in ids and decoded.lower().split() == [_ROUND_TRIP.replace(" ", "")]:
        raise LayerprobeError(
            f"The tokenizer of {model.name} loses spaces: {_ROUND_TRIP!r} comes back as {decoded!r}. "
            "This transformers version misreads it; try another version."
        )


def tokenizer_json(tokenizer: Any) -> str:
    if not tokenizer.is_fast:  # it has no single description, so its files are kept
        with TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
            return json.dumps({"files": {path.name: b64encode(path.read_bytes()).decode() for path in paths}})
    options = {name: getattr(tokenizer, name) for name in (*_ROLES, "chat_template", "model_max_length")}
    return json.dumps({"backend": tokenizer.backend_tokenizer.to_str(), **options})


def tokenizer_from_json(text: str) -> Any:
    stored = json.loads(text)
    if "files" in stored:
        with TemporaryDirectory() as folder:
            for name, content in stored["files"].items():
                (Path(folder) / Path(name).name).write_bytes(b64decode(content))
            return tokenizer_named(folder)
    options = {name: stored[name] for name in (*_ROLES, "chat_template", "model_max_length")}
    backend = tokenizers.Tokenizer.from_str(stored["backend"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def tokenizer_named(name: str, revision: str | None = None) -> Any:
    try:
        with quiet_transformers():
            return transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
    except Exception as error:  # every backend has its own types
        raise LayerprobeError(
            f"Cannot load the tokenizer of {name!r}. Give it with the model: watching(model, tokenizer)."
        ) from error
