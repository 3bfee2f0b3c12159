from torch import Tensor

from layerprobe.probes.design import Design
from layerprobe.probes.kind import Training
from layerprobe.probes.probe import AffineProbe
from layerprobe.probes.ridge import RidgeProbe


class Ridge:
    def __init__(self, design: Design, values: Tensor) -> None:
        self.training = Training(design, values)

    def fit(self, l2: float) -> list[AffineProbe]:
        return RidgeProbe(l2).fit(self.training)
