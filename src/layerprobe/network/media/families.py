"""The architectures that read images or sound, and the part of each that is probed."""

from typing import Any

from layerprobe.media.file import Medium

READS: dict[str, Medium] = {
    **dict.fromkeys(
        ("vit", "dinov2", "dinov2_with_registers", "clip", "clip_vision_model", "resnet"), "image"
    ),
    **dict.fromkeys(("whisper", "wav2vec2", "hubert"), "clip"),
}
"""By `model_type`. A family is listed once a test shows which of its positions are the input's own."""

FAMILY_NAMES = {"images": "ViT, DINOv2, CLIP and ResNet", "sound": "Whisper, wav2vec2 and HuBERT"}
INPUT_NAMES: dict[Medium | None, str] = {None: "text", "image": "images", "clip": "sound"}

_SIDES = {"clip": "vision_model", "whisper": "encoder"}


def media_trunk(network: Any) -> Any:
    """Without any head, CLIP's text side or Whisper's decoder."""
    base = network.base_model
    return getattr(base, _SIDES.get(network.config.model_type, ""), base)


def is_classifier(class_name: str) -> bool:
    return class_name.endswith(
        ("ForImageClassification", "ForAudioClassification", "ForSequenceClassification")
    )


def is_media_network(network: Any) -> bool:
    """False too for Whisper's decoder alone, which reads text."""
    family = getattr(getattr(network, "config", None), "model_type", None)
    return family in READS and type(network).__name__ != "WhisperForCausalLM"
