"""A LoRA adapter's folder, which holds a few small weights and names the model that they go on.

The adapter runs beside its base's weights and is not merged, so those can be quantised, or stay on disk.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    find_adapter_config_file,
)

from layerprobe.errors import LayerprobeError, listing
from layerprobe.network.discovery import trunk_of
from layerprobe.network.internals import file_if_any
from layerprobe.network.loading.sizing import headless_loader

_MERGE = (
    "Merge it into its base model with peft's merge_and_unload(), and save the result with the tokenizer."
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_WEIGHT_FILES = (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME)
_STEERED_BY_WRAPPER = ("XLORA", "POLY")
_LOADERS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_CLASSIFIERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


@dataclass(frozen=True)
class Adapter:
    name: str
    revision: str | None
    options: dict[str, Any]  # its adapter_config.json

    @property
    def base(self) -> str:
        return self.options["base_model_name_or_path"]

    @property
    def base_revision(self) -> str | None:
        return self.options.get("revision")

    @property
    def has_tokenizer(self) -> bool:
        return any(_has_file(self.name, file, self.revision) for file in _TOKENIZER_FILES)

    def loader(self, config: Any) -> Any:
        """That of the class which it was trained on, since its weights are named after that class's modules.

        A classifier's number of classes, which only the adapter knows, is set on `config`.
        """
        weights = self._weights()
        if classifiers := [weight for name, weight in weights.items() if name.endswith(_CLASSIFIERS)]:
            config.num_labels = len(classifiers[0])
        if config.get_text_config() is not config and any(".language_model." in name for name in weights):
            return transformers.AutoModelForImageTextToText
        if self.options.get("task_type") in _LOADERS:
            return getattr(transformers, _LOADERS[self.options["task_type"]])
        trained_on = (self.options.get("auto_mapping") or {}).get("base_model_class", "")
        heads = {"ForMaskedLM": "AutoModelForMaskedLM", "ForCausalLM": "AutoModelForCausalLM"}
        heads |= {"LMHeadModel": "AutoModelForCausalLM"}
        found = next((loader for ending, loader in heads.items() if trained_on.endswith(ending)), None)
        return getattr(transformers, found) if found else headless_loader(config)

    def attach(self, network: Any) -> None:
        """peft passes over weights that it finds no place for, which would leave the base model as it was."""
        import peft

        adapted = peft.PeftModel(network, peft.PeftConfig.from_pretrained(self.name, revision=self.revision))
        try:
            report = adapted.load_adapter(self.name, "default", revision=self.revision, torch_device="cpu")
        except RuntimeError as error:
            raise self._misfit(str(error).splitlines()[-1].strip()) from error
        if unplaced := [*report.unexpected_keys, *report.missing_keys]:
            raise self._misfit(listing(unplaced, 2))
        network.eval()
        trunk_of(network).config.adapter_options = json.dumps(self.options)  # its scale is in no weight

    def _weights(self) -> dict[str, Any]:
        import peft

        return peft.load_peft_weights(self.name, device="cpu", revision=self.revision)

    def _misfit(self, detail: str) -> LayerprobeError:
        return LayerprobeError(
            f"The adapter {self.name} does not fit its base, {self.base} ({detail}). {_MERGE}"
        )


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """None for a whole model, and for whatever cannot be found, which loading will explain."""
    path = None
    with suppress(OSError, ValueError):
        path = find_adapter_config_file(name, revision=revision)
        if path and _is_whole_model(name, revision):
            path = None
    if path is None:
        return None
    adapter = Adapter(name, revision, json.loads(Path(path).read_text(encoding="utf-8")))
    kind, base = adapter.options.get("peft_type"), adapter.options.get("base_model_name_or_path")
    if "num_virtual_tokens" in adapter.options:
        raise LayerprobeError(
            f"{name} is a learnt prompt ({kind}), which changes no layer. Probe its base, {base}."
        )
    _require_steady(name, adapter.options)
    if kind != "LORA" or not base:
        raise LayerprobeError(
            f"{name} holds an adapter, but not a LoRA adapter that names its base model. {_MERGE}"
        )
    if base.startswith((".", "/")) and not Path(base).is_dir():
        raise LayerprobeError(
            f"The adapter {name} goes on the model in {base}, and there is no such folder. "
            "Correct base_model_name_or_path in its adapter_config.json."
        )
    if find_spec("peft") is None:
        raise LayerprobeError(
            f"{name} holds a LoRA adapter, which needs the peft package: install layerprobe[lora]."
        )
    return adapter


def without_peft_wrapper(wrapped: Any) -> Any:
    """The transformers model within, whose layers hold the adapter."""
    if wrapped.active_peft_config.is_prompt_learning:
        raise LayerprobeError(
            "This adapter is a learnt prompt, which changes no layer. Probe its base model."
        )
    _require_steady("This model", vars(wrapped.active_peft_config))
    return wrapped.get_base_model()


def require_steady_adapters(name: str, network: Any) -> None:
    """Of a transformers model that has had adapters put into it."""
    for options in getattr(network, "peft_config", {}).values():
        _require_steady(name, vars(options))


def _require_steady(name: str, options: dict[str, Any]) -> None:
    """Only peft's wrapper switches these on, so the layers alone would give the base model's states."""
    if options.get("alora_invocation_tokens"):
        kind = "an activated LoRA (alora_invocation_tokens)"
    elif options.get("peft_type") in _STEERED_BY_WRAPPER:
        kind = "a mixture of adapters"
    else:
        return
    raise LayerprobeError(
        f"{name} holds {kind}, which acts only when it is called through peft. Record the states of the loaded "
        "PeftModel with layerprobe.capture, and probe them with sweep_arrays."
    )


def _is_whole_model(name: str, revision: str | None) -> bool:
    """Trainers often leave a config.json beside an adapter, so that alone does not make one."""
    has_config = _has_file(name, "config.json", revision)
    return has_config and any(_has_file(name, file, revision) for file in _WEIGHT_FILES)


def _has_file(name: str, file: str, revision: str | None) -> bool:
    return file_if_any(name, file, revision) is not None
