"""Steering: push the live model from one class toward another, beside random pushes of the same size."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch

from layerprobe.errors import LayerprobeError, listing, suggestion
from layerprobe.evidence.bootstrap import Resampler, across_seeds, weakest_p
from layerprobe.folders import file_name
from layerprobe.interventions.erase.behaviour import LOSS
from layerprobe.interventions.samples import LabelledText, Walk, labelled_texts, within
from layerprobe.interventions.steer import readouts
from layerprobe.interventions.steer.prompts import encode_prompts, example_prompts, read_prompts, with_readout
from layerprobe.interventions.trials import (
    Edit,
    Overflow,
    Trial,
    group_name,
    layer_groups,
    prediction_quality,
    run_trials,
)
from layerprobe.models.heads import head_of
from layerprobe.progress import progress
from layerprobe.results.interventions import DirectionKind, Dose, Generation, Steering
from layerprobe.results.outcome import Outcome
from layerprobe.results.saved_edits import edit_path, generations_path
from layerprobe.seeds import generator, stable_hash
from layerprobe.settings.reuse import SteerSettings
from layerprobe.studies.inputs.saved_run import (
    reopen_for_passes,
    require_editable,
    settings_of,
    trained_classes,
)
from layerprobe.studies.steer.directions import find_directions
from layerprobe.studies.steer.findings import LEAST_PROMPTS, NewSteering

_EXAMPLE_PROMPTS = 30
_CONTRAST_PROMPTS = 100
_LOSS_TOKENS = 500
_GENERATIONS_SHOWN = 4

Cell = tuple[tuple[int, ...], DirectionKind]  # the layers edited together, and the kind of direction


def steer(outcome: Outcome, settings: SteerSettings, prompts: Any, model: Any, data: Any) -> NewSteering:
    """Do the work, and return it ready to be added to the run."""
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
    try:
        return NewSteering(*_Steering(outcome, settings, prompts, model, data).run())
    except Overflow as error:
        raise LayerprobeError(
            f"A dose of {max(settings.doses, key=abs):g} is more than the model's numbers can hold. Use smaller "
            "--doses: 1 is the whole gap between the two classes."
        ) from error


class _Steering:
    def __init__(
        self, outcome: Outcome, settings: SteerSettings, prompts: Any, model: Any, data: Any
    ) -> None:
        self.outcome, self.settings, result = outcome, settings, outcome.result
        given = None if prompts is None else read_prompts(prompts)
        self.prepared = reopen_for_passes(result, model, data, settings)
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
        sized = ((text, text.words) for text in self._texts("train", settings.source, settings.target))
        walk = Walk(self.model, within(settings.fit_words, sized))
        self.directions, self.outliers = find_directions(
            walk, self.prepared, outcome, settings, layers, self.positions
        )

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
        entries = []
        files: dict[str, bytes] = {}
        generated = self._generations(pushes)
        for cell in cells:
            # [doses, the real direction then each random one, prompts]
            effects = np.array(
                [[gaps[cell, dose, d] - base if dose else 0 * base for d in draws] for dose in self.doses]
            )
            doses = [
                Dose(
                    dose=dose,
                    effect=resampler.mean(effect[0]).estimate(LEAST_PROMPTS),
                    random_effect=across_seeds(list(map(resampler.mean, effect[1:]))).estimate(LEAST_PROMPTS),
                    wrong_way=(effect[0] * dose < 0).mean(),
                    loss_increase=costs.get((cell, dose)),
                )
                for dose, effect in zip(self.doses, effects, strict=True)
            ]
            real, *random = map(resampler.mean, np.tensordot(self.doses, effects, 1))  # the trend with dose
            p_value = weakest_p([real, real.beyond(across_seeds(random))], LEAST_PROMPTS)
            texts = [
                Generation(prompt=p.text, dose=dose, text=text)
                for dose in self.doses
                for p, text in zip(
                    self.prompts, generated[cell, dose] if dose else generated[None], strict=False
                )
            ]
            entry = self._entry(cell, measure, base.mean(), doses, texts, p_value)
            entries.append(entry)
            files |= {
                edit_path(entry, k): self.directions[k, entry.direction].to_bytes() for k in entry.layers
            }
            lines = (json.dumps(text.model_dump(), ensure_ascii=False) + "\n" for text in texts)
            files |= {generations_path(entry): "".join(lines).encode()} if texts else {}
        return entries, files

    def _texts(self, split: str, *classes: str) -> Iterator[LabelledText]:
        targets = self.prepared.targets
        rows = targets.rows_of(split)
        rows = rows[np.isin(targets.labels[rows], classes)] if classes else rows
        source = generator(self.settings.seed, "steer", split)
        return labelled_texts(self.model, targets, self.prepared.encoding, rows, source)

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
            key: resampler.mean((values - base)[:, LOSS]).estimate(LEAST_PROMPTS)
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
        self,
        cell: Cell,
        measure: str,
        base: float,
        doses: list[Dose],
        texts: list[Generation],
        p_value: float | None,
    ) -> Steering:
        settings, (layers, kind) = self.settings, cell
        summary = readouts.next_token_summary(self.model, self.prompts, self.positions, self._edit(cell, 1.0))
        rising, falling = readouts.moved_tokens(self.model, summary)
        trial = (
            stable_hash(
                settings.seed, self.positions, repr([(prompt.ids, prompt.readout) for prompt in self.prompts])
            )
            % 16**6
        )
        shown = {prompt.text for prompt in self.prompts[:_GENERATIONS_SHOWN]}
        place = group_name(layers)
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
            uncorrected_p=p_value,
            beats_random=False,
            doses=doses,
            rising=rising,
            falling=falling,
            generations=[text for text in texts if text.prompt in shown],
            outliers=self.outliers,
            text="",
        )
