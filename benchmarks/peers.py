"""The same work as a competent user would write it with transformers and scikit-learn."""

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


@torch.inference_mode()
def sorted_batches(network, tokenizer, texts, causal):
    """[layers, words, width] from length-sorted batches, with no head and no cache."""
    encoded = [_encode(tokenizer, text, causal) for text in texts]
    waiting, states = sorted(range(len(texts)), key=lambda i: -len(encoded[i][0])), {}
    while waiting:
        size = max(1, BATCH_TOKENS // len(encoded[waiting[0]][0]))
        batch, waiting = waiting[:size], waiting[size:]
        rows = [torch.tensor(encoded[i][0]) for i in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        hidden = network(
            input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False
        ).hidden_states
        states |= {i: _pooled(hidden, row, encoded[i][1]) for row, i in enumerate(batch)}
    return torch.cat([states[i] for i in range(len(texts))], dim=1).numpy()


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
