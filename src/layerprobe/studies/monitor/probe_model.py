"""A probe's way to its model and tokenizer."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

from layerprobe.errors import LayerprobeError
from layerprobe.models.model import Model
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.tokenizer_copy import tokenizer_from_json, tokenizer_json, tokenizer_named
from layerprobe.results.result import Result
from layerprobe.settings.sweep import SweepSettings
from layerprobe.studies.inputs.saved_run import model_of


@dataclass(repr=False)
class ProbeModel:
    result: Result
    source: Any = None  # a name, a folder or a (model, tokenizer) pair; by default, the name in the result
    allows_other: bool = False
    tokenizer_copy: str | None = None  # these two come from a probe's file
    chat_template: str | None = None
    _loaded: Pretrained | None = None
    _tokenizer: Any = None

    def loaded(self, trained: SweepSettings, given: Any = None, allow_other: bool = False) -> Pretrained:
        """One that is given stays for later calls, unless it is let in for this call alone."""
        if given is None and self._loaded is not None:
            return self._loaded
        source = self.source if given is None else given
        model = model_of(self.result, source, trained, allow_other=allow_other or self.allows_other)
        if self.allows_other or not allow_other:
            self._loaded = model
        return model

    def with_tokenizer(self, model: Any, tokenizer: Any) -> tuple[Any, Any]:
        """The user's live model, and their tokenizer or else the probe's own."""
        if isinstance(model, tuple | list) and len(model) == 2 and tokenizer is None:
            model, tokenizer = model
        if not hasattr(model, "base_model"):
            raise LayerprobeError(
                "A probe watches a loaded transformers model. Give the one that you generate with."
            )
        if tokenizer is None and self._tokenizer is None:
            self._tokenizer = self._at_hand() or self._from_elsewhere(model)
        return model, self._tokenizer if tokenizer is None else tokenizer

    def to_save(self) -> tuple[str | None, str | None]:
        """A copy of the tokenizer, if the model has no name to load one by, and the chat template if it is used."""
        tokenizer = self._at_hand()
        if tokenizer is None or self.allows_other:
            return self.tokenizer_copy, self.chat_template
        copy = None if self.result.model.reloadable else self.tokenizer_copy or tokenizer_json(tokenizer)
        return copy, str(tokenizer.chat_template) if self.result.data.conversations else None

    def _at_hand(self) -> Any:
        if self.result.method.medium:
            return None
        if isinstance(self._loaded, Model):
            return self._loaded.tokenizer
        return self.source[1] if isinstance(self.source, tuple | list) and len(self.source) == 2 else None

    def _from_elsewhere(self, network: Any) -> Any:
        record = self.result.model
        if self.tokenizer_copy:
            return tokenizer_from_json(self.tokenizer_copy)
        name = str(self.source) if isinstance(self.source, str | PathLike) else network.name_or_path
        if not name and not record.reloadable:
            raise LayerprobeError("This probe needs the model's tokenizer too: watching(model, tokenizer).")
        if name and name != record.name:
            return tokenizer_named(name)
        return tokenizer_named(record.name, record.revision)
