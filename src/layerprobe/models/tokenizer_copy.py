"""A tokenizer as plain JSON, for a saved probe whose model has no name to load one by."""

import json
from base64 import b64decode, b64encode
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import transformers

from layerprobe.errors import LayerprobeError
from layerprobe.models.loading import quiet_transformers

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "mask_token", "cls_token", "sep_token")


def tokenizer_json(tokenizer: Any) -> str:
    if not tokenizer.is_fast:  # it has no single description, so its files are kept
        with TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
            return json.dumps({"files": {path.name: b64encode(path.read_bytes()).decode() for path in paths}})
    options = {name: getattr(tokenizer, name) for name in (*_ROLES, "chat_template", "model_max_length")}
    return json.dumps({"backend": tokenizer.backend_tokenizer.to_str(), **options})


def tokenizer_from_json(text: str) -> Any:
    stored = json.loads(text)
    if "files" in stored:
        with TemporaryDirectory() as folder:
            for name, content in stored["files"].items():
                (Path(folder) / Path(name).name).write_bytes(b64decode(content))
            return tokenizer_named(folder)
    options = {name: stored[name] for name in (*_ROLES, "chat_template", "model_max_length")}
    backend = tokenizers.Tokenizer.from_str(stored["backend"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def tokenizer_named(name: str, revision: str | None = None) -> Any:
    try:
        with quiet_transformers():
            return transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
    except Exception as error:  # every backend has its own types
        raise LayerprobeError(
            f"Cannot load the tokenizer of {name!r}. Give it with the model: watching(model, tokenizer)."
        ) from error
