"""A transformers network with its identity, whatever it reads."""

import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
import transformers
import xxhash
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.media.file import Medium
from layerprobe.network.clone import (
    has_patched_forward,
    has_user_hooks,
    replaced_method,
    share_weights,
    watch_user_hooks,
)
from layerprobe.network.loading.deferred import DeferredWeight
from layerprobe.network.network import Network
from layerprobe.network.passes import Logits
from layerprobe.results.provenance import ModelRecord

SIGNATURE_SIZE = 16

_CONFIG_WITHOUT_EFFECT = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


@dataclass(frozen=True, eq=False, repr=False)
class Pretrained(Network):
    """`module` is ours alone: either we loaded it, or it is a clone that shares the user's weights."""

    medium: ClassVar[Medium | None] = None  # the kind of file that it reads, if not text

    module: Any
    revision: str | None = field(default=None, kw_only=True)
    reloadable: bool = field(default=False, kw_only=True)  # whether `name` loads it again

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where its inputs go."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the weights, whatever head is attached or library version loads them."""

    @property
    @abstractmethod
    def signature(self) -> list[float]:
        """Part of one fixed input's last state. It moves with the config, and with how inputs are prepared."""

    @abstractmethod
    def trial_arguments(self) -> dict[str, Any]:
        """The trunk's keywords for a small fixed batch."""

    def trial_inputs(self) -> list[dict[str, Any]]:
        return [self.trial_arguments()]

    def _logits(self, inputs: Mapping[str, Any], wanted: Logits) -> Tensor:
        places, columns = wanted
        if places is None:
            return self.module(**inputs).logits
        # The vocabulary product is a third of a small model's work, so what is not wanted is kept out of it.
        head = self.module.get_output_embeddings()
        with replaced_method(head, "forward", partial(_narrowed, head, head.forward, places, columns)):
            logits = self.module(**inputs).logits
        if logits.shape[:2] == (1, len(places)):
            return logits[0]
        return logits.flatten(0, 1)[places.to(logits.device)]  # some heads use the weights without the module

    @property
    def dtype(self) -> str:
        return str(self.trunk.dtype).removeprefix("torch.")

    @property
    def without_cache(self) -> dict[str, bool]:
        """Keywords for a pass that nothing will continue."""
        return {"use_cache": False} if self.layout.causal else {}

    @cached_property
    def computation(self) -> str:
        if has_patched_forward(self.trunk) or self._hooks_interfere():
            return uuid.uuid4().hex  # we cannot know what the user's code does, so nothing is reused
        tensors = self._weight_digests + digests(self.trunk.buffers())
        parts = [tensors, *self.architecture]
        if not self.reloadable:  # an object has state beyond its weights, such as a disabled adapter
            parts.append(digests([self._last_states(self.trial_arguments())]))
        return xxhash.xxh3_128_hexdigest(repr(parts).encode())

    @property
    def architecture(self) -> list[Any]:
        """What decides its states, apart from the weights."""
        config = {k: v for k, v in self.trunk.config.to_dict().items() if k not in _CONFIG_WITHOUT_EFFECT}
        return [config, self.layout.blocks, self.dtype, transformers.__version__]

    def record(self) -> ModelRecord:
        return ModelRecord(
            name=self.name,
            depth=self.layout.depth,
            width=max(self.layout.widths),
            revision=self.revision,
            fingerprint=self.fingerprint,
            architecture=self.module.config.model_type,
            causal=self.layout.causal,
            dtype=self.dtype,
            reloadable=self.reloadable,
            signature=self.signature,
        )

    @cached_property
    def _weight_digests(self) -> list[str]:
        return digests(tensor for name, tensor in self.trunk.named_parameters() if self.layout.uses(name))

    def _last_states(self, arguments: dict[str, Any]) -> Tensor:
        with torch.inference_mode():
            return share_weights(self.trunk, keep_hooks=False)(**arguments).last_hidden_state

    def _hooks_interfere(self) -> bool:
        if not has_user_hooks(self.trunk):
            return False
        hooked, arguments = share_weights(self.trunk), self.trial_arguments()
        replacements = watch_user_hooks(hooked)
        with torch.inference_mode():
            states = hooked(**arguments).last_hidden_state
        return bool(replacements) or not torch.equal(states, self._last_states(arguments))


def _narrowed(
    head: Any, forward: Callable[[Tensor], Tensor], places: Tensor, columns: Tensor | None, states: Tensor
) -> Tensor:
    wanted = states.flatten(0, 1)[places.to(states.device)][None]
    if columns is None:
        return forward(wanted)
    columns = columns.to(head.weight.device)
    bias = None if head.bias is None else head.bias[columns].float()
    return torch.nn.functional.linear(wanted.to(columns.device).float(), head.weight[columns].float(), bias)


def digests(tensors: Iterable[Tensor]) -> list[str]:
    found = []
    for tensor in tensors:
        if tensor.is_meta:
            raise LayerprobeError(
                "Some weights are offloaded to the CPU or disk, so the model cannot be fingerprinted. "
                "Use more GPUs or `--dtype bfloat16`, or drop `--device-map` and add `--stream`."
            )
        digest = xxhash.xxh3_128()
        for piece in tensor.in_pieces() if isinstance(tensor, DeferredWeight) else [tensor]:
            digest.update(piece.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        found.append(digest.hexdigest())
    return found
