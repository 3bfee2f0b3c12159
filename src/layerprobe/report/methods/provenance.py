"""What every methods paragraph says about the model and the software."""

from layerprobe.results.result import Result


def model_details(result: Result) -> str:
    """Its name, with what is needed to run it again."""
    model = result.model
    width = f"width {'up to ' if model.architecture == 'resnet' else ''}{model.width}"
    details = [model.revision and f"revision {model.revision}", model.dtype, width]
    return f"{model.name} ({', '.join(filter(None, details))})"


def software(result: Result) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in result.method.versions.items())
    return [f"The seed was {result.method.seed}.", *([f"Software: {versions}."] if versions else [])]
