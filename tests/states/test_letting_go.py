"""States are freed as soon as they are used. The garbage collector runs too seldom to bound memory."""

import gc

import pytest
import torch

import layerprobe as lp


def tensors_left_in_cycles(work):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("stream", [False, True])
def test_more_batches_leave_no_more_states_behind(stream, tiny_gpt2, few_sentences, empty_cache):
    options = {"label": "upos", "l2": 1.0, "controls": 1, "stream": stream, "batch_tokens": 32}
    fewer = lp.read("sample:", limit=12)
    lp.sweep(
        tiny_gpt2, lp.read("sample:", limit=10), folds=1, **options
    )  # importing leaves garbage of its own
    few, many = (
        tensors_left_in_cycles(lambda data=data: lp.sweep(tiny_gpt2, data, folds=1, **options))
        for data in (fewer, few_sentences)
    )
    assert many <= few
