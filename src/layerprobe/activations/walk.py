"""Token states from a pass that goes block by block, and that can be edited on the way up."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from layerprobe.activations.pooling import pooled_states
from layerprobe.models.alignment import Encoded
from layerprobe.models.batches import Batch
from layerprobe.models.edit import ChosenTokens, Edit
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.runner import Climber, default_batch_tokens
from layerprobe.models.sites import Visitor
from layerprobe.site import Site


class Walk:
    """A row is one piece of one text, in the texts' order. Only the current layer is held.

    `sites` are of one component, and are quickest when asked for from the input upward.
    """

    def __init__(
        self, model: Pretrained, sequences: list[list[int]], positions: list[list[int]], sites: Sequence[Site]
    ) -> None:
        """`positions` has, for each sequence, those of its pieces."""
        self.sites = tuple(sites)
        singles = ([[position] for position in own] for own in positions)
        self._passages = [Encoded(ids, 0, 0, own, own) for ids, own in zip(sequences, singles, strict=True)]
        self._edits: list[Edit] = []
        self._read: dict[Site, Tensor] = {}
        # The climber is handed the lists and not this object, which a cycle would keep alive with its states.
        editors = partial(_editors, self._edits, positions, model.sites.causal)
        self._climber = Climber(model, default_batch_tokens(model), carries=model.can_resume, edits=editors)

    def states(self, site: Site) -> Tensor:
        """Float32 [pieces, width], before any edit at this site. A layer's heads are read in one pass."""
        if site not in self._read:
            alike = [other for other in self.sites if other.layer == site.layer]
            self._read = pooled_states(self._climber, self._passages, "last", alike)
        return self._read[site]

    def edit(self, edit: Edit) -> None:
        """Change the pieces at the site just read, for the layers above to see."""
        self._edits.append(edit)


def _editors(
    edits: list[Edit], positions: list[list[int]], spare_first: bool, batch: Batch
) -> dict[Site, Visitor]:
    if not edits:
        return {}
    own = [positions[member] for member in batch.members]
    return ChosenTokens.of(batch, batch.members, own, spare_first=spare_first).editors(edits)
