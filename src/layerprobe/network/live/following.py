"""Reading one site while someone else calls a model: each token once, in order, or a refusal."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
import transformers
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.network.clone import share_weights
from layerprobe.network.discovery import find_sites, trial_ids, trunk_of
from layerprobe.network.layout import Layout
from layerprobe.network.live.tracking import (
    CACHE_NAMES,
    around_generate,
    first_given,
    generation_option,
    is_recurrent,
    named_arguments,
)
from layerprobe.network.loading.adapters import without_peft_wrapper
from layerprobe.network.passes import visiting
from layerprobe.network.proof import ROUNDING, agree, agree_in_float32
from layerprobe.network.text.model import frequency_switches
from layerprobe.progress import log
from layerprobe.site import Site

_PADDING_TOLERANCE = 1e-3
_DEFAULT_NEW_TOKENS = 20  # of `generate`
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


@dataclass(frozen=True, repr=False)
class Habits:
    """What must be known of a model in order to follow it."""

    layout: Layout
    ignores_left_padding: bool
    frequency_switches: list[int]

    @classmethod
    def of(cls, network: Any) -> "Habits":
        return cls(find_sites(network), _ignores_left_padding(network), frequency_switches(trunk_of(network)))


class Follower(Protocol):
    def begin(self, prompts: Prompts) -> None:
        """New sequences start."""

    def advance(self, ids: Tensor, states: Tensor) -> None:
        """Their next tokens [rows, tokens], with float32 states [rows, tokens, width], all on the CPU."""

    def end(self) -> None:
        """The sequences are finished."""


_OPEN: set["_Passes"] = set()  # in any thread
_OPENED_HERE: ContextVar[tuple["_Passes", ...]] = ContextVar("followed", default=())  # in this thread or task


@contextmanager
def following(model: Any, habits: Habits, site: Site, follower: Follower) -> Iterator[None]:
    """Report the tokens of each `generate` call, and of each plain call, as the model computes them."""
    network = network_of(model)
    passes = _Passes(network, habits, follower)
    called = {model, network}  # a PeftModel skips its network's hooks

    # These are functions and not methods, so that a copy of the model shares them and does not copy `passes`.
    # torch gives no keywords to a hook that another thread is adding or removing.
    def before_pass(module: nn.Module, args: tuple, kwargs: dict | None = None) -> None:
        if module in called and kwargs is not None:
            passes.before(named_arguments(network.forward, args, kwargs))

    def after_pass(module: nn.Module, *_: Any) -> None:
        if module in called:
            passes.after()

    with ExitStack() as undo:
        for module in called:
            undo.enter_context(module.register_forward_pre_hook(before_pass, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(after_pass))
        refuse_batch = partial(_refuse, "With generate_batch, many texts share one row")
        undo.enter_context(around_generate(network, passes.generating, refuse_batch))
        visitors = {site: lambda states: passes.keep(states)}
        undo.enter_context(visiting(trunk_of(network), habits.layout, visitors, first=False))
        undo.enter_context(passes.opened())
        yield


def network_of(model: Any) -> Any:
    """The transformers model itself, which is within a PeftModel."""
    return without_peft_wrapper(model) if hasattr(model, "get_base_model") else model


def stopping_criteria(follower: Follower, should_stop: Callable[[], Tensor]) -> Any:
    """For `generate`, from a function that says which rows [rows] have to stop."""
    return transformers.StoppingCriteriaList([_Stop(follower, should_stop)])


@dataclass(frozen=True, eq=False)
class _Stop:
    follower: Follower
    should_stop: Callable[[], Tensor]

    def __call__(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.should_stop().to(ids.device)


class _Passes:
    """Works out which calls are the follower's, and which tokens of each forward pass are new."""

    def __init__(self, network: Any, habits: Habits, follower: Follower) -> None:
        self._network, self._habits, self._follower = network, habits, follower
        self._within = self._opened_here()
        self._lock = threading.RLock()
        self._caller: threading.Thread | None = None  # of the call that is being followed
        self._was_meant = False  # by any call so far
        self._generating: Prompts | None = None
        self._prompt = torch.empty(0, 0)  # with a row for each sequence that is returned
        self._seen = 0  # tokens
        self._new: Tensor | None = None  # [rows, tokens], during a pass
        self._states: Tensor | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Blocks may end in any order."""
        _OPEN.add(self)
        _OPENED_HERE.set((*_OPENED_HERE.get(), self))
        try:
            yield
        finally:
            _OPEN.remove(self)
            _OPENED_HERE.set(tuple(passes for passes in _OPENED_HERE.get() if passes in _OPEN))

    @contextmanager
    def generating(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        stops = [one for one in arguments.get("stopping_criteria") or () if isinstance(one, _Stop)]
        is_meant = self._is_meant(stops)
        if is_meant is False or (is_meant is None and not self._takes_any_call()):
            yield
            return
        prompts = _prompts_to_continue(self._network, self._habits, arguments, stops)
        with self._lock:
            self._take_over(bool(is_meant))
            self._generating, self._seen = prompts, 0
        try:
            yield
            with self._lock:
                if self._is_caller():
                    if not self._seen:
                        _refuse("This generate never called the model itself")
                    self._follower.end()
        finally:
            with self._lock:
                if self._is_caller():
                    self._caller = self._generating = self._new = None

    def before(self, arguments: Mapping[str, Any]) -> None:
        with self._lock:
            if self._is_caller() and self._generating:
                self._before_step(self._generating, arguments)
            elif self in self._opened_here():
                self._before_plain_call(arguments)

    def keep(self, states: Tensor) -> None:
        with self._lock:
            if self._is_caller() and self._new is not None:
                self._states = states[:, -self._new.shape[1] :].detach().to("cpu", torch.float32, copy=True)

    def after(self) -> None:
        with self._lock:
            if not self._is_caller():
                return
            ids, states, self._new, self._states = self._new, self._states, None, None
            if ids is None or states is None:
                _refuse("The model ran without passing the probe's site")
            self._follower.advance(ids, states)
            if self._generating is None:
                self._caller = None
                self._follower.end()

    def _opened_here(self) -> list["_Passes"]:
        return [other for other in _OPENED_HERE.get() if other in _OPEN and other._network is self._network]

    def _is_nested_with(self, other: "_Passes") -> bool:
        return other is self or other in self._within or self in other._within

    def _is_meant(self, stops: list[_Stop]) -> bool | None:
        """By the blocks that a call is made in, or else by its stopping criteria. None if it has neither."""
        here = self._opened_here()
        named = [other for other in tuple(_OPEN) if any(stop.follower is other._follower for stop in stops)]
        if here:
            return self in here or self in named
        return any(map(self._is_nested_with, named)) if named else None

    def _takes_any_call(self) -> bool:
        """A block may leave its `generate` to another thread, as for a streamer, if no other block might have."""
        others = (other for other in tuple(_OPEN) if other._network is self._network)
        if self._was_meant or not all(map(self._is_nested_with, others)):
            log.warning(
                "A generate call of another thread is not watched. To have it watched, give it watch.stopping(), "
                "or open the with block in that thread."
            )
            return False
        return True

    def _take_over(self, is_meant: bool) -> None:
        """A call that is meant for the follower displaces one that only might have been."""
        if self._generating and not self._is_caller() and (self._was_meant or not is_meant):
            raise LayerprobeError(
                "A watch follows one call at a time, and another thread is generating under this one. "
                "Open a with block of probe.watching in each thread."
            )
        self._was_meant |= is_meant
        self._caller, self._generating = threading.current_thread(), None

    def _is_caller(self) -> bool:
        return self._caller is threading.current_thread()

    def _before_plain_call(self, arguments: Mapping[str, Any]) -> None:
        prompts = _prompts(arguments, goes_on=False)
        if arguments.get("position_ids") is None and not prompts.real[:, 0].all():
            raise LayerprobeError(
                "Outside generate, padding on the left moves a text to other positions, which may change "
                "its states. Pad on the right, or give position_ids."
            )
        _require_own_states(self._habits, prompts, int(prompts.real.sum(1).min()), prompts.ids.shape[1])
        self._take_over(is_meant=True)
        self._follower.begin(prompts)
        self._new, self._states = prompts.ids, None

    def _before_step(self, prompts: Prompts, arguments: Mapping[str, Any]) -> None:
        self._new = self._states = None
        if arguments.get("input_ids") is None:
            _refuse("This generate gives the model no token ids")
        ids = arguments["input_ids"].cpu()
        if not self._seen:
            self._begin(prompts, len(ids))
        self._new = self._unseen(ids)
        self._seen += self._new.shape[1]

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


def _prompts_to_continue(
    network: Any, habits: Habits, arguments: Mapping[str, Any], stops: list[_Stop]
) -> Prompts:
    """Of a `generate` call, which is refused before it starts if its scores or its stops would be wrong."""
    option = partial(generation_option, network, arguments)
    for name, (unused, consequence) in _UNFOLLOWED.items():
        if option(name) is not None and option(name) not in unused:
            _refuse(f"With {name}, {consequence}")
    # A keyword of None takes the model's own token away.
    end, pad = (arguments.get(name, option(name)) for name in ("eos_token_id", "pad_token_id"))
    filler = end if pad is None else pad
    filler = None if filler is None else int(torch.as_tensor(filler).flatten()[0])
    prompts = _prompts(arguments, goes_on=True, filler=filler)
    rows, width = prompts.ids.shape
    if stops and end is None and rows * (option("num_return_sequences") or 1) > 1:
        raise LayerprobeError(
            "Without an EOS token, generate lets a stopped row go on writing for as long as another does. "
            "Give it a special token as eos_token_id, or generate one row at a time."
        )
    total = width + option("max_new_tokens") if option("max_new_tokens") else option("max_length")
    longest = (total or width + _DEFAULT_NEW_TOKENS) - 1  # the last token is never read
    if longest > width and not prompts.real[:, -1].all():
        raise LayerprobeError(
            "These prompts are padded on the right, so generate would continue the padding and not the text. "
            'Set tokenizer.padding_side = "left".'
        )
    shortest = min(int(prompts.real.sum(1).min()), option("prefill_chunk_size") or width)
    _require_own_states(habits, prompts, shortest, longest)
    return prompts


def _require_own_states(habits: Habits, prompts: Prompts, shortest: int, longest: int) -> None:
    """Each row must get the states that its text has alone, at any length from `shortest` to `longest`."""
    if not prompts.real[:, 0].all() and not habits.ignores_left_padding:
        raise LayerprobeError(
            "This model reads the padding before a text, so a padded row gets other states and scores than its "
            "text alone. Give one prompt at a time, or prompts of equal length."
        )
    for switch in habits.frequency_switches:
        if shortest <= switch < longest:
            raise LayerprobeError(
                f"This model changes its rotary frequencies beyond {switch:,} tokens (LongRoPE), and this call has "
                f"texts of {shortest:,} to {longest:,}, whose scores would drift. Keep every row on one side of "
                "that length: lower max_new_tokens, or give long prompts in a call of their own."
            )


def _ignores_left_padding(network: Any) -> bool:
    """By trial, since a recurrent model may take a mask and do nothing with it."""
    trunk = share_weights(trunk_of(network), keep_hooks=False)
    ids, padding = trial_ids(trunk)[:1], 3
    is_numbered = "position_ids" in inspect.signature(network.forward).parameters  # by `generate`

    def text_states(start: int) -> Tensor:
        mask = (torch.arange(start, ids.shape[1], device=ids.device) >= padding).long()[None]
        positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if is_numbered else {}
        output = trunk(input_ids=ids[:, start:], attention_mask=mask, use_cache=False, **positions)
        return output.last_hidden_state[0, padding - start :]

    both = partial(text_states, padding), partial(text_states, 0)
    # Some kernels run in half precision only.
    rounding = max(_PADDING_TOLERANCE, ROUNDING.get(str(network.dtype).removeprefix("torch."), 0))
    with torch.no_grad():
        return agree_in_float32(*both, _PADDING_TOLERANCE) or agree(*both, rounding)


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
