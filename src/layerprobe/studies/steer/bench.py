"""The prompts that pushes are tried on, and everything that is measured under them."""

from collections.abc import Iterator, Mapping

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.interventions.measures import LOSS, PredictionQuality
from layerprobe.interventions.samples import LabelledText, labelled_texts, unseen_rows, within
from layerprobe.interventions.steer import readouts
from layerprobe.interventions.steer.prompts import Prompt, encode_prompts, example_prompts, with_readout
from layerprobe.interventions.trials import Key, Measured, Trial, run_trials
from layerprobe.models.edit import Intervention
from layerprobe.progress import progress
from layerprobe.results.interventions import LEAST_PROMPTS
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result
from layerprobe.seeds import generator, stable_hash
from layerprobe.settings.reuse import SteerSettings
from layerprobe.studies.inputs.preparation import Prepared
from layerprobe.studies.inputs.saved_run import settings_of

_EXAMPLE_PROMPTS = 30
_CONTRAST_PROMPTS = 100
_LOSS_TOKENS = 500


class Bench:
    def __init__(
        self, prepared: Prepared, result: Result, settings: SteerSettings, given: Corpus | None
    ) -> None:
        """`given` holds the prompts, or is None for test examples of the source class."""
        self.prepared, self.model, self.settings = prepared, prepared.text_model, settings
        self.positions = settings.positions or _default_positions(result)
        if given:
            trained = settings_of(result, settings)
            self.prompts = encode_prompts(
                self.model, given.texts, settings, trained, result.data.conversations
            )
        else:
            self.prompts = self._examples()
        if self.positions == "last" and any(len(prompt.ids) == 1 for prompt in self.prompts):
            raise LayerprobeError(
                "A prompt has just one token, and a first token is never edited. Make it longer."
            )

    @property
    def measure(self) -> str:
        """What `gaps` gives, in words."""
        settings = self.settings
        if not self.prompts[0].readout:
            return f"log p(what follows {settings.target}) - log p(what follows {settings.source})"
        source, target = map(repr, settings.readout) if settings.readout else ("source", "target")
        return f"log p({target}) - log p({source})"

    @property
    def checksum(self) -> str:
        """Tells entries on other prompts apart."""
        prompts = repr([(prompt.ids, prompt.readout) for prompt in self.prompts])
        return f"{stable_hash(self.settings.seed, self.positions, prompts) % 16**6:06x}"

    @property
    def groups(self) -> np.ndarray:
        """[prompts] what is resampled. A prompt that is given again is no new evidence."""
        numbers: dict[tuple[int, ...], int] = {}
        return np.array([numbers.setdefault(tuple(prompt.ids), len(numbers)) for prompt in self.prompts])

    def texts(self, split: str, *classes: str) -> Iterator[LabelledText]:
        """Those of a split that hold these classes, or any, in a seeded order."""
        targets = self.prepared.targets
        rows = unseen_rows(targets, split)
        rows = rows[np.isin(targets.labels[rows], classes)] if classes else rows
        source = generator(self.settings.seed, "steer", split)
        return labelled_texts(self.model, targets, self.prepared.encoding, rows, source)

    def gaps(self, interventions: Mapping[Key, Intervention]) -> Measured[Key]:
        """[prompts] how far each leans toward the target class."""
        if self.prompts[0].readout:
            return readouts.readout_gaps(self.model, self.prompts, self.positions, interventions)
        usual = []
        for name in (self.settings.source, self.settings.target):
            examples = example_prompts(self.model, self.texts("train", name), _CONTRAST_PROMPTS)
            if not examples:
                raise LayerprobeError(
                    f"Train has no example of {name!r} that can be continued. Give `--readout`."
                )
            usual.append(readouts.next_token_summary(self.model, examples, "last")[0, 0])
        contrast = usual[1] - usual[0]
        return readouts.contrast_gaps(self.model, self.prompts, self.positions, interventions, contrast)

    def costs(self, interventions: Mapping[Key, Intervention]) -> dict[Key, Estimate]:
        """The rise in loss with the push at every token of held-out text: the most that it could cost."""
        texts = within(_LOSS_TOKENS, ((text, len(text.own)) for text in self.texts("test") if text.own[-1]))
        trials = [
            Trial(text.ids, list(text.own), [position - 1 for position in text.own if position])
            for text in texts
        ]
        gold = np.array([trial.ids[position + 1] for trial in trials for position in trial.scored])
        losses = run_trials(self.model, trials, interventions, PredictionQuality(gold), "Measuring the cost")
        owners = np.repeat(np.arange(len(trials)), [len(trial.scored) for trial in trials])
        resampler = Resampler(owners, self.settings.seed)
        return {
            key: resampler.mean((values - losses.base)[:, LOSS]).estimate(LEAST_PROMPTS)
            for key, values in losses.edited.items()
        }

    def generations(self, interventions: Mapping[Key, Intervention]) -> dict[Key, list[str]]:
        """The first prompts, continued under each intervention."""
        prompts, texts = self.prompts[: self.settings.generations], {}
        batch = readouts.generation_batch(self.model, prompts)
        with progress("Generating", len(interventions)) as advance:
            for key, intervention in interventions.items():
                texts[key] = readouts.generations(
                    self.model, prompts, self.positions, intervention, self.settings.new_tokens, batch
                )
                advance(1)
        return texts

    def moved_tokens(
        self, intervention: Intervention
    ) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
        summary = readouts.next_token_summary(self.model, self.prompts, self.positions, intervention)
        return readouts.moved_tokens(self.model, summary)

    def _examples(self) -> list[Prompt]:
        settings = self.settings
        examples = example_prompts(self.model, self.texts("test", settings.source), _EXAMPLE_PROMPTS)
        if not examples:
            raise LayerprobeError(
                f"The test set has no example of {settings.source!r} to steer. Give `--prompts`."
            )
        return [
            with_readout(self.model, prompt, settings.readout, "`--readout`", settings.spacing)
            for prompt in examples
        ]


def _default_positions(result: Result) -> str:
    """Where the run's probe was trained to read."""
    if result.data.conversations:
        return "turn"
    return "all" if result.method.unit == "sentence" and result.method.rule != "last" else "last"
