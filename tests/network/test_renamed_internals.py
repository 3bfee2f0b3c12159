"""A release of transformers that renames something private stops only the feature that needs it."""

import subprocess
import sys
from importlib import import_module

import pytest
import transformers

import layerprobe as lp

ROWS = [{"text": f"the {noun} sat {n} times", "label": noun} for n in range(30) for noun in ("cat", "dog")]
FOR_STREAMING = [
    "initialization.meta_device_safe_creation_ops",
    "core_model_loading.rename_source_key",
    "conversion_mapping.get_model_conversion_mapping",
    "modeling_utils.str_to_torch_dtype",
]


@pytest.mark.parametrize("name", FOR_STREAMING)
def test_streaming_names_what_it_lacks(name, tiny_gpt2, monkeypatch):
    module, _, attribute = name.rpartition(".")
    monkeypatch.delattr(import_module(f"transformers.{module}"), attribute)
    with pytest.raises(lp.LayerprobeError, match=f"has no {name}.*stream"):
        lp.sweep(tiny_gpt2, ROWS, label="label", stream=True, folds=1)


def test_a_sweep_and_its_twin_need_no_private_constructor(tiny_gpt2, monkeypatch, tmp_path):
    pair = (
        transformers.AutoModel.from_pretrained(tiny_gpt2),
        transformers.AutoTokenizer.from_pretrained(tiny_gpt2),
    )
    before = lp.sweep(pair, ROWS, label="label", folds=1).result.layers
    for name in ("_from_config", "_get_dtype_plan"):
        monkeypatch.delattr(transformers.PreTrainedModel, name)
    monkeypatch.setenv("LAYERPROBE_CACHE", str(tmp_path / "another"))
    assert lp.sweep(pair, ROWS, label="label", folds=1).result.layers == before


def test_names_that_are_gone_before_the_first_import(tiny_gpt2):
    script = f"""
import importlib, transformers
folder = {str(tiny_gpt2)!r}
pair = transformers.GPT2Model.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
for path in {[*FOR_STREAMING, "quantizers.AutoHfQuantizer", "utils.hub.get_checkpoint_shard_files"]!r}:
    module, _, name = path.rpartition(".")
    delattr(importlib.import_module("transformers." + module), name)
import layerprobe as lp
print(len(lp.sweep(pair, lp.read({ROWS!r}), label="label").result.layers))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) > 1


def test_slow_libraries_are_imported_only_when_they_are_used():
    script = """
import sys, numpy, layerprobe as lp
lp.read("sample:")
lp.sweep_arrays({0: numpy.random.default_rng(0).normal(size=(80, 4))}, ["a", "b"] * 40)
if "transformers" in sys.modules:
    sys.exit("transformers")
lp.sweep, lp.structure, lp.extract, lp.erase, lp.steer, lp.evaluate, lp.Probe
sys.exit(" ".join({"sklearn", "matplotlib", "distributed"} & sys.modules.keys()) or None)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
