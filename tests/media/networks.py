"""Tiny random networks of each family that reads files, each with a processor of its family's kind."""

import torch
import transformers

SIDE = 16
_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_VISION = _TRANSFORMER | {"image_size": SIDE, "patch_size": 8}
_WAVES = _TRANSFORMER | {
    "conv_dim": (8,) * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 8,
}
_WHISPER = {"d_model": 16, "num_mel_bins": 12, "max_source_positions": 50, "vocab_size": 8}
_WHISPER |= {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
_WHISPER |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
_WHISPER |= {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")}
_CONFIGS = {
    "vit": ("vit", _VISION),
    "dinov2": ("dinov2", _VISION),
    "registers": ("dinov2_with_registers", _VISION | {"num_register_tokens": 3}),
    "clip": ("clip", {"vision_config": _VISION, "text_config": _TRANSFORMER | {"vocab_size": 50}}),
    "resnet": ("resnet", {"embedding_size": 8, "hidden_sizes": [12, 20, 32], "depths": [1, 2, 1]}),
    "whisper": ("whisper", _WHISPER),
    "wav2vec2": ("wav2vec2", _WAVES),
    "stable_wav2vec2": ("wav2vec2", _WAVES | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
    "hubert": ("hubert", _WAVES),
}
IMAGE_FAMILIES = ("vit", "dinov2", "registers", "clip", "resnet")
SOUND_FAMILIES = ("whisper", "wav2vec2", "stable_wav2vec2", "hubert")


def network(family, classes=None, **options):
    """(model, processor). With `classes` it is a classifier. Norms and scales are not left at their defaults."""
    model_type, sizes = _CONFIGS[family]
    labels = {"id2label": dict(enumerate(classes))} if classes else {}
    config = transformers.AutoConfig.for_model(model_type, **(sizes | labels | options))
    head = "ForImageClassification" if family in IMAGE_FAMILIES else "ForAudioClassification"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head if classes else ''}").from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model, _processor(family)


def saved(pair, folder):
    for part in pair:
        part.save_pretrained(folder)
    return folder


def _processor(family):
    if family == "whisper":
        return transformers.WhisperFeatureExtractor(feature_size=12, chunk_length=1)
    if family in SOUND_FAMILIES:
        return transformers.Wav2Vec2FeatureExtractor(return_attention_mask=family == "stable_wav2vec2")
    if family == "vit":
        return transformers.ViTImageProcessorPil(size={"height": SIDE, "width": SIDE})
    if family == "resnet":
        return transformers.ConvNextImageProcessorPil(size={"shortest_edge": 2 * SIDE}, crop_pct=0.875)
    kind = transformers.CLIPImageProcessorPil if family == "clip" else transformers.BitImageProcessorPil
    return kind(size={"shortest_edge": SIDE + 2}, crop_size={"height": SIDE, "width": SIDE})
