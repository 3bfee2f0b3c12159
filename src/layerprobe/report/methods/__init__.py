"""A methods paragraph to paste into a paper. It states only what the result records."""

from layerprobe.errors import listing
from layerprobe.report import wording
from layerprobe.report.methods.interventions import erasure, steering
from layerprobe.results.provenance import LONG_TEXT_FATES
from layerprobe.results.result import Result

_UNITS = {
    "word": "word",
    "span": "span",
    "pair": "word pair",
    "sentence": "text",
    "text_pair": "pair of texts",
    "array": "row",
}
_RULES = {
    "first": "the state of its first piece",
    "last": "the state of its last piece",
    "mean": "the mean of its pieces' states",
    "max": "the element-wise maximum of its pieces' states",
}


def methods_paragraph(result: Result) -> str:
    parts = (_subject, _data, _states, _probe, _control, _statistics, erasure, steering, _software)
    return " ".join(sentence for part in parts for sentence in part(result) if sentence)


def _subject(result: Result) -> list[str]:
    model, method = result.model, result.method
    details = [f"revision {model.revision}" if model.revision else "", model.dtype, f"width {model.width}"]
    noun = "value" if result.metric == "r2" else "label"
    target = "dependency tree structure" if method.study == "structure" else f"the {noun} “{method.label}”"
    return [
        f"We probed {wording.site([entry.layer for entry in result.layers])} of {model.name} "
        f"({', '.join(filter(None, details))}) for {target}.",
        "Layer 0 is the embedding output." if method.unit != "array" and result.layers[0].layer == 0 else "",
    ]


def _data(result: Result) -> list[str]:
    data, counts = result.data, result.data.counts
    classes = f" in {len(data.classes):,} classes" if data.classes else ""
    filters = result.method.settings.get("where")
    return [
        f"The data ({data.name}) had {counts.train:,} training, {counts.dev:,} development and "
        f"{counts.test:,} test rows{classes}.",
        f"Rows were limited to {listing(filters)}." if filters else "",
        data.split_text,
        f"We left out {wording.counted(data.dropped, 'row')}." if data.dropped else "",
        f"Training also held {data.overlap:,} of the test texts." if data.overlap else "",
    ]


def _states(result: Result) -> list[str]:
    method = result.method
    if method.rule is None:
        return []
    unit = {"pair": "word of a pair", "text_pair": "text of a pair"}.get(method.unit, _UNITS[method.unit])
    bos = {True: ", with a BOS token prepended", False: ", with no BOS token", None: ""}[method.bos]
    rule = _RULES.get(method.rule, f"the rule {method.rule}")
    if method.rule == "first" and method.unit in ("sentence", "text_pair"):
        rule = "the state at its first position (the classification token, where the model has one)"
    sentences = [f"Each {unit} was represented by {rule}{bos if result.model.causal else ''}."]
    if method.settings.get("chat") or result.data.conversations:
        turn = " ".join(filter(None, ["last", method.settings.get("role"), "turn"]))
        end = ", with its closing token," if method.settings.get("end_of_turn") else ""
        sentences.append(f"Texts were set in the model's chat template, and only the {turn}{end} was pooled.")
    if result.alignment and (long_texts := result.alignment.long_texts):
        fate = LONG_TEXT_FATES[method.settings["long"]]
        sentences.append(f"Texts longer than the model allows ({long_texts:,}) were {fate}.")
    return sentences


def _probe(result: Result) -> list[str]:
    method, settings = result.method, result.method.settings
    rank = f" of rank {settings['rank']}" if settings.get("rank") else ""
    hidden = " and ".join(map(str, settings.get("hidden", ())))
    dropout = settings.get("dropout", 0)
    corrected = "covariance-corrected " if settings.get("covariance") else ""
    kind = {
        "linear": f"a softmax regression{rank} on features standardised with training statistics",
        "ridge": "a closed-form ridge regression on features standardised with training statistics",
        "mlp": f"an MLP (hidden width {hidden}, dropout {dropout:g}), stopped early on the development score",
        "mean": f"the {corrected}difference of class means",
        "structural": f"Hewitt and Manning's (2019) distance and depth probes{rank}",
    }.get(method.probe, method.probe)
    sentences = [f"At each layer we fitted {kind}."]
    if settings.get("balance"):
        sentences.append("Classes were weighted equally.")
    if method.l2 is not None:
        tried = f"{len(method.l2_search)} values by development loss at layer {method.l2_layer}"
        chosen = f", chosen from {tried}," if method.l2_search else ""
        sentences.append(f"One L2 penalty of {method.l2:g}{chosen} served every layer.")
    if method.probe not in ("ridge", "mean"):
        steps = wording.counted(method.steps, "solver step" if method.probe == "linear" else "epoch")
        sentences.append(f"The longest fit took {steps}.")
    if unconverged := [entry.layer for entry in result.layers if not entry.converged]:
        sentences.append(f"Fits at {wording.site(unconverged)} did not converge.")
    return sentences


def _control(result: Result) -> list[str]:
    method = result.method
    names = [wording.in_sentence(wording.baseline_name(key)) for key in result.baselines if key != "ceiling"]
    baselines = f"The baselines were: {'; '.join(names)}."
    if result.peaks.selectivity is None:
        return ["We report the margin over the baseline that was best on dev, and no selectivity.", baselines]
    source = "uniform" if method.settings.get("control_labels") == "uniform" else "training"
    key, metric = method.control_key or "word type", wording.in_sentence(wording.METRICS[result.metric])
    task = {
        "uuas": "trees depend on word types alone",
        "r2": f"each {key} has one random value, the same in every split",
    }.get(result.metric, f"each {key} has one label, drawn from the {source} distribution, in every split")
    return [
        f"In the control task (Hewitt and Liang, 2019), {task}.",
        f"Selectivity is the task's {metric} minus the control's, "
        f"averaged over {wording.counted(len(method.control_seeds), 'control seed')} "
        f"({listing(method.control_seeds)}), under the same probe settings.",
        baselines,
    ]


def _statistics(result: Result) -> list[str]:
    method = result.method
    chosen = (
        f"Layer {result.verdict.layer} was chosen on the development set." if len(result.layers) > 1 else ""
    )
    if result.at(result.verdict.layer).score.low is None:
        return [chosen, "The test set was too small for confidence intervals."]
    widened = result.peaks.selectivity is not None and len(method.control_seeds) > 1
    return [
        chosen,
        f"Intervals are 95%, from {method.resamples:,} paired bootstrap resamples of the test set by "
        f"{method.resample_unit} ({method.resample_count:,} in all)"
        f"{', widened for the spread between control seeds' if widened else ''}; "
        "they are conditional on the training set.",
    ]


def _software(result: Result) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in result.method.versions.items())
    return [f"The seed was {result.method.seed}.", f"Software: {versions}." if versions else ""]
