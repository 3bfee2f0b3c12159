"""A model's untrained twin: the same architecture and tokenizer, with fresh weights.

Each block has a seed of its own. So it gets the same weights whether the twin is built whole or a block at a time.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.network import internals
from layerprobe.network.batches import Batch
from layerprobe.network.clone import settled
from layerprobe.network.discovery import base_of, find_sites, trunk_of
from layerprobe.network.loading.casting import saved_precisions
from layerprobe.network.loading.deferred import DeferredWeight, named_tensors, put_tensor
from layerprobe.network.loading.failures import needing_memory, quiet_transformers
from layerprobe.network.network import Network
from layerprobe.network.text.model import TextModel
from layerprobe.seeds import stable_hash

_IN_A_BLOCK = re.compile(r"(.*?\.)?\d+(?=\.)")
_IN_AN_ADAPTER = re.compile(r"\.(lora_|base_layer)")
_USUAL_SCALE = 0.02


@dataclass(frozen=True, eq=False, repr=False)
class Twin(TextModel):
    """It takes over what was proved of the original's architecture: a pass would draw every weight again."""

    original: TextModel = field(kw_only=True)
    seed: int = field(kw_only=True)

    @cached_property
    def computation(self) -> str:
        return twin_computation(self.original, self.seed)

    def batches(
        self, sequences: Sequence[list[int]], members: list[int], batch_tokens: int, packs: bool
    ) -> Iterator[Batch]:
        return self.original.batches(sequences, members, batch_tokens, packs)


def twin_name(model: Network, seed: int) -> str:
    return f"{model.name} (untrained, seed {seed})"


def twin_computation(model: Network, seed: int) -> str:
    """The store's key for a twin, known without building it."""
    parts = ["untrained", seed, type(model.trunk).__name__, model.architecture, str(torch.__version__)]
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def untrained_copy(model: Network, seed: int) -> Network:
    """Of a user's own module. Buffers that no `reset_parameters` resets are kept, as masks and sinusoids must be."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stable_hash(seed, "untrained"))
            module = copy.deepcopy(model.module).cpu()
            _draw_again(module)
            return model.with_module(module.to(model.device), twin_name(model, seed))
    except (LayerprobeError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise LayerprobeError(
            f"Cannot make an untrained copy of {model.name}: {cause}. Add `--no-untrained`."
        ) from error


def _draw_again(module: nn.Module) -> None:
    """Each part resets its own weights, the innermost first. Any that none resets becomes noise of its own scale."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    scales = [_mean_and_spread(weight.float()) for weight in weights]
    for weight in weights:
        weight.fill_(torch.nan)
    for part in reversed(list(module.modules())):
        if reset := getattr(part, "reset_parameters", None) or getattr(part, "_reset_parameters", None):
            reset()
    for weight, (mean, spread) in zip(weights, scales, strict=True):
        weight.copy_(torch.where(weight.isnan(), mean + spread * torch.randn(weight.shape), weight))


def _mean_and_spread(values: Tensor) -> tuple[float, float]:
    finite = values[values.isfinite()]
    if len(finite) < 2:  # the mean of one number would be that very number
        return 0.0, float(finite.abs().sum())
    return float(finite.mean()), float(finite.std())


def untrained_twin(model: TextModel, seed: int, *, on_demand: bool = False) -> Twin:
    """In the model's precision and on its devices. `on_demand` draws each block's weights when they are used."""
    base, dtype = base_of(model.module), model.trunk.dtype
    with quiet_transformers():
        network, source = _skeleton(base, dtype), _FreshWeights(_skeleton(base, torch.float32), seed)
        _attach(network, source, base, model.device)
        if not on_demand:
            with needing_memory(f"An untrained copy of {model.name}", "Add `--stream` or `--no-untrained`."):
                _fetch_trunk(network, source, _device_map(model.module))
        settled(network)
    own = {item.name: getattr(model, item.name) for item in fields(TextModel)}
    sites = model.layout if _has_modules_of(model.trunk, trunk_of(network)) else find_sites(network)
    own |= {"name": twin_name(model, seed), "module": network, "layout": sites}
    return Twin(**own, original=model, seed=seed)


class _FreshWeights:
    """Float32 weights as the architecture initialises them, drawn a block, or any other module, at a time."""

    def __init__(self, workshop: Any, seed: int) -> None:
        self._workshop, self._seed = workshop, seed
        self._outlines: dict[str, Tensor] = workshop.state_dict(keep_vars=True)
        self._drawn: dict[str, Tensor] = {}

    def read(self, name: str) -> Tensor:
        if name not in self._drawn:
            self.forget()
            with (
                torch.inference_mode(False),
                torch.random.fork_rng(devices=[]),
                torch._C.DisableTorchFunction(),
            ):
                torch.default_generator.manual_seed(stable_hash(self._seed, "untrained", _unit_of(name)))
                self._drawn = self._draw(_unit_of(name))
        return self._drawn[name]

    def forget(self) -> None:
        self._drawn = {}

    def _draw(self, unit: str) -> dict[str, Tensor]:
        """Only the unit has values while the network is initialised, so only it takes memory and draws."""
        blanks = {id(like): _blank(like) for name, like in self._outlines.items() if _unit_of(name) == unit}
        drawn = {name: blanks[id(like)] for name, like in self._outlines.items() if id(like) in blanks}
        owners = {name[:end] for name in drawn for end, mark in enumerate(name) if mark == "."}
        try:
            for name, blank in drawn.items():
                put_tensor(self._workshop, name, blank)
            internals.initialise_only(self._workshop, owners)
            for name, values in drawn.items():
                if values.is_floating_point() and values.sum().isnan():
                    self._fill_as_usual(name, values)
        finally:
            for name in drawn:
                put_tensor(self._workshop, name, self._outlines[name])
        return {name: values.detach() for name, values in drawn.items()}

    def _fill_as_usual(self, name: str, values: Tensor) -> None:
        """A checkpoint's own code may leave a weight to its module's constructor."""
        module = self._workshop.get_submodule(name.rpartition(".")[0])
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if values.sum().isnan() and values.ndim > 1:
            values.normal_(std=_USUAL_SCALE)
        elif values.sum().isnan():
            values.fill_(0 if name.endswith("bias") else 1)


def _unit_of(name: str) -> str:
    in_a_block = _IN_A_BLOCK.match(name)
    return in_a_block[0] if in_a_block else name.rpartition(".")[0]


def _blank(like: Tensor) -> Tensor:
    values = torch.full_like(like, torch.nan if like.is_floating_point() else 0, device="cpu")
    return nn.Parameter(values, requires_grad=False) if isinstance(like, nn.Parameter) else values


def _skeleton(base: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return internals.built(type(base), config, dtype).eval()


def _attach(network: Any, source: _FreshWeights, base: Any, device: torch.device) -> None:
    """Buffers that no checkpoint holds, such as rotary frequencies, are not learnt, and come from the original."""
    precisions, buffers = saved_precisions(network, network.dtype), dict(named_tensors(base))
    made: dict[int, Tensor] = {}  # so that tied weights stay tied
    for name, like in named_tensors(network):
        if name not in precisions:
            made[id(like)] = _counterpart(name, buffers).detach().clone()
        elif id(like) not in made:
            made[id(like)] = DeferredWeight.of(like, precisions[name], device, source, name)
        put_tensor(network, name, made[id(like)])


def _counterpart(name: str, tensors: dict[str, Tensor]) -> Tensor:
    """The tensor of that name, or else of that name with the further steps that a wrapper puts in its path."""

    def holds_steps(longer: str) -> bool:
        steps = iter(longer.split("."))
        return all(step in steps for step in name.split("."))

    return tensors[name if name in tensors else next(filter(holds_steps, tensors))]


def _fetch_trunk(network: Any, source: _FreshWeights, device_map: dict[str, Any]) -> None:
    """Each weight goes straight to its device. The rest, such as a decoder, never runs and is never drawn."""
    wanted = {id(tensor) for _, tensor in named_tensors(trunk_of(network))}
    deferred = [(name, like) for name, like in named_tensors(network) if isinstance(like, DeferredWeight)]
    fetched: dict[int, Tensor] = {}
    for name, like in sorted(deferred, key=lambda item: _unit_of(item[0])):
        if id(like) in wanted and id(like) not in fetched:
            places = [path for path in device_map if not path or f"{name}.".startswith(f"{path}.")]
            device = device_map[max(places, key=len)] if places else like.device
            values = source.read(like.key).to(device, like.dtype)
            fetched[id(like)] = nn.Parameter(values, False) if isinstance(like, nn.Parameter) else values
        put_tensor(network, name, fetched.get(id(like), like))
    source.forget()
    if len(set(device_map.values())) > 1:
        from accelerate import dispatch_model  # it made the map, so it is installed

        dispatch_model(network, device_map)


def _device_map(network: Any) -> dict[str, Any]:
    """Where the modules of the network's base are, by their names within it."""
    whole = getattr(network, "hf_device_map", None) or {}
    base = base_of(network)
    if network is base or "" in whole:
        return dict(whole)
    prefix = next(f"{name}." for name, module in network.named_modules() if module is base)
    if around := [device for path, device in whole.items() if prefix.startswith(f"{path}.")]:
        return {"": around[0]}
    return {path.removeprefix(prefix): device for path, device in whole.items() if path.startswith(prefix)}


def _has_modules_of(trunk: nn.Module, twin: nn.Module) -> bool:
    """False where the user has wrapped or replaced some. An adapter only adds modules within the twin's."""
    own = {name for name, _ in trunk.named_modules() if not _IN_AN_ADAPTER.search(name)}
    return own == {name for name, _ in twin.named_modules()}
