"""Reading one site while someone else calls a model: each token once, in order, or a refusal."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
import transformers
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.models.calls import (
    CACHE_NAMES,
    around_generate,
    first_given,
    generation_option,
    is_recurrent,
    named_arguments,
)
from layerprobe.models.layout import Layout
from layerprobe.models.sites import trunk_of, visiting
from layerprobe.site import Site

_DRAFTS = "the model reads drafted tokens that may be taken back"
# Options of `generate`: the values that leave each unused, and what happens otherwise.
_UNFOLLOWED: dict[str, tuple[tuple, str]] = {
    "num_beams": ((1,), "the rows swap their texts at each step"),
    "assistant_model": ((), _DRAFTS),
    "assistant_early_exit": ((), _DRAFTS),
    "prompt_lookup_num_tokens": ((), _DRAFTS),
    "penalty_alpha": ((0,), _DRAFTS),
    "guidance_scale": ((1,), "the model also runs on other prompts"),
    "token_healing": ((False,), "the prompt is rewritten"),
    "custom_generate": ((), "the decoding loop is unknown"),
    "inputs_embeds": ((), "the prompt's tokens are unknown"),
}


@dataclass(frozen=True)
class Prompts:
    """The start of each row's sequence, on the CPU."""

    ids: Tensor  # [rows, tokens]
    real: Tensor  # [rows, tokens] False for padding
    goes_on: bool  # whether `generate` will continue them
    filler: int | None = None  # the token that follows a finished row's last


class Follower(Protocol):
    def begin(self, prompts: Prompts) -> None:
        """New sequences start."""

    def advance(self, ids: Tensor, states: Tensor) -> None:
        """Their next tokens [rows, tokens], with float32 states [rows, tokens, width], all on the CPU."""


@contextmanager
def following(network: Any, layout: Layout, site: Site, follower: Follower) -> Iterator[None]:
    """Report the tokens of each `generate` call, and of each plain call, as the model computes them."""
    passes = _Passes(network, follower)

    # These are functions and not methods, so that a copy of the model shares them and does not copy `passes`.
    def before_pass(module: nn.Module, args: tuple, kwargs: dict) -> None:
        if module is network:
            passes.before(named_arguments(module.forward, args, kwargs))

    def after_pass(module: nn.Module, *_: Any) -> None:
        if module is network:
            passes.after()

    with ExitStack() as undo:
        undo.enter_context(network.register_forward_pre_hook(before_pass, with_kwargs=True))
        undo.enter_context(network.register_forward_hook(after_pass))
        refuse_batch = partial(_refuse, "With generate_batch, many texts share one row")
        undo.enter_context(around_generate(network, passes.generating, refuse_batch))
        visitors = {site: lambda states: passes.keep(states)}
        undo.enter_context(visiting(trunk_of(network), layout, visitors, first=False))
        yield


def stopping_criteria(should_stop: Callable[[], Tensor]) -> Any:
    """For `generate`, from a function that says which rows [rows] have to stop."""
    return transformers.StoppingCriteriaList([lambda ids, *_, **__: should_stop().to(ids.device)])


class _Passes:
    """Works out which tokens of each forward call are new."""

    def __init__(self, network: Any, follower: Follower) -> None:
        self._network, self._follower = network, follower
        self._generating: Prompts | None = None
        self._prompt = torch.empty(0, 0)  # with a row for each sequence that is returned
        self._seen = 0  # tokens
        self._new: Tensor | None = None  # [rows, tokens], during a pass
        self._states: Tensor | None = None

    @contextmanager
    def generating(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        option = partial(generation_option, self._network, arguments)
        for name, (unused, consequence) in _UNFOLLOWED.items():
            if option(name) is not None and option(name) not in unused:
                _refuse(f"With {name}, {consequence}")
        filler = option("eos_token_id") if option("pad_token_id") is None else option("pad_token_id")
        filler = None if filler is None else int(torch.as_tensor(filler).flatten()[0])
        self._generating, self._seen = _prompts(arguments, goes_on=True, filler=filler), 0
        try:
            yield
        finally:
            self._generating = self._new = None
        if not self._seen:
            _refuse("This generate never called the model itself")

    def before(self, arguments: Mapping[str, Any]) -> None:
        self._new = self._states = None
        if self._generating is None:
            prompts = _prompts(arguments, goes_on=False)
            if arguments.get("position_ids") is None and not prompts.real[:, 0].all():
                raise LayerprobeError(
                    "Outside generate, padding on the left moves a text to other positions, which may change "
                    "its states. Pad on the right, or give position_ids."
                )
            self._follower.begin(prompts)
            self._new = prompts.ids
            return
        if arguments.get("input_ids") is None:
            _refuse("This generate gives the model no token ids")
        ids = arguments["input_ids"].cpu()
        if not self._seen:
            self._begin(self._generating, len(ids))
        self._new = self._unseen(ids)
        self._seen += self._new.shape[1]

    def keep(self, states: Tensor) -> None:
        if self._new is not None:
            self._states = states[:, -self._new.shape[1] :].detach().to("cpu", torch.float32, copy=True)

    def after(self) -> None:
        ids, states, self._new, self._states = self._new, self._states, None, None
        if ids is None or states is None:
            _refuse("The model ran without passing the probe's site")
        self._follower.advance(ids, states)

    def _begin(self, given: Prompts, rows: int) -> None:
        """Several return sequences repeat each prompt in turn."""
        ids, real = (part.repeat_interleave(rows // len(part), 0) for part in (given.ids, given.real))
        self._prompt = ids
        self._follower.begin(Prompts(ids, real, given.goes_on, given.filler))

    def _unseen(self, ids: Tensor) -> Tensor:
        """A pass holds the next part of the prompt, or one new token: alone, or after all that went before."""
        seen, length = self._seen, ids.shape[1]
        in_prompt = seen < self._prompt.shape[1]
        if in_prompt:
            is_next = torch.equal(ids, self._prompt[:, seen : seen + length].to(ids.dtype))
        else:
            is_next = len(ids) == len(self._prompt) and length in (1, seen + 1)
        if not is_next:
            _refuse("This generate does not read the prompt and then one token at a time")
        return ids if in_prompt else ids[:, -1:]


def _prompts(arguments: Mapping[str, Any], *, goes_on: bool, filler: int | None = None) -> Prompts:
    ids = first_given(arguments, "input_ids", "inputs")
    if ids is None:
        _refuse("Without input_ids, the prompt's tokens are unknown")
    if any(_holds_tokens(arguments.get(name)) for name in CACHE_NAMES):
        _refuse("This call continues a cache, whose tokens went by unscored")
    mask = arguments.get("attention_mask")
    if mask is None and len(ids) > 1 and filler is not None and 0 < (ids[:, 0] == filler).sum() < len(ids):
        _refuse("Without an attention_mask, padding looks like text")
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        _refuse("This attention_mask does not have the shape of input_ids")
    real = torch.ones_like(ids) if mask is None else mask
    return Prompts(ids.cpu(), real.cpu().bool(), goes_on, filler)


def _holds_tokens(cache: Any) -> bool:
    if cache is None:
        return False
    if is_recurrent(cache):
        return cache.has_previous_state()
    return not hasattr(cache, "get_seq_length") or bool(cache.get_seq_length())


def _refuse(obstacle: str) -> NoReturn:
    raise LayerprobeError(
        f"{obstacle}, so a probe cannot follow the text. Call generate with the whole prompt as input_ids, and "
        "decode greedily or by sampling."
    )
