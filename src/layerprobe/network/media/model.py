"""What the networks for images and for sound share: a file stands where a text's token ids would."""

import copy
import json
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import torch
import xxhash

from layerprobe.media.file import MediaFile, Medium
from layerprobe.network.batches import Batch, FileBatch, FileIds
from layerprobe.network.layout import Layout
from layerprobe.network.loading.casting import converted
from layerprobe.network.media.families import media_trunk
from layerprobe.network.network import digests
from layerprobe.network.pretrained import SIGNATURE_SIZE, Pretrained
from layerprobe.network.untrained import twin_name
from layerprobe.seeds import stable_hash


@dataclass(frozen=True, eq=False, repr=False)
class MediaModel(Pretrained):
    """Files are decoded a batch at a time, and prepared by the checkpoint's own `processor`."""

    medium: ClassVar[Medium]
    least_tokens = 200

    processor: Any

    @classmethod
    @abstractmethod
    def find_sites(cls, network: Any, processor: Any) -> Layout: ...

    @abstractmethod
    def length(self, file: MediaFile) -> int:
        """How many positions the trunk gives the file, without padding."""

    @property
    def lead(self) -> int:
        """How many of those come before the patches or frames: CLS, and then any registers."""
        return 0

    @abstractmethod
    def _prepared(self, files: Sequence[MediaFile]) -> dict[str, Any]:
        """The trunk's keywords."""

    @abstractmethod
    def _shape(self, sequence: FileIds) -> tuple[int, Hashable]:
        """The positions that it takes in a pass, padding included, and what its neighbours there must share."""

    @cached_property
    def trunk(self) -> Any:
        return media_trunk(self.module)

    @property
    def device(self) -> torch.device:
        return self.trunk.device

    @property
    def architecture(self) -> list[Any]:
        preparation = json.dumps(self.processor.to_dict(), sort_keys=True, default=str)
        return [*super().architecture, type(self.processor).__name__, preparation]

    @cached_property
    def fingerprint(self) -> str:
        statistics = digests(buffer for name, buffer in self.trunk.named_buffers() if ".running_" in name)
        return xxhash.xxh3_128_hexdigest("".join(sorted(self._weight_digests + statistics)).encode())

    @cached_property
    def signature(self) -> list[float]:
        states = self._last_states(self.trial_arguments())[0].float().nan_to_num()
        return (states.mean((1, 2)) if self.layout.holds_maps else states[0])[:SIGNATURE_SIZE].tolist()

    def arguments(self, batch: Batch) -> dict[str, Any]:
        return self._prepared(cast(FileBatch, batch).files)

    def untrained(self, seed: int) -> Self:
        """The same trunk and processor, with freshly initialised weights."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stable_hash(seed, "untrained"))
            fresh = type(self.trunk)(copy.deepcopy(self.trunk.config))
        network = converted(fresh, self.trunk.dtype, self.device)
        sites = self.find_sites(network, self.processor)
        return replace(self, name=twin_name(self, seed), module=network, layout=sites)


def for_trunk(trunk: Any, inputs: Any) -> dict[str, Any]:
    """A processor's one input that the trunk reads, on its device and in its precision."""
    return {trunk.main_input_name: inputs[trunk.main_input_name].to(trunk.device, trunk.dtype)}
