"""examples/amnesic_bert.py reads the place that it names, and measures what it prints."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import kl_div

import layerprobe as lp
from tests import tiny

ROOT = Path(__file__).parents[1]
script = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/amnesic_bert.py")))


@pytest.fixture(scope="module")
def bert():
    """Its words' vectors are large, so that their tags can still be read at the top."""
    network, tokenizer = tiny.model("bert", head="MaskedLM", initializer_range=0.03)
    network.get_input_embeddings().weight.data *= 10
    return network, tokenizer


@torch.no_grad()
def test_its_measures_are_those_of_the_whole_model_with_the_edit_hooked_in(bert):
    network, tokenizer = bert
    texts, source = lp.sample().texts[:24], np.random.default_rng(0)
    pieces = script.read_pieces(network, tokenizer, texts, False, source)
    read = torch.eye(tiny.WIDTH)[:8]

    def edit(vectors):
        return vectors - vectors @ read.T @ read

    def chances():
        words = (list(text.word_columns["form"]) for text in texts)
        batches = (tokenizer([some], is_split_into_words=True, return_tensors="pt") for some in words)
        return torch.cat([network(**batch).logits[0, 1:-1] for batch in batches]).log_softmax(1)

    before, head = chances(), network.cls.predictions
    with head.transform.register_forward_hook(lambda _, __, vectors: edit(vectors)):
        after = chances()
    (values,) = script.measured(head.decoder, pieces, {"edit": [edit]})["edit"]
    divergence = kl_div(after, before, log_target=True, reduction="none").sum(1)
    assert values[:, script.KL] == pytest.approx(divergence.numpy(), abs=1e-3) and divergence.mean() > 0.01
    assert values[:, script.ACCURACY].tolist() == (after.argmax(1).numpy() == pieces.ids).tolist()


@torch.no_grad()
def test_a_masked_piece_is_hidden_from_the_model_and_keeps_its_id_and_tag(bert):
    network, tokenizer = bert
    texts, seen = lp.sample().texts[:16], []
    embeddings = network.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        plain, masked = (
            script.read_pieces(network, tokenizer, texts, hides, np.random.default_rng(0))
            for hides in (False, True)
        )
    is_hidden = (seen[1] == tokenizer.mask_token_id)[~np.isin(seen[0], tokenizer.all_special_ids)].numpy()
    assert 0.1 < is_hidden.mean() < 0.2
    assert masked.ids.tolist() == plain.ids[is_hidden].tolist()
    assert masked.tags.tolist() == plain.tags[is_hidden].tolist()


def test_it_prints_each_edit_with_random_directions_of_the_same_rank(bert, tmp_path, monkeypatch, capsys):
    sample, model = str(ROOT / "src/layerprobe/data/sample.conllu"), tiny.saved(bert, tmp_path)
    options = ["--model", model, "--fit-pieces", "2000", "--test-pieces", "300"]
    monkeypatch.setattr("sys.argv", ["amnesic_bert.py", sample, sample, *options])
    script.main()
    unedited, *edited = capsys.readouterr().out.splitlines()[3:]
    assert unedited.startswith("None") and unedited.endswith("0.000 [0.000, 0.000]")
    *projections, leace = (int(row[26:32]) for row in edited)
    assert len(projections) == 4 and len(set(projections)) == 1 and projections[0] >= leace > 0
