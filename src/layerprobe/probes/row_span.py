"""With fewer rows than features, the weights of a linear probe lie in the span of the rows.

Fitting in an orthonormal basis of that span gives the same probe, at a cost that is linear in the width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from layerprobe.devices import eigh_on_device, finest, sent
from layerprobe.probes.design import Design
from layerprobe.probes.probe import AffineProbe, Training

_CHUNK_VALUES = 1 << 20


def fit_in_span(
    fit: Callable[[Sequence[Training]], list[list[AffineProbe]]], trainings: Sequence[Training]
) -> list[list[AffineProbe]]:
    """`fit(trainings)`, by way of narrower designs if that is possible. All have the same rows and width."""
    if not trainings[0].design.is_wide:
        return fit(trainings)
    spans = [training.design.kept(RowSpan) for training in trainings]
    fitted = fit([span.narrowed(training) for span, training in zip(spans, trainings, strict=True)])
    return [span.widened(probes) for span, probes in zip(spans, fitted, strict=True)]


class RowSpan:
    """The basis [rows, width] is `mixing @ rows`, and is never formed."""

    def __init__(self, wide: Design) -> None:
        self._rows, self._scaling = wide.whole(), wide.scaling
        gram = finest(self._rows.new_zeros(wide.count, wide.count))
        for chunk in self._chunks():
            gram.addmm_(chunk, chunk.T)
        squares, vectors = eigh_on_device(gram)
        # Centring and repeated rows leave directions that hold only rounding.
        is_real = squares > 8 * torch.finfo(gram.dtype).eps * squares[-1]
        lengths = torch.where(is_real, squares.sqrt(), 0)
        self._mixing = (vectors * torch.where(is_real, 1 / lengths, 0)).T
        self.design = Design.uncorrelated((vectors * lengths).float(), wide.device)

    def narrowed(self, training: Training) -> Training:
        starts = [self._narrowed(probe) for probe in training.starts or () if isinstance(probe, AffineProbe)]
        return replace(training, design=self.design, starts=starts or None)

    def widened(self, probes: Sequence[AffineProbe]) -> list[AffineProbe]:
        narrow = torch.stack([probe.maps[0][0] for probe in probes])
        sizes = narrow.double().abs().amax(2, keepdim=True).clamp(min=1e-300)  # a label may have any scale
        of_rows = finest(narrow / sizes, self._rows.device) @ self._mixing
        unit = torch.cat([of_rows @ chunk for chunk in self._chunks()], dim=2)
        wide = (unit.cpu() * sizes).to(narrow.dtype)
        return [
            replace(probe, scaling=self._scaling, maps=((weights.clone(), probe.maps[0][1]),))
            for probe, weights in zip(probes, wide, strict=True)
        ]

    def _narrowed(self, probe: AffineProbe) -> AffineProbe:
        weights, bias = probe.maps[0]
        on_rows = finest(sent(weights.float(), self._rows.device) @ self._rows.T)
        return AffineProbe.on(self.design, ((on_rows @ self._mixing.T).float(), bias))

    def _chunks(self) -> Iterator[Tensor]:
        """A few features at a time, so that the rows are never all in float64."""
        return map(finest, self._rows.split(max(256, _CHUNK_VALUES // len(self._rows)), dim=1))
