"""Where the tokens of someone else's forward call stand in their sequences, and which of them to edit."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerprobe.errors import LayerprobeError, listing
from layerprobe.network.clone import replaced_method
from layerprobe.network.passes import ChosenTokens, Origins

POSITIONS = ("all", "prompt", "last", "generated")

_NOTES = "_layerprobe_edits"  # an attribute of a cache, so that its copies carry it too

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

Arguments = Mapping[str, Any]
_WRAPPING_LOCK = threading.Lock()


@dataclass(frozen=True)
class Positions:
    """Which tokens an edit touches. The last prompt token decides the first new one: `generated` has it."""

    name: str
    spares_first: bool = True
    prompt_length: int | None = None  # padding included; by default each call shows it
    only: Sequence[list[int]] | None = None  # for each row, the positions that may be touched at all

    def __post_init__(self) -> None:
        if self.name not in POSITIONS:
            raise LayerprobeError(f"positions must be one of {listing(POSITIONS)}, not {self.name!r}.")
        if self.prompt_length is not None and self.prompt_length < 1:
            raise LayerprobeError(f"prompt_length must be 1 or more, not {self.prompt_length}.")

    def among(self, columns: Tensor, prompt_end: Tensor) -> Tensor:
        """[batch, tokens], for `columns` [tokens] and the column of the last prompt token [batch, 1]."""
        past_the_end = columns - prompt_end
        if self.name == "all":
            return torch.ones_like(past_the_end, dtype=torch.bool)
        if self.name == "prompt":
            return past_the_end <= 0
        return past_the_end == 0 if self.name == "last" else past_the_end >= 0


class _Note(NamedTuple):
    """What a cache holds: its first `length` tokens were edited as if the prompt ended here."""

    prompt_end: Tensor
    length: int


class Tracker:
    """Follows one edit through the forward calls of a model, from their arguments and caches alone."""

    def __init__(self, positions: Positions, edit_name: str) -> None:
        self.positions = positions
        self._key = f"{edit_name} {positions}"
        self._prompt_mask: Tensor | None = None  # [prompts, tokens], while `generate` runs
        self._note: _Note | None = None
        self._rows, self._rows_seen = range(0), 0  # the numbers of the texts in hand, and of those done

    @property
    def is_generating(self) -> bool:
        return self._prompt_mask is not None

    def begin_generation(self, arguments: Mapping[str, Any]) -> None:
        """The prompt comes from `generate`'s arguments: its first call may hold a chunk, or drafts too."""
        mask = arguments.get("attention_mask")
        if mask is None:
            prompt = first_given(arguments, "inputs_embeds", "inputs", "input_ids")
            mask = torch.ones((1, 1) if prompt is None else prompt.shape[:2])
        if _is_uncounted(_cache_in(arguments)) and self.positions.name != "all":
            raise LayerprobeError(
                "This cache does not say how many tokens it holds, so the prompt's end cannot be found. "
                "Give generate the whole prompt and no cache."
            )
        self._prompt_mask = mask.bool()

    def end_generation(self) -> None:
        self._prompt_mask = None

    def locate(self, arguments: Mapping[str, Any]) -> ChosenTokens:
        """Refuses a call whose cache was not edited as these positions ask."""
        tokens = arguments.get("input_ids")
        tokens = arguments["inputs_embeds"] if tokens is None else tokens
        cached, note = self._cached(_cache_in(arguments))
        columns = torch.arange(cached, cached + tokens.shape[1], device=tokens.device)
        real, positions = self._real_tokens(arguments, len(tokens), columns)
        prompt_end = self._prompt_end(real, columns, note)
        self._check_cache(cached, note, prompt_end)
        self._note = _Note(prompt_end, cached + len(columns))
        chosen = real & self.positions.among(columns, prompt_end)
        if self.positions.spares_first:
            chosen &= positions > 0
        for row, allowed in enumerate(self.positions.only or ()):
            chosen[row] &= torch.isin(positions[row], positions.new_tensor(allowed))
        if not cached:
            self._rows = range(self._rows_seen, self._rows_seen + len(tokens))
        rows = self._rows.start + chosen.nonzero()[:, 0]
        return ChosenTokens(chosen, Origins(rows.cpu(), positions[chosen].cpu()))

    def mark(self, arguments: Mapping[str, Any], output: Any) -> None:
        """Leave a note on the cache that the call just located has filled."""
        self._rows_seen = self._rows.stop
        cache = _cache_in(arguments)
        if isinstance(output, Mapping):
            cache = _cache_in({**arguments, **output})
        elif cache is None and isinstance(output, tuple):
            cache = next((item for item in output if hasattr(item, "get_seq_length")), None)
        if cache is not None:
            setattr(cache, _NOTES, {**getattr(cache, _NOTES, {}), self._key: self._note})

    def _cached(self, cache: Any) -> tuple[int, _Note | None]:
        note = getattr(cache, _NOTES, {}).get(self._key)
        if _is_uncounted(cache):
            return (note.length if note else 1), note
        count = 0 if cache is None else int(cache.get_seq_length())
        return count, note if count else None

    def _real_tokens(
        self, arguments: Mapping[str, Any], batch: int, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[batch, tokens] twice: which are not padding, and their positions."""
        mask, length = arguments.get("attention_mask"), int(columns[-1]) + 1
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= length:
            whole = mask[:, :length].bool()
        elif self._prompt_mask is not None and not self._prompt_mask.all():  # static caches get 4-D masks
            whole = torch.nn.functional.pad(self._prompt_mask, (0, length), value=True)[:, :length]
            whole = whole.repeat_interleave(batch // len(whole), dim=0).to(columns.device)
        else:
            given = arguments.get("position_ids")
            positions = given if given is not None and given.ndim == 2 else columns
            return _unmasked(mask, columns).expand(batch, -1), positions.expand(batch, -1)
        return whole[:, columns], (whole.cumsum(1) - 1)[:, columns]

    def _prompt_end(self, real: Tensor, columns: Tensor, note: _Note | None) -> Tensor:
        """[batch, 1] the column of each row's last prompt token."""
        batch = len(real)
        if self.positions.prompt_length is not None:
            return columns.new_full((batch, 1), self.positions.prompt_length - 1)
        if self._prompt_mask is not None:
            ends = _last_real(self._prompt_mask, torch.arange(self._prompt_mask.shape[1]))
            return _for_rows(ends, batch).to(columns.device)
        own_end = _last_real(real, columns)
        if note is None or self.positions.name == "all" or columns[0] <= note.prompt_end.min():
            return own_end
        if len(columns) > 1:
            raise LayerprobeError(
                "These tokens follow a cache that was filled inside this block, so they could be more of the "
                "prompt or its continuation. Say where the prompt ends: applied(model, prompt_length=...)."
            )
        return _for_rows(note.prompt_end, batch)  # one token at a time is a decoding loop

    def _check_cache(self, cached: int, note: _Note | None, prompt_end: Tensor) -> None:
        columns = torch.arange(int(self.positions.spares_first), max(1, cached), device=prompt_end.device)
        if not cached or not len(columns):
            return
        wanted = self.positions.among(columns, prompt_end)
        done = torch.zeros_like(wanted)
        if note is not None:
            done = self.positions.among(columns, _for_rows(note.prompt_end, len(wanted)))
            done &= columns < note.length
        if (wanted & ~done).any():
            raise LayerprobeError(
                f"The cache holds tokens that positions={self.positions.name!r} should edit, and they were "
                "computed without the edit. Fill the cache inside this block, and give prompt_length= if "
                "it holds only part of the prompt."
            )
        if (done & ~wanted).any():
            raise LayerprobeError(
                "The cache was edited as if it held a whole prompt, and this prompt goes on. Fill the cache "
                "before the block, or say where the prompt ends: applied(model, prompt_length=...)."
            )


def _cache_in(values: Mapping[str, Any]) -> Any:
    cache = first_given(values, *CACHE_NAMES)
    return cache[0] if isinstance(cache, list) else cache  # RWKV's state is a list of tensors


def _is_uncounted(cache: Any) -> bool:
    """Whether it is a recurrent state, which has seen tokens and cannot say how many."""
    if cache is None or isinstance(cache, Tensor):
        return cache is not None
    return is_recurrent(cache) and cache.has_previous_state()


def _unmasked(mask: Any, columns: Tensor) -> Tensor:
    """[batch or 1, tokens] the new tokens that a mask lets through. Padding may not even see itself."""
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask[:, -len(columns) :].bool()
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[3] > columns[-1]:
        own = mask[:, 0].expand(-1, len(columns), -1)[:, columns - columns[0], columns]
        return own > torch.finfo(own.dtype).min / 2 if own.is_floating_point() else own.bool()
    return torch.ones(1, len(columns), dtype=torch.bool, device=columns.device)


def _last_real(real: Tensor, columns: Tensor) -> Tensor:
    return (real * columns.to(real.device)).amax(1, keepdim=True)


def _for_rows(prompt_ends: Tensor, batch: int) -> Tensor:
    """Beams and several return sequences repeat each prompt in turn."""
    if (prompt_ends == prompt_ends[0]).all():
        return prompt_ends[:1].expand(batch, 1)
    if batch % len(prompt_ends):
        raise LayerprobeError("The cache's rows are no longer those of its prompts. Pad them on the left.")
    return prompt_ends.repeat_interleave(batch // len(prompt_ends), dim=0)


def named_arguments(function: Callable[..., Any], args: tuple, kwargs: dict) -> dict[str, Any]:
    """The user may have wrapped `generate`, and hidden the name of its first parameter."""
    names = ["inputs" if name == "args" else name for name in inspect.signature(function).parameters]
    return dict(zip(names, args, strict=False)) | kwargs


def first_given(arguments: Arguments, *names: str) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def generation_option(network: Any, arguments: Arguments, name: str) -> Any:
    """As `generate` settles it: the keyword, or the given config, or the model's own."""
    configs = (arguments.get("generation_config"), network.generation_config)
    values = [arguments.get(name), *(getattr(config, name, None) for config in configs)]
    return next((value for value in values if value is not None), None)


def is_recurrent(cache: Any) -> bool:
    """Whether it holds recurrent states alone, which do not count their tokens."""
    is_linear = getattr(cache, "is_linear", ())
    return bool(is_linear) and all(is_linear)


@dataclass(frozen=True, eq=False)
class _Block:
    around: Callable[[Arguments], AbstractContextManager]
    refuse_batch: Callable[[], None]


@dataclass
class _Wrapping:
    """One for all the blocks that are open on a model, so that they may end in any order."""

    blocks: list[_Block] = field(default_factory=list)
    undo: ExitStack = field(default_factory=ExitStack)


_WRAPPED: dict[Any, _Wrapping] = {}


@contextmanager
def around_generate(
    network: Any, around: Callable[[Arguments], AbstractContextManager], refuse_batch: Callable[[], None]
) -> Iterator[None]:
    """Run each `generate` call within `around(its arguments)`, by passes that hooks can see."""
    if not hasattr(network, "generate"):
        yield
        return
    block = _Block(around, refuse_batch)
    with _WRAPPING_LOCK:
        if network not in _WRAPPED:
            _WRAPPED[network] = _wrap(network)
        wrapping = _WRAPPED[network]
        wrapping.blocks.append(block)
    try:
        yield
    finally:
        with _WRAPPING_LOCK:
            wrapping.blocks.remove(block)
            if not wrapping.blocks:
                _WRAPPED.pop(network).undo.close()


def _wrap(network: Any) -> _Wrapping:
    wrapping = _Wrapping()

    # The original is an argument, so that a deep copy of the model generates with its own.
    def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(original, args, kwargs)
        with ExitStack() as entered:
            for block in wrapping.blocks[::-1]:
                entered.enter_context(block.around(arguments))
            return original(*args, **kwargs)

    replacements = {
        "generate": update_wrapper(partial(generate, network.generate), network.generate),
        "generate_batch": lambda *_, **__: wrapping.blocks[-1].refuse_batch(),
        # An earlier compilation would skip the hooks.
        "get_compiled_call": lambda _: network.__call__,
    }
    for name, method in replacements.items():
        wrapping.undo.enter_context(replaced_method(network, name, method))
    return wrapping
