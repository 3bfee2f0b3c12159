"""The same work as a competent user would write it with transformers, scikit-learn and torch."""

import time

import numpy as np
import torch
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

BATCH_TOKENS = 1024


def _encode(tokenizer, text, causal):
    """Token ids, and the pieces that stand for each word: the last on a causal model, else all."""
    encoded = tokenizer(text.text, return_offsets_mapping=True)
    ids, offsets = encoded.input_ids, encoded.offset_mapping
    if causal:
        ids, offsets = [tokenizer.bos_token_id, *ids], [(0, 0), *offsets]
    pieces = [
        [i for i, (a, b) in enumerate(offsets) if max(a, start) < min(b, end)] for start, end in text.words
    ]
    return ids, [own[-1:] if causal else own for own in pieces if own]


def _pooled(hidden_states, row, pieces):
    weights = torch.zeros(len(pieces), hidden_states[0].shape[1])
    for word, own in enumerate(pieces):
        weights[word, own] = 1 / len(own)
    return weights @ torch.stack([layer[row] for layer in hidden_states])


def _sorted(sequences, batch_tokens):
    """Batches of the longest first: the numbers of their members, and the network's inputs."""
    waiting = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
    while waiting:
        size = max(1, batch_tokens // len(sequences[waiting[0]]))
        batch, waiting = waiting[:size], waiting[size:]
        rows = [torch.tensor(sequences[i]) for i in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        yield batch, {"input_ids": ids, "attention_mask": mask}


@torch.inference_mode()
def sorted_batches(network, tokenizer, texts, causal):
    """[layers, words, width] from length-sorted batches, with no head and no cache."""
    encoded, states = [_encode(tokenizer, text, causal) for text in texts], {}
    for batch, inputs in _sorted([ids for ids, _ in encoded], BATCH_TOKENS):
        hidden = network(**inputs, output_hidden_states=True, use_cache=False).hidden_states
        states |= {i: _pooled(hidden, row, encoded[i][1]) for row, i in enumerate(batch)}
    return torch.cat([states[i] for i in range(len(texts))], dim=1).numpy()


@torch.inference_mode()
def bare_pass(network, tokenizer, texts, batch_tokens):
    """The seconds of a causal model's pass alone: the batches are ready on its device, and no state is kept."""
    sequences = [[tokenizer.bos_token_id, *ids] for ids in tokenizer([text.text for text in texts]).input_ids]
    batches = [_on(network.device, inputs) for _, inputs in _sorted(sequences, batch_tokens)]
    started = time.perf_counter()
    for inputs in batches:
        last = network(**inputs, use_cache=False).last_hidden_state
    last[0, 0, 0].item()  # which waits for the device
    return time.perf_counter() - started


@torch.inference_mode()
def states_on_host(network, tokenizer, texts, batch_tokens, kept):
    """[words, width] for each kept layer, in the model's precision, from the last piece of each word.

    Every layer is copied, through pinned memory. Keeping only some lets the benchmark fit a small host.
    """
    encoded, device = [_encode(tokenizer, text, causal=True) for text in texts], network.device
    firsts, width = np.cumsum([0, *(len(pieces) for _, pieces in encoded)]), network.config.hidden_size
    states = {layer: torch.empty(firsts[-1], width, dtype=network.dtype) for layer in kept}
    layers = network.config.num_hidden_layers + 1
    landing = torch.empty(
        layers * batch_tokens * width, dtype=network.dtype, pin_memory=device.type == "cuda"
    )
    for batch, inputs in _sorted([ids for ids, _ in encoded], batch_tokens):
        places = [(row, own[0]) for row, i in enumerate(batch) for own in encoded[i][1]]
        rows, columns = torch.tensor(places, device=device).T
        hidden = network(**_on(device, inputs), output_hidden_states=True, use_cache=False).hidden_states
        picked = torch.stack([layer[rows, columns] for layer in hidden])
        copied = landing[: picked.numel()].view_as(picked).copy_(picked)
        words = torch.cat([torch.arange(firsts[i], firsts[i + 1]) for i in batch])
        for layer in kept:
            states[layer][words] = copied[layer]
    return states


def _on(device, inputs):
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@torch.no_grad()
def one_at_a_time(language_model, tokenizer, texts):
    """The tutorial's extraction: each sentence alone, through the whole language model."""
    states = []
    for text in texts:
        ids, pieces = _encode(tokenizer, text, causal=True)
        states.append(
            _pooled(language_model(torch.tensor([ids]), output_hidden_states=True).hidden_states, 0, pieces)
        )
    return torch.cat(states, dim=1).numpy()


def logistic_regressions(layers, labellings, l2):
    """[layers][labellings] of an objective and test predictions.

    scikit-learn's best use of the cores is a process on each, with one BLAS thread and one probe at a time.
    """
    jobs = [delayed(_logistic_regression)(*layer, labels, l2) for layer in layers for labels in labellings]
    fits, each = Parallel(torch.get_num_threads())(jobs), len(labellings)
    return [fits[first : first + each] for first in range(0, len(fits), each)]


def _logistic_regression(train, test, labels, l2):
    with threadpool_limits(1):
        scaler = StandardScaler().fit(train)
        train = scaler.transform(train)
        fit = LogisticRegression(C=1 / (l2 * len(train)), max_iter=1000).fit(train, labels)
        loss = -fit.predict_log_proba(train)[np.arange(len(labels)), np.searchsorted(fit.classes_, labels)]
        return loss.mean() + l2 / 2 * (fit.coef_**2).sum(), fit.predict(scaler.transform(test))


def lbfgs(states, labellings, is_train, l2, device):
    """[labellings, rows] predictions. The probes share each product, in TF32, and stop where scikit-learn would."""
    states, is_train = states.to(device).float(), is_train.to(device)
    spread, centre = torch.std_mean(states[is_train], 0, correction=0)
    states = (states - centre) / spread.clamp(min=1e-8)
    train, labels = states[is_train], labellings.to(device)[:, is_train].T
    shape = (int(labellings.max()) + 1, len(labellings))
    probes = torch.nn.Linear(states.shape[1], shape[0] * shape[1], device=device)
    for weights in probes.parameters():
        torch.nn.init.zeros_(weights)
    optimiser = torch.optim.LBFGS(
        probes.parameters(),
        max_iter=1000,
        tolerance_grad=1e-4,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def objective():
        optimiser.zero_grad()
        mean = torch.nn.functional.cross_entropy(probes(train).unflatten(1, shape), labels)
        loss = len(labellings) * mean + l2 / 2 * probes.weight.square().sum()
        loss.backward()
        return loss

    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else precision)
    try:
        optimiser.step(objective)
    finally:
        torch.set_float32_matmul_precision(precision)
    return probes(states).unflatten(1, shape).argmax(1).T.cpu()


def new_test_rows(corpus):
    """[words] True in each test sentence that is not also in train. Only those are scored."""
    trained = {text.text for text in corpus.texts if text.split == "train"}
    is_new = [text.split == "test" and text.text not in trained for text in corpus.texts]
    return np.repeat(is_new, [len(text.words) for text in corpus.texts])


def adam(train, labellings, test):
    """The tutorial's probes: 200 full-batch Adam steps each. Returns the test predictions."""
    train, predictions = torch.from_numpy(train), []
    for labels in map(torch.from_numpy, labellings):
        probe = torch.nn.Linear(train.shape[1], int(labels.max()) + 1)
        optimiser = torch.optim.Adam(probe.parameters(), lr=0.01)
        for _ in range(200):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(probe(train), labels).backward()
            optimiser.step()
        predictions.append(probe(torch.from_numpy(test)).argmax(1).numpy())
    return predictions
