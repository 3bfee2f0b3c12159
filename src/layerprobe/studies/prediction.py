"""A run's probe at one site, on its own: applied to new text, saved as one file, or watching a generation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.evidence.alarms import Calibration
from layerprobe.models.following import following
from layerprobe.passage import Passage, Span
from layerprobe.progress import log
from layerprobe.results.alarm import Alarm
from layerprobe.results.outcome import Outcome
from layerprobe.results.provenance import MEDIA
from layerprobe.results.result import Result
from layerprobe.settings.describing import lists_options
from layerprobe.settings.keywords import PredictOptions
from layerprobe.settings.reuse import PredictSettings, ReopenSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.new_data import read_like_run
from layerprobe.studies.inputs.saved_probes import stored_probe, trained_classes
from layerprobe.studies.inputs.saved_run import reopen, settings_of
from layerprobe.studies.inputs.scored_text import ScoredText
from layerprobe.studies.monitor.alarm_settings import AlarmSettings
from layerprobe.studies.monitor.calibrating import calibration_of_run, harmless_peaks
from layerprobe.studies.monitor.given_states import outputs_for_states
from layerprobe.studies.monitor.new_texts import NewTexts
from layerprobe.studies.monitor.offline import ProbeRunner
from layerprobe.studies.monitor.probe_file import ProbeFile, read_probe_file, write_probe_file
from layerprobe.studies.monitor.probe_model import ProbeModel
from layerprobe.studies.monitor.reading import Reader, why_not_running
from layerprobe.studies.monitor.watch import Watch, WatchedToken
from layerprobe.studies.monitor.watched_model import watched_model, why_not_watchable


@dataclass(frozen=True)
class Prediction:
    """What the probe says of one word, span or text. `label` is None when it has no token to read."""

    origin: str
    text: str
    label: str | None  # None too for regression
    probabilities: dict[str, float]  # of each class; for regression, see `values`
    values: dict[str, float]


class Probe:
    """A fitted probe, with the model, pooling and scaling that it was trained under.

    Wherever a method takes `model`, that is the probe's own, for when it cannot be loaded by name. Any other
    is refused, unless `allow_other_model` says that it is meant, as for a fine-tuned copy.
    """

    def __init__(self, outcome: Outcome, site: Site, model: Any = None, data: Any = None) -> None:
        method = outcome.result.method
        self._outcome, self._model, self._data = outcome, ProbeModel(outcome.result, model), data
        store_dtype = method.settings.get("store_dtype", "float32")
        self._reader = Reader(stored_probe(outcome, site), method.rule or "last", store_dtype)
        self.site, self.layer = site, site.layer
        self.classes = trained_classes(outcome)
        self._alarms = AlarmSettings(self.classes)

    @classmethod
    def load(cls, path: str | PathLike, *, model: Any = None, allow_other_model: bool = False) -> "Probe":
        """Open a file that `save` or `layerprobe export` wrote. The model is loaded only when it is needed."""
        saved = read_probe_file(path)
        probe = cls(saved.outcome, saved.site)
        probe._model = ProbeModel(
            probe.result, model, allow_other_model, saved.tokenizer, saved.chat_template
        )
        probe._alarms = AlarmSettings(probe.classes, saved.calibration, saved.alarm)
        return probe

    @property
    def result(self) -> Result:
        """The run that it came from. `result.at(probe.site)` has its test scores."""
        return self._outcome.result

    @property
    def outcome(self) -> Outcome:
        """The result with the saved weights, which is what `evaluate` starts from."""
        return self._outcome

    @property
    def alarm(self) -> Alarm | None:
        """The threshold that `calibrate` set, with what it does on the test texts."""
        return self._alarms.alarm

    def inputs(self, model: Any = None, allow_other_model: bool = False) -> tuple[Any, bool]:
        """The model for a further study, and whether it may be another: as given, or else as the probe has them."""
        own = self._model
        return own.source if model is None else model, allow_other_model or own.allows_other

    def __repr__(self) -> str:
        return f"<Probe: {self.result.method.label} at {self.site.label} of {self.result.model.name}>"

    def __call__(self, states: Any, mask: Any = None) -> np.ndarray:
        """States [rows, width] to probabilities [rows, classes], or to a regression's values.

        It also takes [batch, tokens, width], with a `mask` [batch, tokens] of the tokens to read. A probe of
        whole texts pools them as in training, and gives [batch, classes]. Any other scores each token:
        [batch, tokens, classes]. What has no token to read is NaN.
        """
        return self._as_scores(outputs_for_states(self._reader, self.result.method.unit, states, mask))

    @lists_options(PredictSettings)
    def predict(
        self,
        data: Any,
        *,
        model: Any = None,
        allow_other_model: bool = False,
        **options: Unpack[PredictOptions],
    ) -> list[Prediction]:
        """Label a text, a list of texts, a Corpus, or the file at a `pathlib.Path`.

        A probe of images or clips takes a file, a list of files, a folder or a table.
        """
        texts = self._new_texts(data, model, allow_other_model, options)
        outputs, readable = texts.outputs()
        scores = iter(self._as_scores(outputs).tolist())
        return [
            self._prediction(places, next(scores) if is_readable else None)
            for places, is_readable in zip(texts.places(), readable, strict=True)
        ]

    def token_scores(
        self,
        data: Any,
        wanted: str | None = None,
        *,
        model: Any = None,
        allow_other_model: bool = False,
        **options: Any,
    ) -> tuple[list[ScoredText], str]:
        """Each text as (piece, probability of the class `wanted`) pairs, and a legend that says what they mean.

        A probe of words gives each word its own score. A probe of texts gives the score of the text so far.
        """
        unit = self.result.method.unit
        if unit in MEDIA:
            raise LayerprobeError(
                f"--html colours the tokens of a text, and {unit}s have none. Leave it out."
            )
        if not self.classes or unit in ("pair", "text_pair"):
            raise LayerprobeError(
                "--html colours tokens by a class of one word or text, which this run lacks."
            )
        if wanted is not None or self.alarm or len(self.classes) == 2:
            wanted = self._alarms.watched_class(wanted)
        texts = self._new_texts(data, model, allow_other_model, options)
        column = None if wanted is None else self.classes.index(wanted)
        about = f"Probability of {wanted or 'the likeliest class'}, by the probe of {self.site.label},"
        if unit != "sentence":
            return texts.with_row_scores(column), f"{about} for each {unit}."
        if obstacle := why_not_running(self.result, self.site):
            return texts.with_row_scores(
                column
            ), f"{about} for each whole text. Its tokens have none, since {obstacle}."
        return texts.with_running_scores(column), f"{about} for the text so far at each token."

    def calibrate(
        self,
        harmless: Any = None,
        *,
        on: str | None = None,
        false_alarms: float | None = None,
        warm_up: int | None = None,
        model: Any = None,
        data: Any = None,
        allow_other_model: bool = False,
        **options: Any,
    ) -> Alarm:
        """Set the alarm, so that a share `false_alarms` (0.01) of harmless texts raise it at any of their tokens.

        Args:
            harmless: Texts that should raise no alarm. By default, the run's dev texts of the other classes.
            on: The class that raises it. By default, the second of two.
            warm_up: How many tokens at the start of a text cannot raise it. Their scores rest on little.
            data: The run's own, where it cannot be read again by name.
        """
        self._require_watchable()
        alarms = self._alarms
        on, warm_up = alarms.watched_class(on), alarms.warm_up if warm_up is None else warm_up
        if not isinstance(warm_up, int) or warm_up < 0:
            raise LayerprobeError(f"--warm-up is a number of tokens from 0, not {warm_up!r}.")
        still_holds = warm_up == alarms.warm_up and model is None and data is None
        calibration = alarms.calibration if still_holds else None
        if harmless is not None:
            texts = self._new_texts(harmless, model, allow_other_model, options)
            peaks = harmless_peaks(texts.probe_runner, texts.encoding().passages, warm_up)
            calibration = Calibration(peaks, calibration.test if calibration else None, warm_up)
        elif calibration is None:
            calibration = self._on_the_runs_texts(warm_up, model, data, allow_other_model, **options)
        alarm = AlarmSettings(self.classes, calibration, alarms.alarm).alarm_for(on, false_alarms)
        alarms.calibration, alarms.alarm = calibration, alarm
        return alarm

    def save(self, path: str | PathLike, *, calibrate: bool = True) -> Path:
        """Write one safetensors file, which `Probe.load` opens without the RUN.

        With `calibrate`, a probe that can watch, and has no alarm yet, first runs its model on the run's dev
        and test texts, so that the file can set one.
        """
        if calibrate:
            self._calibrate_if_possible()
        alarms, model = self._alarms, self._model
        saved = ProbeFile(self._outcome, self.site, alarms.calibration, alarms.alarm, *model.to_save())
        return write_probe_file(path, saved)

    @contextmanager
    def watching(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        callback: Callable[[WatchedToken], None] | None = None,
        allow_other_model: bool = False,
    ) -> Iterator[Watch]:
        """Score the text so far at each token of the `generate` calls within a `with` block.

        `model` is the loaded transformers model. `callback` is called for each token as soon as it is scored.
        """
        self._require_watchable()
        network, tokenizer = self._model.with_tokenizer(model, tokenizer)
        watched = watched_model(
            self.result, network, tokenizer, allow_other_model or self._model.allows_other
        )
        watch = Watch(self._reader, self._alarms, watched.tokens, bool(self.result.method.bos), callback)
        try:
            with following(network, watched.layout, self.site, watch):
                yield watch
        finally:
            watch.close()

    def _as_scores(self, outputs: Tensor) -> np.ndarray:
        return (outputs.softmax(-1) if self.classes else outputs).numpy()

    def _prediction(self, places: list[tuple[Passage, Span]], scores: list[float] | None) -> Prediction:
        origin = places[0][0].origin
        text = " | ".join(passage.text[start:end] for passage, (start, end) in places)
        if scores is None:
            return Prediction(origin, text, None, {}, {})
        if not self.classes:
            return Prediction(
                origin, text, None, {}, dict(zip(self.result.data.outputs, scores, strict=True))
            )
        probabilities = dict(zip(self.classes, scores, strict=True))
        return Prediction(origin, text, max(probabilities, key=probabilities.__getitem__), probabilities, {})

    def _new_texts(self, data: Any, model: Any, allow_other: bool, options: Mapping[str, Any]) -> NewTexts:
        settings = PredictSettings.of(options)
        trained = settings_of(self.result, settings)
        loaded = self._model.loaded(trained, model, allow_other)
        is_a_text = isinstance(data, str) and not self.result.method.medium
        corpus = read_like_run([data] if is_a_text else data, settings, trained, self.result)
        probe_runner = ProbeRunner(loaded, self.site, self._reader, trained.batch_tokens)
        return NewTexts.of(probe_runner, trained, self.result.method.unit, corpus)

    def _require_watchable(self) -> None:
        if obstacle := why_not_watchable(self.result, self.site):
            raise LayerprobeError(
                f"This probe cannot watch a generation: {obstacle}. It can score finished texts."
            )

    def _on_the_runs_texts(
        self, warm_up: int, model: Any, data: Any, allow_other: bool, **options: Any
    ) -> Calibration:
        data = self._data if data is None else data
        if data is None and self.result.data.source is None:
            raise LayerprobeError(
                "This probe does not have its run's texts. Give calibrate harmless texts, or the run's own as data=."
            )
        now = ReopenSettings.of(options)
        trained = settings_of(self.result, now)
        loaded = self._model.loaded(trained, model, allow_other)
        admitted = self.result.model_copy(update={"model": loaded.record()})
        prepared = reopen(admitted, loaded, data, now, with_head=False)
        probe_runner = ProbeRunner(loaded, self.site, self._reader, trained.batch_tokens)
        return calibration_of_run(probe_runner, prepared, self.classes, warm_up)

    def _calibrate_if_possible(self) -> None:
        alarms = self._alarms
        if alarms.calibration or not self.classes or why_not_watchable(self.result, self.site):
            return
        try:
            alarms.calibration = self._on_the_runs_texts(0, None, None, allow_other=False)
        except LayerprobeError as error:
            log.warning("The probe has no threshold to stop a generation at. %s", error)
            return
        with suppress(LayerprobeError):  # with few texts or many classes, the user chooses later
            alarms.alarm = alarms.alarm_for(None, None)
