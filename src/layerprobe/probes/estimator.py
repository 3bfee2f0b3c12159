"""Any scikit-learn estimator as a probe."""

import ast
import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.probes.design import Scaling
from layerprobe.probes.probe import NEVER, AffineProbe, FittedProbe, ProbeKind, Training, class_weights

_CHECKED_ROWS = 500
_LEAST_PROBABILITY = 1e-12


class EstimatorProbe(ProbeKind):
    """A fresh clone is fitted to the standardised rows for the task, and another for each control."""

    def __init__(self, estimator: Any, seed: int = 0) -> None:
        try:
            self.estimator = clone(estimator)
            self.predicts_classes, self.predicts_numbers = is_classifier(estimator), is_regressor(estimator)
        except (TypeError, AttributeError) as error:
            raise LayerprobeError(
                f"`--probe` takes a name, a ProbeKind or a scikit-learn estimator such as LinearSVC(), "
                f"and {estimator!r} is none of them ({error})"
            ) from error
        self.name, self._written = type(estimator).__name__, " ".join(repr(estimator).split())
        unseeded = [
            name
            for name, value in self.estimator.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        self.estimator.set_params(**dict.fromkeys(unseeded, seed % 2**32))

    def fit(self, training: Training) -> list[FittedProbe]:
        rows = training.rows.double().numpy()
        probes: list[FittedProbe] = []
        for labels in training.labels:
            fitted = self._fit_one(training, rows, labels)
            probes.append(_as_weights(fitted, training, rows) or fitted)
        return probes

    def description(self) -> str:
        return f"the scikit-learn estimator {self._written} on features standardised with training statistics"

    def memory(self, width: int, outputs: int, labellings: int, rows: int) -> int:
        return 20 * rows * width  # our two copies of the rows, and one of its own

    def _fit_one(self, training: Training, rows: np.ndarray, labels: Tensor) -> "FittedEstimator":
        has_one_class = bool(training.classes) and len(labels.unique()) == 1  # as a small control may
        estimator = DummyClassifier() if has_one_class else clone(self.estimator)
        weighting = {}
        if training.balance:
            if not has_fit_parameter(estimator, "sample_weight"):
                raise LayerprobeError(f"{self.name} takes no weights for its rows, so it cannot `--balance`.")
            weighting["sample_weight"] = class_weights(labels[None], training.classes)[0].numpy()
        gold = labels[:, 0] if labels.shape[1:] == (1,) else labels
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", ConvergenceWarning)
            try:
                estimator.fit(rows, gold.numpy(), **weighting)
            except (ValueError, TypeError) as error:
                raise LayerprobeError(f"{self._written} cannot be fitted to these rows: {error}") from error
        converged = not any(issubclass(warning.category, ConvergenceWarning) for warning in raised)
        return FittedEstimator(training.design.scaling, estimator, training.classes, converged)


@dataclass(frozen=True, repr=False)
class FittedEstimator(FittedProbe):
    scaling: Scaling
    estimator: Any
    classes: int
    converged: bool = True

    def on_standardised(self, rows: Tensor) -> Tensor:
        """The largest logit is always that of the class which the estimator itself predicts."""
        matrix = rows.cpu().double().numpy()
        predicted = self.estimator.predict(matrix)
        if not self.classes:
            return torch.from_numpy(np.asarray(predicted, dtype=float).reshape(len(rows), -1))
        logits = np.full((len(rows), self.classes), NEVER, dtype=np.float32)
        logits[:, self.estimator.classes_] = self._class_scores(matrix)
        overruled = np.flatnonzero(logits.argmax(1) != predicted)
        logits[overruled, predicted[overruled]] = np.nextafter(logits[overruled].max(1), np.float32(np.inf))
        return torch.from_numpy(logits)

    def margins(self, matrix: np.ndarray) -> np.ndarray | None:
        """Its decision function as [rows, its classes], or a regressor's values. None if it has neither."""
        if not self.classes:
            return np.asarray(self.estimator.predict(matrix), dtype=float).reshape(len(matrix), -1)
        if not hasattr(self.estimator, "decision_function"):
            return None
        margins = self.estimator.decision_function(matrix)
        if margins.ndim == 1:
            return np.stack([-margins / 2, margins / 2], axis=1)
        is_pairwise = getattr(self.estimator, "decision_function_shape", None) == "ovo"
        return None if is_pairwise or margins.shape[1] != len(self.estimator.classes_) else margins

    def _class_scores(self, matrix: np.ndarray) -> np.ndarray | float:
        if hasattr(self.estimator, "predict_proba"):
            return np.log(np.maximum(self.estimator.predict_proba(matrix), _LEAST_PROBABILITY))
        margins = self.margins(matrix)
        return 0.0 if margins is None else margins


def _as_weights(fitted: FittedEstimator, training: Training, rows: np.ndarray) -> AffineProbe | None:
    """The same probe as weights, if it acts as a linear map. Asking it covers pipelines and searches too."""
    width, sample = rows.shape[1], rows[:: max(1, len(rows) // _CHECKED_ROWS)]
    expected = fitted.margins(sample)
    at_axes = None if expected is None else fitted.margins(np.eye(width + 1, width))  # the origin is last
    if expected is None or at_axes is None:
        return None
    weights, bias = (at_axes[:-1] - at_axes[-1]).T, at_axes[-1]
    if not np.allclose(sample @ weights.T + bias, expected, rtol=1e-9, atol=1e-6 * expected.std()):
        return None
    affine = torch.from_numpy(weights), torch.from_numpy(bias)
    if training.classes:
        known = fitted.estimator.classes_
        if not np.array_equal(known[expected.argmax(1)], fitted.estimator.predict(sample)):
            return None
        affine = torch.zeros(training.classes, width), torch.full((training.classes,), NEVER)
        affine[0][known], affine[1][known] = torch.from_numpy(weights).float(), torch.from_numpy(bias).float()
    return AffineProbe.on(training.design, affine, converged=fitted.converged)


def estimator_named(written: str) -> Any:
    """`"sklearn.svm.LinearSVC(C=0.1)"` as that object. Only scikit-learn's estimators and plain values pass."""
    advice = "Write a scikit-learn estimator with plain values, like sklearn.svm.LinearSVC(C=0.1)."
    try:
        call = ast.parse(written if "(" in written else f"{written}()", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError("its values must be given by name")
        module, _, name = ast.unparse(call.func).rpartition(".")
        kind = getattr(import_module(module), name) if module.startswith("sklearn.") else None
        if not (isinstance(kind, type) and issubclass(kind, BaseEstimator)):
            raise ValueError("it is not an estimator")
        return kind(**{str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords})
    except (SyntaxError, ImportError, AttributeError, TypeError, ValueError) as error:
        raise LayerprobeError(f"Cannot build the probe {written!r}: {error}. {advice}") from None
