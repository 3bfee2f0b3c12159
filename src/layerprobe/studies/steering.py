"""Steering: push the live model from one class toward another, beside random pushes of the same size."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np
import torch

from layerprobe.errors import LayerprobeError, listing, suggestion
from layerprobe.evidence.bootstrap import SIGNIFICANT, Resampler, across_seeds, holm, weakest_p
from layerprobe.evidence.verdict import interval
from layerprobe.folders import file_name
from layerprobe.interventions import readouts
from layerprobe.interventions.behaviour import LOSS
from layerprobe.interventions.edits import Direction, direction_path
from layerprobe.interventions.prompts import encode_prompts, example_prompts, read_prompts, with_readout
from layerprobe.interventions.samples import LabelledText, Walk, labelled_texts, norm_limit, within
from layerprobe.interventions.trials import Edit, Trial, layer_groups, prediction_quality, run_trials
from layerprobe.models.heads import head_of
from layerprobe.progress import progress
from layerprobe.results.interventions import DirectionKind, Dose, Generation, Steering
from layerprobe.results.outcome import Outcome
from layerprobe.seeds import generator, stable_hash
from layerprobe.settings.reuse import SteerSettings
from layerprobe.studies.evaluation import trained_classes
from layerprobe.studies.preparation import reopen, require_editable, settings_of
from layerprobe.studies.records import probe_path, stored_probe

_EXAMPLE_PROMPTS = 30
_CONTRAST_PROMPTS = 100
_LOSS_TOKENS = 500
_LEAST_PROMPTS = 8  # effects are continuous and prompts independent, so a t interval holds this low
_GENERATIONS_SHOWN = 4

Cell = tuple[tuple[int, ...], DirectionKind]  # the layers edited together, and the kind of direction


def steer(
    outcome: Outcome, settings: SteerSettings, prompts: Any, model: Any, data: Any
) -> Callable[[Outcome], Outcome]:
    """Do the work, and return the function that adds it to a run."""
    require_editable(outcome.result)
    settings_of(outcome.result, settings)
    classes = trained_classes(outcome)
    if not classes:
        raise LayerprobeError("Steering goes from one class to another, and this run predicts numbers.")
    for name in (settings.source, settings.target):
        if name not in classes:
            raise LayerprobeError(
                f"There is no class {name!r}.{suggestion(name, classes)} The run has: {listing(classes)}."
            )
    return partial(_with_steering, *_Steering(outcome, settings, prompts, model, data).run())


class _Steering:
    def __init__(
        self, outcome: Outcome, settings: SteerSettings, prompts: Any, model: Any, data: Any
    ) -> None:
        self.outcome, self.settings, result = outcome, settings, outcome.result
        given = None if prompts is None else read_prompts(prompts)
        self.prepared = reopen(result, model, data, settings, with_head=True)
        self.model = self.prepared.model
        if head_of(self.model) != "next_token":
            raise LayerprobeError(
                f"Steering measures the next token, which {self.model.name} does not predict. Use erase."
            )
        layers = self.model.choose_layers(settings.band or settings.layers or [result.verdict.layer])
        self.groups = layer_groups(layers, together=bool(settings.band))
        self.doses = sorted({0.0, *settings.doses})
        reads_all = result.method.unit == "sentence" and result.method.rule != "last"
        self.positions = settings.positions or (
            "turn" if result.data.conversations else "all" if reads_all else "last"
        )
        if given:
            trained = settings_of(result, settings)
            self.prompts = encode_prompts(
                self.model, given, settings.readout, trained, trained.role, result.data.conversations
            )
        else:
            examples = example_prompts(self.model, self._texts("test", settings.source), _EXAMPLE_PROMPTS)
            self.prompts = [
                with_readout(self.model, prompt, settings.readout, "--readout") for prompt in examples
            ]
        if not self.prompts:
            raise LayerprobeError(
                f"The test set has no example of {settings.source!r} to steer. Give --prompts."
            )
        if self.positions == "last" and any(len(prompt.ids) == 1 for prompt in self.prompts):
            raise LayerprobeError(
                "A prompt has just one token, and a first token is never edited. Make it longer."
            )
        self.outliers = 0
        self.directions = self._directions(layers)

    def run(self) -> tuple[list[Steering], dict[str, bytes]]:
        kinds: tuple[DirectionKind, ...] = get_args(DirectionKind)
        cells = [
            (g, kind) for g in self.groups for kind in kinds if all((k, kind) in self.directions for k in g)
        ]
        pushes = [(cell, dose) for cell in cells for dose in self.doses if dose]
        draws = [None, *range(self.settings.draws)]
        measure, (base, gaps) = self._gaps(
            {(*push, draw): self._edit(*push, draw) for push in pushes for draw in draws}
        )
        costs = self._loss_increases({push: self._edit(*push) for push in pushes})
        resampler = Resampler(np.arange(len(base)), self.settings.seed)
        entries, p_values = [], []
        files = {
            direction_path(d.method, d.layer, d.source, d.target): d.to_bytes()
            for d in self.directions.values()
        }
        generated = self._generations(pushes)
        for cell in cells:
            # [doses, the real direction then each random one, prompts]
            effects = np.array(
                [[gaps[cell, dose, d] - base if dose else 0 * base for d in draws] for dose in self.doses]
            )
            doses = [
                Dose(
                    dose=dose,
                    effect=resampler.mean(effect[0]).estimate(_LEAST_PROMPTS),
                    random_effect=across_seeds(list(map(resampler.mean, effect[1:]))).estimate(
                        _LEAST_PROMPTS
                    ),
                    wrong_way=(effect[0] * dose < 0).mean(),
                    loss_increase=costs.get((cell, dose)),
                )
                for dose, effect in zip(self.doses, effects, strict=True)
            ]
            real, *random = map(resampler.mean, np.tensordot(self.doses, effects, 1))  # the trend with dose
            p_values.append(weakest_p([real, real - across_seeds(random)], _LEAST_PROMPTS))
            texts = [
                Generation(prompt=p.text, dose=dose, text=text)
                for dose in self.doses
                for p, text in zip(
                    self.prompts, generated[cell, dose] if dose else generated[None], strict=False
                )
            ]
            entries.append(self._entry(cell, measure, base.mean(), doses, texts))
            lines = (json.dumps(text.model_dump(), ensure_ascii=False) + "\n" for text in texts)
            files |= {f"generations/{entries[-1].id}.jsonl": "".join(lines).encode()} if texts else {}
        return list(map(_judged, entries, holm(p_values))), files

    def _texts(self, split: str, *classes: str) -> Iterator[LabelledText]:
        targets = self.prepared.targets
        rows = targets.rows_of(split)
        rows = rows[np.isin(targets.labels[rows], classes)] if classes else rows
        source = generator(self.settings.seed, "steer", split)
        return labelled_texts(self.model, targets, self.prepared.encoding, rows, source)

    def _directions(self, layers: tuple[int, ...]) -> dict[tuple[int, str], Direction]:
        ends, classes = (self.settings.source, self.settings.target), self.outcome.result.data.classes
        sized = ((text, text.words) for text in self._texts("train", *ends))
        walk, directions = Walk(self.model, within(self.settings.fit_words, sized)), {}
        with progress("Finding directions", len(layers)) as advance:
            for layer in layers:
                states = walk.rise_to(layer)
                usual = walk.usual(states, limit := norm_limit(states))
                self.outliers = max(self.outliers, int((~usual).sum()))
                rows, pooled = walk.pool(states, usual, self.prepared.encoding.rule)
                is_target = self.prepared.targets.labels[rows] == ends[1]
                if is_target.all() or not is_target.any():
                    raise LayerprobeError(
                        f"The sample to fit on lacks {ends[int(not is_target.any())]!r}. Raise --fit-words."
                    )
                vectors = {"mean_difference": (gap := pooled[is_target].mean(0) - pooled[~is_target].mean(0))}
                if probe_path(layer) in self.outcome.files and self.outcome.result.method.probe != "mlp":
                    weights = stored_probe(self.outcome, layer).raw_weights()
                    unit = torch.nn.functional.normalize(
                        weights[classes.index(ends[1])] - weights[classes.index(ends[0])], dim=0
                    )
                    vectors["probe"] = (gap @ unit) * unit
                positions = "prompt" if self.positions == "turn" else self.positions
                for kind, vector in vectors.items():
                    directions[layer, kind] = Direction(
                        layer=layer,
                        norm_limit=limit,
                        method=kind,
                        source=ends[0],
                        target=ends[1],
                        vector=vector,
                        positions=positions,
                    )
                advance(1)
        return directions

    def _edit(self, cell: Cell, dose: float, draw: int | None = None) -> Edit:
        """The cell's directions at a dose; with `draw`, one random direction at each one's length."""
        directions = [self.directions[layer, cell[1]] for layer in cell[0]]
        if draw is not None:  # one direction for a whole band, since the real ones also add up
            noise = generator(self.settings.seed, "direction", cell[0][0], draw).standard_normal(
                max(self.model.sites.widths)
            )
            units = [
                torch.nn.functional.normalize(torch.from_numpy(noise[: len(d.vector)]).float(), dim=0)
                for d in directions
            ]
            directions = [
                replace(d, vector=unit * d.vector.norm()) for d, unit in zip(directions, units, strict=True)
            ]
        return {direction.layer: direction.at_dose(dose) for direction in directions}

    def _gaps(self, edits: dict[Any, Edit]) -> tuple[str, tuple[np.ndarray, dict[Any, np.ndarray]]]:
        settings, shared = self.settings, (self.model, self.prompts, self.positions)
        if self.prompts[0].readout:
            source, target = map(repr, settings.readout) if settings.readout else ("source", "target")
            return f"log p({target}) - log p({source})", readouts.readout_gaps(*shared, edits)
        usual = []
        for name in (settings.source, settings.target):
            examples = example_prompts(self.model, self._texts("train", name), _CONTRAST_PROMPTS)
            if not examples:
                raise LayerprobeError(
                    f"Train has no example of {name!r} that can be continued. Give --readout."
                )
            usual.append(readouts.next_token_summary(self.model, examples, "last")[0, 0])
        measure = f"log p(what follows {settings.target}) - log p(what follows {settings.source})"
        return measure, readouts.contrast_gaps(*shared, edits, usual[1] - usual[0])

    def _loss_increases(self, edits: dict[Any, Edit]) -> dict[Any, Any]:
        """With the push at every token of held-out text: the most that it could cost."""
        texts = within(_LOSS_TOKENS, ((text, len(text.own)) for text in self._texts("test") if text.own[-1]))
        trials = [
            Trial(text.ids, list(text.own), [position - 1 for position in text.own if position])
            for text in texts
        ]
        gold = np.array([trial.ids[position + 1] for trial in trials for position in trial.scored])
        base, edited = run_trials(self.model, trials, edits, prediction_quality(gold), "Measuring the cost")
        resampler = Resampler(
            np.repeat(np.arange(len(trials)), [len(trial.scored) for trial in trials]), self.settings.seed
        )
        return {
            key: resampler.mean((values - base)[:, LOSS]).estimate(_LEAST_PROMPTS)
            for key, values in edited.items()
        }

    def _generations(self, pushes: list[tuple[Cell, float]]) -> dict[Any, list[str]]:
        prompts, texts = self.prompts[: self.settings.generations], {}
        with progress("Generating", len(pushes) + 1) as advance:
            for push in [None, *pushes]:
                edit = self._edit(*push) if push else {}
                texts[push] = readouts.generations(
                    self.model, prompts, self.positions, edit, self.settings.new_tokens
                )
                advance(1)
        return texts

    def _entry(
        self, cell: Cell, measure: str, base: float, doses: list[Dose], texts: list[Generation]
    ) -> Steering:
        settings, (layers, kind) = self.settings, cell
        summary = readouts.next_token_summary(self.model, self.prompts, self.positions, self._edit(cell, 1.0))
        rising, falling = readouts.moved_tokens(self.model, summary)
        trial = (
            stable_hash(self.positions, repr([(prompt.ids, prompt.readout) for prompt in self.prompts]))
            % 16**6
        )
        shown = {prompt.text for prompt in self.prompts[:_GENERATIONS_SHOWN]}
        place = "_".join(map(str, layers))
        return Steering(
            id=f"{file_name(settings.source)}-to-{file_name(settings.target)}-{kind}-layer{place}-{trial:06x}",
            settings=settings.model_dump(mode="json"),
            layers=list(layers),
            source=settings.source,
            target=settings.target,
            direction=kind,
            positions=self.positions,
            measure=measure,
            base=base,
            prompts=len(self.prompts),
            beats_random=False,
            doses=doses,
            rising=rising,
            falling=falling,
            generations=[text for text in texts if text.prompt in shown],
            outliers=self.outliers,
            text="",
        )


def _near_one(entry: Steering) -> Dose:
    return min((dose for dose in entry.doses if dose.dose), key=lambda dose: abs(dose.dose - 1))


def _judged(entry: Steering, p: float | None) -> Steering:
    beats, dose = p is not None and p < SIGNIFICANT, _near_one(entry)
    where = f"layer{'s' * (len(entry.layers) > 1)} {listing(entry.layers)}"
    conclusion = "beats random directions" if beats else "does not reliably beat random directions"
    if p is None:
        conclusion = f"cannot be judged on under {_LEAST_PROMPTS} prompts"
    text = (
        f"At {where}, dose {dose.dose:g} of the {entry.direction.replace('_', ' ')} direction from {entry.source} to "
        f"{entry.target} moves {entry.measure} by {interval(dose.effect, '+.2f')}, against "
        f"{dose.random_effect.value:+.2f} for random ones; {dose.wrong_way:.0%} of prompts move the wrong way. "
        f"The trend over doses {conclusion}."
    )
    return entry.model_copy(update={"beats_random": beats, "text": text})


def _with_steering(new: list[Steering], files: dict[str, bytes], outcome: Outcome) -> Outcome:
    result = outcome.result
    entries = [old for old in result.steering if old.id not in {entry.id for entry in new}] + new
    top = max(
        new, key=lambda entry: (entry.beats_random, _near_one(entry).effect.value * _near_one(entry).dose)
    )
    caution = " A push can move the output whatever the model does unaided, so this is no proof of use."
    update = {
        "steering": entries,
        "findings": result.findings | {"steering": top.text + caution * top.beats_random},
    }
    return replace(outcome, result=result.model_copy(update=update), files={**outcome.files, **files})
