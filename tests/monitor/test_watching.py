"""Scores while a model generates."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

import layerprobe as lp
from tests import tiny
from tests.internals import log_odds
from tests.monitor.texts import QUICK, marked_texts, pair, prompts, question_run, questions, states_of

PROMPTS = ("Is it", "The cat sat on the mat and then  \n it", "Why would")
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
KINDS = [
    {},
    {"pool": "last"},
    {"pool": "max"},
    {"probe": "mlp", "hidden": 8, "max_steps": 3},
    {"probe": "mean", "l2": "auto"},
    {"rank": 1},
    {"probe": "sklearn.linear_model.LogisticRegression", "l2": "auto"},
    {"probe": "attention"},
    {"probe": "rolling", "window": 3},
]


def watched(probe, network, inputs, **options):
    with probe.watching(network) as watch:
        output = network.generate(**inputs, **GREEDY | options)
    return output, watch.scores


def forced(*continuations, start):
    """Makes `generate` write these token ids, so that their text is known."""

    def force(ids, scores):
        wanted = torch.tensor([[own[min(ids.shape[1] - start, len(own) - 1)]] for own in continuations])
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0.0)

    return {
        "logits_processor": [force],
        "max_new_tokens": max(map(len, continuations)) + 1,
        "min_new_tokens": 0,
    }


def probabilities(probe, data, **options):
    return np.array([list(said.probabilities.values()) for said in probe.predict(data, **options)])


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_each_score_is_the_offline_score_of_the_text_so_far(options):
    (network, tokenizer), probe = pair(), question_run(**options).probe()
    endings = (" true that the sun is hot?", " left.", " you go, \n and when")
    for rows in ([0, 1, 2], [1]):
        inputs = prompts(*(PROMPTS[row] for row in rows))
        continuations = [[*tokenizer(endings[row]).input_ids, tokenizer.eos_token_id] for row in rows]
        output, scores = watched(
            probe, network, inputs, **forced(*continuations, start=inputs.input_ids.shape[1])
        )
        assert scores.shape == (len(rows), output.shape[1] - 1, 2)
        for ids, own, row in zip(output, scores, rows, strict=True):
            texts = [tokenizer.decode(ids[: end + 1], skip_special_tokens=True) for end in range(len(own))]
            has_begun = np.array([bool(text) for text in texts])
            assert texts[-1] == PROMPTS[row] + endings[row] and np.isnan(own[~has_begun]).all()
            offline = probabilities(probe, [text.rstrip() for text in texts if text])
            assert np.abs(own[has_begun] - offline).max() < 1e-4 < 1e-2 * np.ptp(offline[:, 0])


@pytest.mark.parametrize("architecture", ["llama", "mistral", "lfm2"])
@pytest.mark.parametrize(
    "way",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_the_ways_of_generating_that_it_follows(architecture, way):
    network, probe = pair(architecture)[0], question_run(architecture, probe="attention").probe()
    inputs, hooks = prompts(*PROMPTS[:1] if "prefill_chunk_size" in way else PROMPTS), tiny.hooks_on(network)
    way = way | {"suppress_tokens": [n for n in range(700) if not pair()[1].decode(n).strip() or n < 7]}
    torch.manual_seed(0)
    unwatched = network.generate(**inputs, **GREEDY | way)
    passes = []
    with network.register_forward_hook(lambda *_: passes.append(1)):
        torch.manual_seed(0)
        output, scores = watched(probe, network, inputs, **way)
    assert torch.equal(output, unwatched) and len(passes) == 6
    assert tiny.hooks_on(network) == hooks and "generate" not in vars(network)
    for ids, own in zip(output, scores, strict=True):
        states = states_of(network, ids[ids != 0][:-1])
        assert np.abs(own[-1] - probe(states[:, 1:])[0]).max() < 1e-4


@pytest.mark.parametrize(
    "options", [{"layers": 0}, {"layers": 3}, {"site": "heads"}, {"site": "neurons"}], ids=str
)
def test_every_kind_of_site_and_a_plain_call(options):
    network, probe = pair()[0], question_run(**options).probe()
    pair()[1].padding_side = "right"
    inputs = prompts(*PROMPTS)
    pair()[1].padding_side = "left"
    with probe.watching(network) as watch:
        network(**inputs)
    assert np.abs(watch.scores[:, -1] - probabilities(probe, list(PROMPTS))).max() < 1e-4


def test_a_probe_of_replies_reads_only_the_reply():
    network, tokenizer = pair(chat=True)
    rows = [{"q": f"Say {n}.", "a": row["text"], "label": row["label"]} for n, row in enumerate(questions())]
    probe = lp.sweep((network, tokenizer), rows, user="q", assistant="a", layers=2, folds=1, **QUICK).probe()
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "What is an assistant?")]
    long = [{"role": role, "content": content} for role, content in turns]
    opened = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        for chat in (long, long[:1])
    ]
    inputs = tokenizer([opened[0], opened[1] + "So it"], return_tensors="pt", padding=True)
    length, replies = inputs.input_ids.shape[1], ("One who helps.", " is, is it not?")
    continuations = [tokenizer(reply + "<end></s>").input_ids for reply in replies]
    _, scores = watched(probe, network, inputs, **forced(*continuations, start=length))
    finished = [
        {"messages": [*chat, {"role": "assistant", "content": reply}]}
        for chat, reply in ((long, replies[0]), (long[:1], "So it" + replies[1]))
    ]
    assert np.isnan(scores[0, :length]).all() and not np.isnan(scores[0, length:]).any()
    assert np.abs(scores[:, -1] - probabilities(probe, finished)).max() < 1e-4
    for chat in (long, long[:2], long[:1]):
        with pytest.raises(lp.LayerprobeError, match="add_generation_prompt"):
            watched(probe, network, tokenizer.apply_chat_template(chat, return_tensors="pt"))


def test_a_probe_of_words_scores_each_token_and_a_regression_gives_values(few_sentences):
    network = pair()[0]
    of_words = lp.sweep(pair(), few_sentences, label="upos", layers=2, controls=1, folds=1, **QUICK).probe()
    rows = [{"text": row["text"], "size": len(row["text"])} for row in questions()]
    of_numbers = lp.sweep(pair(), rows, label="size", regression=True, layers=2, folds=1, **QUICK).probe()
    inputs = prompts("The cat sat on it")
    states = states_of(network, inputs.input_ids[0])
    with of_words.watching(network) as words, of_numbers.watching(network) as numbers:
        network.generate(inputs.input_ids, max_new_tokens=1)
    assert np.abs(words.scores[0, 1:] - of_words(states[0, 1:])).max() < 1e-4
    assert numbers.scores[0, -1, 0] == pytest.approx(
        of_numbers.predict("The cat sat on it")[0].values["size"], rel=1e-4
    )
    with pytest.raises(lp.LayerprobeError, match="predicts numbers"):
        numbers.stopping(threshold=0.5)


@pytest.fixture(scope="module")
def marked_run():
    rows = [row | {"split": ("train", "dev", "test")[n // 2 % 3]} for n, row in enumerate(marked_texts(1200))]
    return lp.sweep(pair(), rows, layers=1, folds=1, **QUICK)


def test_the_threshold_holds_its_false_alarm_rate_over_whole_texts(marked_run):
    probe, network = marked_run.probe(), pair()[0]
    alarm = probe.calibrate(on="wrong", false_alarms=0.1, at="token", min_recall=0)
    harmless = [row["text"] for row in marked_texts(1200, seed=1) if row["label"] == "fine"]
    with probe.watching(network) as watch:
        watch.stopping()
        network.generate(**prompts(*harmless), max_new_tokens=1)
    raised = np.mean([column is not None for column in watch.alarms])
    assert alarm.harmless_texts == 200 and raised < 0.15 and alarm.test_false_alarms.low < 0.1
    # A threshold from the final scores would stop far more.
    from_final_scores = np.quantile(watch.scores[:, -1, 1], 0.9)
    assert (np.nanmax(watch.scores[..., 1], axis=1) > from_final_scores).mean() > 0.3
    patient = probe.calibrate(warm_up=8)
    assert (patient.on, patient.false_alarms) == ("wrong", 0.1) and patient.log_odds < alarm.log_odds
    with probe.watching(network) as watch:
        watch.stopping()
        network.generate(**prompts(*harmless), max_new_tokens=1)
    assert 0.05 < np.mean([column is not None for column in watch.alarms]) < 0.15


def test_log_odds_keep_their_precision_where_probabilities_round_to_one():
    logits = torch.tensor([[0.0, 90.0, -3.0], [1.0, 2.0, 2.0]])
    expected = [[row[c] - row[torch.arange(3) != c].logsumexp(0) for c in range(3)] for row in logits]
    assert torch.allclose(log_odds(logits), torch.tensor(expected), atol=1e-5)


def test_a_threshold_from_ones_own_harmless_texts_counts_exactly(marked_run):
    probe, harmless = marked_run.probe(), [row["text"] for row in marked_texts(198, seed=2)[::2]]
    assert probe.calibrate(harmless, on="wrong", false_alarms=0.1, warm_up=5).harmless_texts == 99
    with probe.watching(pair()[0]) as watch:
        watch.stopping()
        pair()[0].generate(**prompts(*harmless), max_new_tokens=1)
    assert sum(column is not None for column in watch.alarms) == 9
    with pytest.raises(lp.LayerprobeError, match=r"at least 199 texts without 'wrong'.*there are 99"):
        probe.calibrate(false_alarms=0.005)
    assert probe.calibrate(data=marked_run.inputs()[1]).harmless_texts == 200


def test_a_row_stops_one_token_after_its_alarm_and_the_last_token_has_no_score():
    network, tokenizer = pair()
    probe = lp.sweep(
        pair(), marked_texts(200, words=("the", "not")), probe="attention", layers=0, folds=1, **QUICK
    ).probe()
    inputs, seen = prompts("it is to", "it is", "to it"), []
    endings = (" of the it is in the of", " in the not of the it is", " in the it is of the")
    start, continuations = inputs.input_ids.shape[1], [tokenizer(ending).input_ids for ending in endings]
    word = start + continuations[1].index(tokenizer(" not").input_ids[0])
    with probe.watching(network, callback=seen.append) as watch:
        stopping = watch.stopping(on="wrong", threshold=0.9)
        output = network.generate(**inputs, **forced(*continuations, start=start), stopping_criteria=stopping)
        assert watch.alarms == [None, word, None] and output[0, -1] != 0
        assert output[1, word + 1] != 0 and (output[1, word + 2 :] == 0).all()
        assert [token.ids for token in seen] == output[:, 1:-1].T.tolist() and seen[
            -1
        ].position == output.shape[1] - 2
        assert np.array_equal(
            np.stack([token.scores for token in seen], 1), watch.scores[:, 1:], equal_nan=True
        )
        alone, start = prompts("it is"), prompts("it is").input_ids.shape[1]
        options = forced(continuations[1], start=start) | {"stopping_criteria": stopping}
        assert tokenizer.decode(network.generate(**alone, **options)[0]) == "<s>it is in the not of"
        assert tokenizer.decode(network.generate(**alone, **options | {"max_new_tokens": 3})[0]).endswith(
            "not"
        )
        assert watch.alarms == [None]
    with pytest.raises(lp.LayerprobeError, match="inside the with block"):
        network.generate(**alone, **options)


def test_it_sees_a_steering_that_is_live():
    network, probe = pair()[0], question_run(pool="last").probe()
    push = torch.linspace(-1, 1, tiny.WIDTH)
    direction = lp.Direction(layer=2, norm_limit=1e9, method="probe", source="a", target="b", vector=push)
    ids = prompts("Is it").input_ids
    expected = probe(states_of(network, ids[0])[:, -1] + push)
    with direction.applied(network), probe.watching(network) as inner:
        network.generate(ids, max_new_tokens=1)
    with probe.watching(network) as outer, direction.applied(network):
        network.generate(ids, max_new_tokens=1)
    assert max(np.abs(watch.scores[:, -1] - expected).max() for watch in (inner, outer)) < 1e-4


def test_what_it_cannot_follow_is_refused_and_leaves_no_hooks():
    (network, tokenizer), probe = pair(), question_run().probe()
    one, several, hooks = prompts("Is it so"), prompts(*PROMPTS), tiny.hooks_on(network)

    def cache():
        return network(one.input_ids[:, :2]).past_key_values

    attempts = {
        "num_beams": lambda: network.generate(**one, num_beams=2),
        "swap their texts": lambda: network.generate(**one, generation_config=GenerationConfig(num_beams=2)),
        "prompt_lookup_num_tokens": lambda: network.generate(**one, prompt_lookup_num_tokens=2),
        "assistant_model": lambda: network.generate(**one, assistant_model=pair("llama")[0]),
        "guidance_scale": lambda: network.generate(**one, guidance_scale=2.0),
        "inputs_embeds": lambda: network.generate(inputs_embeds=torch.ones(1, 2, tiny.WIDTH)),
        "continues a cache": lambda: network.generate(**one, past_key_values=cache()),
        "went by unscored": lambda: network(one.input_ids[:, 2:], past_key_values=cache()),
        "generate_batch": lambda: network.generate_batch([[2, 9]]),
        "Without an attention_mask": lambda: network.generate(several.input_ids, **GREEDY),
        "also ordinary text": lambda: network.generate(**several, **GREEDY, pad_token_id=100),
        "Pad on the right": lambda: network(**several),
        "bos_token": lambda: network.generate(**tokenizer("Is it", return_tensors="pt"), **GREEDY),
    }
    for message, attempt in attempts.items():
        with pytest.raises(lp.LayerprobeError, match=message), probe.watching(network):
            attempt()
    assert tiny.hooks_on(network) == hooks and "generate" not in vars(network)


def test_probes_that_cannot_watch_say_why(few_sentences):
    runs = {
        "both directions": lp.sweep(tiny.model("bert"), questions(), layers=1, folds=1, **QUICK),
        "other turns": lp.sweep(pair(chat=True), questions(), chat=True, layers=1, folds=1, **QUICK),
        "where a word ends": lp.sweep(
            pair(), few_sentences, label="upos", align="mean", layers=1, controls=1, folds=1, **QUICK
        ),
    }
    for message, run in runs.items():
        with pytest.raises(lp.LayerprobeError, match=message), run.probe().watching(pair()[0]):
            pass
    ((whole,),), legend = runs["both directions"].probe().token_scores("Is it so?")
    assert whole[0] == "Is it so?" and "each whole text" in legend


def test_a_model_that_has_changed_is_refused_unless_it_is_meant(caplog):
    probe, tuned = question_run().probe(), copy.deepcopy(pair()[0])
    before = watched(probe, tuned, prompts("Is it"))[1]
    with torch.no_grad():
        tuned.transformer.h[0].mlp.c_fc.weight.mul_(1.5)
    with pytest.raises(lp.LayerprobeError, match="allow_other_model=True"):
        watched(probe, tuned, prompts("Is it"))
    with probe.watching(tuned, allow_other_model=True) as watch:
        tuned.generate(**prompts("Is it"), **GREEDY)
    assert "may not hold" in caplog.text and not np.allclose(watch.scores[0, 2], before[0, 2])
    narrow = tiny.model(head="CausalLM", hidden_size=16)[0]
    with (
        pytest.raises(lp.LayerprobeError, match="depth or width"),
        probe.watching(narrow, allow_other_model=True),
    ):
        pass


def test_the_page_shows_the_running_score(cli, tiny_gpt2, tmp_path):
    text = "Is it <b>true</b>  that the sun is hot?"
    probe = lp.sweep(tiny_gpt2, questions(), layers=2, folds=1, **QUICK).probe()
    (pieces,) = json.loads(
        cli("predict", probe.save(tmp_path / "p.safetensors"), text, "--html", "--json")[1]
    )["texts"]
    so_far = ["".join(piece for piece, _ in pieces[: end + 1]) for end in range(len(pieces))]
    assert so_far[-1] == text and len(pieces) > 10
    offline = probabilities(probe, [start.rstrip() for start in so_far])[:, 1]
    assert np.abs([score for _, score in pieces] - offline).max() < 1e-4
    assert "for the text so far" in (tmp_path / "p.tokens.html").read_text()


def test_the_page_gives_each_word_its_own_score(few_sentences):
    probe = lp.sweep(
        pair(), few_sentences, label="upos", align="mean", layers=2, controls=1, folds=1, **QUICK
    ).probe()
    (pieces,), _ = probe.token_scores("Unbelievable cats sleep", "NOUN")
    expected = [(said.text, said.probabilities["NOUN"]) for said in probe.predict("Unbelievable cats sleep")]
    assert [piece for piece in pieces if piece[1] is not None] == expected


def test_blocks_may_end_in_any_order():
    network, probe = pair()[0], question_run().probe()
    hooks, expected = tiny.hooks_on(network), watched(probe, network, prompts("Is it"))[1]
    first, second = probe.watching(network), probe.watching(network)
    ended, watch = first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    network.generate(**prompts("Is it"), **GREEDY)
    second.__exit__(None, None, None)
    assert np.array_equal(watch.scores, expected, equal_nan=True) and not ended.scores.size
    assert tiny.hooks_on(network) == hooks and "generate" not in vars(network)


def test_each_thread_gets_its_own_scores_and_an_unwatched_one_is_left_alone():
    network, probe = pair()[0], question_run().probe()
    inputs = [prompts(text) for text in PROMPTS]
    expected = [watched(probe, network, own) for own in inputs]
    inside, abreast = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)

    def generate(number):
        if number == 2:
            inside.wait()
            return network.generate(**inputs[2], **GREEDY), expected[2][1]
        with probe.watching(network) as watch:
            inside.wait()
            return network.generate(**inputs[number], **GREEDY), watch.scores

    def keep_abreast(*_):
        abreast.wait()

    with network.transformer.h[0].register_forward_hook(keep_abreast), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(generate, range(3)))
    for (output, scores), (own_output, own_scores) in zip(found, expected, strict=True):
        assert torch.equal(output, own_output) and np.allclose(scores, own_scores, atol=1e-5, equal_nan=True)
    assert "generate" not in vars(network)


def test_a_block_may_leave_its_generate_to_another_thread():
    network, probe = pair()[0], question_run().probe()
    expected = [watched(probe, network, prompts(text))[1] for text in PROMPTS]
    with probe.watching(network) as watch, ThreadPoolExecutor(1) as pool:
        pool.submit(network.generate, **prompts(PROMPTS[0]), **GREEDY).result()
        assert np.allclose(watch.scores, expected[0], equal_nan=True)
        network.generate(**prompts(PROMPTS[1]), **GREEDY)
        pool.submit(network.generate, **prompts(PROMPTS[0]), **GREEDY).result()
        assert np.allclose(watch.scores, expected[1], equal_nan=True)
        stopping = watch.stopping(on="ask", threshold=1 - 1e-12)
        pool.submit(network.generate, **prompts(PROMPTS[2]), **GREEDY, stopping_criteria=stopping).result()
        assert np.allclose(watch.scores, expected[2], equal_nan=True)


def test_a_peft_model_is_watched_with_its_adapter():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["v_proj"])
    adapted = peft.get_peft_model(copy.deepcopy(pair("llama")[0]), config).eval()
    probe = lp.sweep((adapted, pair()[1]), questions(), layers=2, folds=1, **QUICK).probe()
    expected = probabilities(probe, "Is it")
    with probe.watching(adapted) as watch:
        adapted(**prompts("Why would"))
        assert np.abs(watch.scores[:, -1] - probabilities(probe, "Why would")).max() < 1e-4
        adapted.generate(**prompts("Is it"), max_new_tokens=1)
    assert np.abs(watch.scores[:, -1] - expected).max() < 1e-4


def test_a_batch_that_could_not_be_stopped_or_would_continue_its_padding_is_refused():
    network, probe = pair()[0], question_run().probe()
    on_the_right = {name: own.flip(1) for name, own in prompts(*PROMPTS).items()}
    with probe.watching(network) as watch:
        options = {"eos_token_id": None, "stopping_criteria": watch.stopping(on="ask", threshold=1e-9)}
        with pytest.raises(lp.LayerprobeError, match="Without an EOS token"):
            network.generate(**prompts(*PROMPTS), max_new_tokens=5, **options)
        with pytest.raises(lp.LayerprobeError, match="padded on the right"):
            network.generate(**on_the_right, max_new_tokens=5)
        assert not watch.scores.size
        alone = prompts("Is it")
        assert network.generate(**alone, max_new_tokens=5, **options).shape[1] == alone.input_ids.shape[1] + 1


@pytest.mark.parametrize("architecture", ["rwkv"])
def test_left_padding_is_refused_where_the_model_would_read_it(architecture):
    network, probe = pair(architecture)[0], question_run(architecture).probe()
    with pytest.raises(lp.LayerprobeError, match=r"reads the padding.*one prompt at a time"):
        watched(probe, network, prompts(*PROMPTS))
    scores = watched(probe, network, prompts("Is it"), max_new_tokens=1, min_new_tokens=1)[1]
    assert np.abs(scores[:, -1] - probabilities(probe, "Is it")).max() < 1e-4


def test_a_call_that_would_cross_a_switch_of_rotary_frequencies_is_refused():
    size = tiny.WIDTH // pair("llama")[0].config.num_attention_heads // 2
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 10, "factor": 4.0}
    rope |= {"short_factor": [1.0] * size, "long_factor": [8.0] * size}
    network = tiny.model("llama", head="CausalLM", rope_parameters=rope)[0]
    probe = lp.sweep((network, pair()[1]), questions(), layers=2, folds=1, **QUICK).probe()
    once = {"max_new_tokens": 1, "min_new_tokens": 1}
    for inputs, options in ((prompts("Is it"), {"max_new_tokens": 20}), (prompts(*PROMPTS), once)):
        with pytest.raises(lp.LayerprobeError, match="beyond 10 tokens"):
            watched(probe, network, inputs, **options)
    for text in PROMPTS[:2]:
        scores = watched(probe, network, prompts(text), **once)[1]
        assert np.abs(scores[:, -1] - probabilities(probe, text)).max() < 1e-4


@pytest.mark.parametrize("pool", ["last", "mean"])
def test_a_probe_of_rendered_chats_reads_the_template_as_it_did_in_training(pool, tmp_path):
    network, tokenizer = model = pair(chat=True)

    def rendered(text):
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    rows = [row | {"text": rendered(row["text"])} for row in questions()]
    path = (
        lp.sweep(model, rows, layers=2, pool=pool, folds=1, **QUICK)
        .probe()
        .save(tmp_path / "probe.safetensors")
    )
    probe, texts = lp.Probe.load(path, model=model), [rendered("Is it so?"), rendered("No")]
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    scores = watched(probe, network, inputs, max_new_tokens=1, min_new_tokens=1)[1]
    assert np.abs(scores[:, -1] - probabilities(probe, texts)).max() < 1e-4
