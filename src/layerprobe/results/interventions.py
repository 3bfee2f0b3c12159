"""What erasure and steering measured."""

from layerprobe.results.record import Record


class Erasure(Record):
    id: str


class Steering(Record):
    id: str
