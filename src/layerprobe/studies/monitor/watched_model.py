"""Checking that a user's live model is one that a probe can watch."""

import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from layerprobe.errors import LayerprobeError
from layerprobe.models.following import Habits
from layerprobe.models.model import Model
from layerprobe.models.text_tokens import TextTokens
from layerprobe.progress import log
from layerprobe.results.result import Result
from layerprobe.settings.reuse import ReopenSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.saved_run import model_of, settings_of
from layerprobe.studies.monitor.reading import reads_rendered_chats, why_not_running


@dataclass(frozen=True, repr=False)
class WatchedModel:
    habits: Habits
    tokens: TextTokens


# The check reads every weight, which is too slow to repeat for each prompt.
_CHECKING = threading.Lock()
_CHECKED: WeakKeyDictionary[Any, tuple[list, dict[tuple, WatchedModel]]] = WeakKeyDictionary()


def why_not_watchable(result: Result, site: Site) -> str | None:
    if result.data.conversations and not _reads_replies(result):
        return "it was trained on other turns than the assistant's, which is the one that a model writes"
    return why_not_running(result, site)


def watched_model(result: Result, network: Any, tokenizer: Any, allow_other: bool) -> WatchedModel:
    weights = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in network.parameters()]
    key = (
        result.model.model_dump_json(),
        result.data.conversations,
        reads_rendered_chats(result),
        result.method.settings.get("line_breaks"),
        allow_other,
        tokenizer,
        str(tokenizer.chat_template),
    )
    with _CHECKING:
        if network not in _CHECKED or _CHECKED[network][0] != weights:
            _CHECKED[network] = weights, {}
        known = _CHECKED[network][1]
        if key not in known:
            known[key] = _checked(result, network, tokenizer, allow_other)
    if network.training:
        raise LayerprobeError(
            "The model is in training mode, where dropout changes its states. Call model.eval()."
        )
    return known[key]


def _checked(result: Result, network: Any, tokenizer: Any, allow_other: bool) -> WatchedModel:
    loaded = model_of(
        result, (network, tokenizer), settings_of(result, ReopenSettings()), allow_other=allow_other
    )
    assert isinstance(loaded, Model)  # a probe of files cannot watch
    if (dtype := str(network.dtype).removeprefix("torch.")) != result.model.dtype:
        log.warning(
            "The model runs in %s and the probe was trained in %s, so its scores will differ a little.",
            dtype,
            result.model.dtype,
        )
    tokens = TextTokens(loaded, in_replies=result.data.conversations, rendered=reads_rendered_chats(result))
    return WatchedModel(Habits.of(network), tokens)


def _reads_replies(result: Result) -> bool:
    if result.data.roles:
        return "assistant" in result.data.roles
    options = result.method.settings  # an older run says only how its data was read
    if options.get("role"):
        return options["role"] == "assistant"
    return bool(options.get("assistant")) or not any(options.get(name) for name in ("chat", "user", "system"))
