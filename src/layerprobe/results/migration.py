"""Bringing a stored result of an earlier format up to today's. No stored value changes its meaning."""

from typing import Any

from layerprobe.results.packing_fault import packing_warning

_STANDARDISED = "on features standardised with training statistics"
_NO_LAYER_0 = (
    "This run took its first named array for layer 0, so what it says of layer 0 and of context has no basis. "
    "Sweep again, with sweep-arrays --order if the arrays have one."
)


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Every place in format 1 was a whole layer or a named array, and every probe was built in."""
    method, model = stored["method"], stored["model"]
    names = {entry["layer"]: entry.get("name") for entry in stored["layers"]}
    peaks = [peak for peak in stored["peaks"].values() if peak]
    evaluated = [entry for evaluation in stored.get("evaluations", []) for entry in evaluation["layers"]]
    for record in filter(None, [stored["verdict"], stored.get("capacity"), *peaks, *evaluated]):
        record["name"] = names.get(record["layer"])
    for peak in peaks:
        peak["tied_sites"] = [f"layer_{layer}" for layer in peak["ties"]]
    method["probe_description"] = (
        f"At each layer we fitted {_probe_description(method['probe'], method['settings'])}."
    )
    if method.get("l2_layer") is not None:
        method["l2_site"] = f"layer_{method['l2_layer']}"
    ordered = not any(names.values())
    warnings = [
        packing_warning(model.get("architecture"), model.get("causal")),
        None if ordered or stored["verdict"]["contextual"] is None else _NO_LAYER_0,
    ]
    return stored | {
        "format_version": 2,
        "migrated_from": 1,
        "ordered": ordered,
        "warnings": [*stored.get("warnings", []), *filter(None, warnings)],
    }


def _probe_description(probe: str, settings: dict[str, Any]) -> str:
    rank = f" of rank {settings['rank']}" if settings.get("rank") else ""
    shape = f"hidden width {' and '.join(map(str, settings.get('hidden', ())))}, dropout {settings.get('dropout', 0):g}"
    return {
        "linear": f"a softmax regression{rank} {_STANDARDISED}",
        "ridge": f"a closed-form ridge regression {_STANDARDISED}",
        "mlp": f"an MLP ({shape}), stopped early on the development score",
        "mean": f"the {'covariance-corrected ' if settings.get('covariance') else ''}difference of class means",
        "structural": f"Hewitt and Manning's (2019) distance and depth probes{rank}",
    }[probe]
