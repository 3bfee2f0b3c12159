"""Bringing a stored result of an earlier format up to today's. No stored value changes its meaning.

The release that wrote them packed several texts into a row whenever a sample of the user's texts came out
unchanged, even if no two of the sample had shared a row. Only causal models were packed. It also padded
texts without checking that the model ignores padding.
"""

from typing import Any

_STANDARDISED = "on features standardised with training statistics"
_NO_LAYER_0 = (
    "This run took its first named array for layer 0, so what it says of layer 0 and of context has no basis. "
    "Sweep again, with sweep-arrays --order if the arrays have one."
)

# Packing gives these the right states, so the weak check did no harm.
_PACKED_RIGHTLY = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam bert bert-generation big_bird biogpt bitnet
    codegen cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama
    doge dots1 electra emu3 ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon flex_olmo flint
    fuyu gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text git glm glm4
    glm4_moe glm4_moe_lite got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj
    granite granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe
    hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna llama megatron-bert mellum
    mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral
    moshi moss_transcribe_diarize nanochat nemotron olmo olmo2 olmo3 olmoe opt param2moe persimmon phi phi3
    phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_moe rembert roc_bert sarvam_mla sarvam_moe seed_oss
    smollm3 solar_open stablelm starcoder2 vaultgemma whisper xglm youtu
"""
# These fail on a packed row's mask, so they were never packed. So does Falcon when it uses ALiBi.
_NEVER_PACKED = "bloom falcon_mamba mamba openai-gpt"

KNOWN_SAFE = frozenset(_PACKED_RIGHTLY.split() + _NEVER_PACKED.split())

_SEE_PADDING = ("convbert", "fnet", "nystromformer", "yoso")  # among the bidirectional families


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


def packing_warning(architecture: str | None, causal: bool | None) -> str | None:
    """For a run of format 1, from its record of the model. A run on arrays has no architecture."""
    if architecture in _SEE_PADDING:
        return (
            f"This run was made by a version of layerprobe that let padding change the states of {architecture} "
            "models. Its scores, probes and directions may be wrong. Sweep again to replace them."
        )
    ran_no_model = architecture is None and causal is None
    if ran_no_model or causal is False or architecture in KNOWN_SAFE:
        return None
    return (
        "This run was made by a version of layerprobe that could mix the states of different texts in hybrid, "
        f"recurrent and ALiBi models, and its architecture ({architecture or 'not recorded'}) is not known to be "
        "safe. Its scores, probes and directions may be wrong. Sweep again to replace them."
    )
