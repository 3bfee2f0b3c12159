import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import tiny
from tests.internals import ArrayFeatures, Resampler, fit_trees, trees
from tests.internals import trees as tree_task

WIDTH = 24


def planted_trees(sentences=900):
    """A word's state is the sum of one orthogonal step for each edge above it, in a rotated space."""
    source = np.random.default_rng(0)
    lengths = source.integers(5, 11, sentences)
    parents, states = [], []
    for length in lengths:
        order, steps = (
            source.permutation(length),
            np.eye(12)[source.permutation(12)] * source.choice([-1, 1], (12, 1)),
        )
        own, points = np.full(length, -1), np.zeros((length, 12))
        for rank, word in enumerate(order[1:], 1):
            own[word] = order[source.integers(rank)]
            points[word] = points[own[word]] + steps[rank]
        parents.append(own)
        states.append(np.hstack([points, source.standard_normal((length, WIDTH - 12))]))
    firsts = np.cumsum(lengths) - lengths
    parts = {"train": slice(0, 700), "dev": slice(700, 800), "test": slice(800, None)}
    keys = source.integers(50, size=lengths.sum())
    task = tree_task.TreeTask(
        {split: tree_task.by_length(firsts[part], lengths[part]) for split, part in parts.items()},
        np.concatenate(parents),
        np.ones(lengths.sum(), dtype=bool),
        [trees.control_points(keys, 0)],
    )
    return task, np.vstack(states) @ np.linalg.qr(source.standard_normal((WIDTH, WIDTH))).Q


def test_states_built_from_a_tree_give_it_back():
    task, states = planted_trees()
    fit = fit_trees(ArrayFeatures(states), task, rank=16, epochs=30, seed=0, device_name="cpu")
    resampler = Resampler(np.arange(100), 0)
    scored, further = tree_task.scored(fit, resampler), tree_task.further_measures(fit, resampler)
    assert scored.score.value > 0.98 and scored.control.value < 0.35
    assert min(measure.value for measure in further.values()) > 0.9
    assert tree_task.scored(tree_task.chain(task), resampler).score.value < 0.35


def test_the_measures_on_one_sentence_worked_by_hand():
    # "The dog , sadly barked": heads are dog, barked, barked, barked and the root.
    rows = [np.arange(5)[None]]
    task = tree_task.TreeTask(
        {"dev": rows, "test": rows}, np.array([1, 4, 4, 4, -1]), np.array([1, 1, 0, 1, 1], bool), []
    )
    fit = tree_task.chain(task)
    assert trees.edges_of(fit.parents[0]) == [(0, 1), (1, 3), (3, 4)]
    assert fit.attachments[0].tolist() == [[2], [3]] and fit.root_found.tolist() == [0]
    assert fit.depth_spearman[0] == pytest.approx(-8 / np.sqrt(80))


def test_the_command_on_a_real_treebank(real_data, tiny_gpt2, cli, tmp_path):
    options = ["--layers", "2", "--limit", "300", "--rank", "8", "--epochs", "2", "--controls", "2"]
    status, printed, _ = cli(
        "structure", tiny_gpt2, real_data / "ud-german-gsd", *options, "--out", tmp_path / "run"
    )
    run = lp.load(tmp_path / "run")
    assert status == 0 and "UUAS" in printed
    assert [layer.layer for layer in run.result.layers] == [0, 2]
    assert set(run.result.baselines) == {"chain", "random_vectors", "untrained"}
    assert 0.3 < run.result.baselines["chain"].score.value < 0.5 and run.result.verdict.level == "none"
    assert all(len(tree.gold) == len(tree.predicted[1]) for tree in run.result.trees)
    with pytest.raises(lp.LayerprobeError, match="made by sweep"):
        lp.erase(run)


def test_heads_that_form_no_tree_are_refused_with_the_sentence(tmp_path):
    path = tmp_path / "cycle.conllu"
    path.write_text(
        "# sent_id = loop-1\n" + "".join(f"{n}\ta\t_\tX\t_\t_\t{3 - n}\tdep\t_\t_\n" for n in (1, 2)) + "\n"
    )
    with pytest.raises(lp.LayerprobeError, match="loop-1"):
        lp.structure(tiny.model(), path)


def test_the_hand_written_gradient_descends_the_papers_loss(monkeypatch):
    from tests.internals import Design, structural

    task, states = planted_trees()
    rows = task.sentences["train"][0][:20]
    design = Design(ArrayFeatures(states), rows.flatten())
    seen = []
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: seen.append(self.param_groups[0]["params"][0]))
    for gold in map(torch.tensor, (task.distances(0, rows), task.depths(rows))):
        structural.fit_structural(design, [torch.arange(rows.size).view(rows.shape)], [gold], 4, 1, 0)
        weights = seen[-1].clone().requires_grad_()
        words = (
            (design.take(torch.arange(rows.size)) @ weights.T).view(*rows.shape, 4)
            * structural._INPUT_NORM
            / WIDTH**0.5
        )
        said = (
            (words[:, :, None] - words[:, None]).square().sum(3) if gold.ndim == 3 else words.square().sum(2)
        )
        (said - gold).abs().mean().backward()
        torch.testing.assert_close(seen[-1].grad, weights.grad, atol=1e-4, rtol=1e-3)


def test_its_warnings_are_logged(tmp_path, caplog):
    line = "{0}\tw{1}\t_\tX\t_\t_\t{2}\tdep\t_\t_\n"
    lengths = [3] * 40 + [40]
    sentences = ["".join(line.format(k + 1, n, k) for k in range(size)) for n, size in enumerate(lengths)]
    (tmp_path / "trees.conllu").write_text("\n".join(sentences) + "\n")
    quick = {"layers": 0, "epochs": 1, "rank": 2, "controls": 1, "untrained": False}
    lp.structure(tiny.model(n_positions=32), tmp_path / "trees.conllu", long="drop", **quick)
    assert "longer than the model allows were left out: 1" in caplog.text
