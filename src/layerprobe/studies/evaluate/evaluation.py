"""A run's probes, unchanged, on another labelled set of texts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from layerprobe.data.corpus import Corpus
from layerprobe.data.targets.filters import Condition
from layerprobe.data.targets.positions import with_positions
from layerprobe.data.targets.selection import build_targets, group_values
from layerprobe.data.targets.targets import Targets, announce
from layerprobe.errors import LayerprobeError
from layerprobe.results.alarm import Alarm
from layerprobe.results.layers import Evaluation
from layerprobe.results.outcome import Outcome
from layerprobe.results.result import Result
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.reuse import EvaluateSettings
from layerprobe.settings.sweep import SweepSettings
from layerprobe.site import Site
from layerprobe.studies.evaluate.scoring import NewEvaluation, scored_fields, without_training_rows
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.new_data import (
    model_for_new_texts,
    read_like_run,
    require_trained_turns,
    settings_for_new_texts,
)
from layerprobe.studies.inputs.preparation import align_targets
from layerprobe.studies.inputs.saved_probes import require_saved_probes, run_file, trained_classes
from layerprobe.studies.inputs.saved_run import model_of
from layerprobe.studies.inputs.training_hashes import HASHES_PATH, overlap_with_training
from layerprobe.studies.monitor.calibrating import odds_of_rows
from layerprobe.studies.monitor.offline import ProbeRunner
from layerprobe.studies.monitor.reading import Reader


def evaluate(
    outcome: Outcome,
    data: Any,
    settings: EvaluateSettings,
    model: Any = None,
    allow_other_model: bool = False,
    sites: Sequence[Site] = (),
    alarm: Alarm | None = None,
) -> NewEvaluation:
    """At `sites`, or else at all of the run's. A single site's probe may bring its `alarm`."""
    result = outcome.result
    if result.method.unit == "array":
        raise LayerprobeError(
            "This run was made from arrays, so it has no model to run on text. Give it arrays too."
        )
    trained = settings_for_new_texts(result, settings)
    require_saved_probes(outcome)
    corpus, split = _held_out_part(read_like_run(data, settings, trained, result))
    choices = _target_settings(corpus, settings, trained, result)
    targets = _targets(corpus, choices, outcome)
    require_trained_turns(targets.passages, result, settings.role)
    overlap = overlap_with_training(run_file(outcome, HASHES_PATH), corpus, targets, choices.group)
    if not settings.keep_training_rows:
        targets = without_training_rows(targets, overlap.rows, corpus.name)
    targets = with_positions(targets, corpus, trained.offsets, trained.mask)
    loaded = model_for_new_texts(model_of(result, model, trained, allow_other=allow_other_model), trained)
    unsliced = trained.model_copy(update={"by": ()})
    whole = align_targets(corpus, targets, loaded, unsliced, mask=trained.mask)
    prepared = whole.for_probe(trained)
    announce(prepared.targets)
    prepared.encoding.warn()
    sites = sites or [entry.place for entry in result.layers]
    in_model = sorted({site.in_model for site in sites})
    (states,) = run_extractions([Extraction(loaded, prepared.encoding, in_model, trained, corpus.name)])
    peaks = None
    if alarm and alarm.at == "token":
        runner = ProbeRunner(loaded, sites[0], Reader.of(outcome, sites[0]), trained.batch_tokens)
        peaks = odds_of_rows(
            runner, trained, whole, trained_classes(outcome), whole.targets.rows_of("test"), alarm.warm_up
        )
    used: dict[str, Any] = {}
    for part in (settings, corpus.settings, choices):
        used |= part.model_dump(mode="json")
    used |= trained.model_dump(include={"long", "special_tokens", "line_breaks"})
    source = prepared.source(states, sites)
    fields = scored_fields(outcome, prepared.targets, source, corpus.name, alarm=alarm, peaks=peaks)
    fields["warnings"] += prepared.encoding.warnings
    if loaded.fingerprint != result.model.fingerprint:
        # It must not pass for, or replace, an evaluation on the run's own model.
        fields["fingerprint"] += loaded.fingerprint
        fields["warnings"].append(f"The states came from another model than the run's: {loaded.name}.")
    evaluation = Evaluation(
        name=settings.name or corpus.name,
        source=corpus.source,
        settings={name: used[name] for name in EvaluateSettings.options()},
        shared_texts=overlap.texts,
        shared_groups=overlap.groups if trained.group else None,
        split=split,
        **fields,
    )
    return NewEvaluation(evaluation, settings.name is not None)


def _targets(corpus: Corpus, choices: TargetSettings, outcome: Outcome) -> Targets:
    result = outcome.result
    targets = build_targets(corpus, choices, held_out=True, classes=trained_classes(outcome) or None)
    if (targets.unit, len(targets.outputs)) != (result.method.unit, len(result.data.outputs)):
        raise LayerprobeError(
            f"This run's probes predict {result.method.label} for each {result.method.unit}, but {corpus.name} "
            f"gives {targets.label} for each {targets.unit}. Choose the matching column with `--label`."
        )
    return targets


def _held_out_part(corpus: Corpus) -> tuple[Corpus, str | None]:
    """Of a set with several splits, its test split or else its dev split, with that name."""
    splits = {text.split for text in corpus.texts}
    if len(splits) == 1:
        return corpus, None
    only = "test" if "test" in splits else "dev"
    return replace(corpus, texts=tuple(text for text in corpus.texts if text.split == only)), only


def _target_settings(
    corpus: Corpus, given: EvaluateSettings, trained: SweepSettings, result: Result
) -> TargetSettings:
    options = trained.part(TargetSettings).model_dump() | {"control_key": None, "by": (), "decimal": None}
    options["regression"] = bool(result.data.outputs)
    if trained.group and not group_values(corpus, trained.group):
        options["group"] = None
    options |= given.part(TargetSettings).model_dump(exclude_defaults=True)
    # A new filter adds to the run's, unless it is on the same column.
    filtered = set(map(_filtered_column, given.where))
    kept = [condition for condition in trained.where if _filtered_column(condition) not in filtered]
    return TargetSettings.of(options | {"where": (*kept, *given.where)})


def _filtered_column(condition: str) -> str:
    return Condition.parse(condition).column.lower()
