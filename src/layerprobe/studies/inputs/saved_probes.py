"""A run's probes, to and from its files."""

from collections.abc import Mapping

import safetensors.torch

from layerprobe.errors import LayerprobeError
from layerprobe.probes.probe import AffineProbe, FittedProbe
from layerprobe.probes.registry import probe_kind
from layerprobe.probes.sequence.fitting import SequenceKind
from layerprobe.probes.sequence.probe import SequenceProbe
from layerprobe.probes.sparse import SparseProbe
from layerprobe.results.outcome import Outcome
from layerprobe.settings.sweep import TOKEN_PROBES, ProbeSettings
from layerprobe.site import Site

StoredProbe = AffineProbe | SequenceProbe

_EDITED = "Its results.json may have been edited: restore it, or sweep again."


def probe_path(site: Site, sparse: int | None = None) -> str:
    return f"probes/{site.key}{f'.sparse_{sparse}' if sparse else ''}.safetensors"


def probe_files(site: Site, probe: FittedProbe, sparse: Mapping[int, SparseProbe]) -> dict[str, bytes] | None:
    """None unless they can all be saved as weights."""
    tensors = {probe_path(site): probe.tensors() if isinstance(probe, StoredProbe) else None}
    tensors |= {probe_path(site, size): few.tensors() for size, few in sparse.items()}
    files = {path: safetensors.torch.save(named) for path, named in tensors.items() if named is not None}
    return files if len(files) == len(tensors) else None


def stored_probe(outcome: Outcome, site: Site) -> StoredProbe:
    tensors, method = safetensors.torch.load(_probe_file(outcome, probe_path(site))), outcome.result.method
    probe: StoredProbe
    if method.rule in TOKEN_PROBES:
        kind = probe_kind(ProbeSettings.of({"probe": method.rule, "window": method.settings["window"]}))
        assert isinstance(kind, SequenceKind)
        probe = SequenceProbe.from_tensors(tensors, kind.pooling)
    else:
        probe = AffineProbe.from_tensors(tensors)
    data = outcome.result.data
    names = data.outputs or data.classes[: data.trained_classes or probe.outputs]
    if len(set(names)) != probe.outputs:
        raise LayerprobeError(
            f"The probe of {site.label} has {probe.outputs} outputs, and the run names {len(set(names))}. {_EDITED}"
        )
    return probe


def stored_sparse_probe(outcome: Outcome, site: Site, size: int) -> SparseProbe:
    return SparseProbe.from_tensors(safetensors.torch.load(_probe_file(outcome, probe_path(site, size))))


def trained_classes(outcome: Outcome) -> list[str]:
    """The classes that the probes can predict; empty for regression."""
    result = outcome.result
    if not result.data.classes:
        return []
    return result.data.classes[
        : result.data.trained_classes or stored_probe(outcome, result.verdict.place).outputs
    ]


def require_saved_probes(outcome: Outcome) -> None:
    method = outcome.result.method
    if method.study != "sweep":
        raise LayerprobeError("This run holds structural probes, which predict trees and not labels.")
    if not method.probe_saved:
        raise LayerprobeError(
            f"This run holds the scores of its probe ({method.probe}) but not the probe: only a linear one can be "
            "saved without pickle. Sweep with a linear probe, or give the other data as its --test."
        )


def run_file(outcome: Outcome, path: str) -> bytes:
    if path not in outcome.files:
        raise LayerprobeError(f"This run does not list its file {path}. {_EDITED}")
    return outcome.files[path]


def _probe_file(outcome: Outcome, path: str) -> bytes:
    require_saved_probes(outcome)
    return run_file(outcome, path)
