import json

import pytest
import torch

import layerprobe as lp
from tests import tiny, wired
from tests.internals import Prompt

LOW_PROMPTS = [f"w1 w{n}" for n in range(0, 40, 2)]


def steered(label, **options):
    run = lp.sweep(wired.network(), wired.sentences(), label=label, l2=0.01, folds=1)
    return lp.steer(run, source="lo", target="hi", generations=2, new_tokens=3, **options)


def log_probability(network, tokenizer, prompt, continuation):
    start, ids = ([2, *tokenizer(text).input_ids] for text in (prompt, prompt + continuation))
    output = network(torch.tensor([ids[:-1]])).logits[0].log_softmax(1)
    return sum(output[position - 1, ids[position]].item() for position in range(len(start), len(ids)))


def test_dose_1_carries_a_prompt_across_the_gap_and_random_directions_do_not():
    run = steered("read", layers="0,2", prompts=LOW_PROMPTS, readout=(" w3", " w150"))
    assert [(entry.layers, entry.direction) for entry in run.result.steering] == [
        ([layer], kind) for layer in (0, 2) for kind in ("probe", "mean_difference")
    ]
    for entry in run.result.steering:
        by_dose = {dose.dose: dose for dose in entry.doses}
        assert entry.beats_random and entry.positions == "last" and by_dose[0].effect.value == 0
        assert by_dose[1].effect.value == pytest.approx(-2 * entry.base, rel=0.15)
        assert by_dose[-1].effect.value < 0 and by_dose[1].wrong_way == 0
        assert abs(by_dose[1].random_effect.value) < 0.25 * by_dose[1].effect.value
        assert by_dose[1].loss_increase.low > 0
        assert all(int(token[1:]) >= 100 for token, _ in entry.rising)
    assert run.direction(0, source="lo", target="hi").vector[0] == pytest.approx(2, abs=0.01)
    assert run.result.verdict.causal == "untested"


def test_without_prompts_or_readout_it_uses_held_out_examples():
    read, idle = (steered(label, layers=1).result.steering for label in ("read", "idle"))
    assert all(entry.beats_random and "what follows hi" in entry.measure for entry in read)
    assert not any(entry.beats_random for entry in idle if entry.direction == "probe")


def test_too_few_prompts_are_not_judged():
    (entry, _) = steered("read", prompts=LOW_PROMPTS[:3], readout=(" w3", " w150")).result.steering
    assert not entry.beats_random and entry.doses[-1].effect.low is None and "cannot be judged" in entry.text


def test_a_multi_token_readout_over_a_band_matches_plain_forward_passes():
    network, _ = pair = tiny.model(head="CausalLM")
    prompts, readout = ["The dog", "My old friend"], (" is unbelievable", " are")
    run = lp.sweep(pair, lp.sample(), label="Number", layers="1,2", l2=0.1, folds=1)
    lp.steer(
        run,
        source="Sing",
        target="Plur",
        band="1-2",
        positions="all",
        prompts=prompts,
        readout=readout,
        doses=3,
    )
    entry = run.result.steering[-1]

    def gap():
        return (
            sum(
                log_probability(*pair, p, readout[1]) - log_probability(*pair, p, readout[0]) for p in prompts
            )
            / 2
        )

    assert entry.layers == [1, 2] and entry.base == pytest.approx(gap(), abs=1e-3)
    first, second = (run.direction(layer, source="Sing", target="Plur") for layer in (1, 2))
    with first.applied(network, dose=3), second.applied(network, dose=3):
        assert entry.base + entry.doses[-1].effect.value == pytest.approx(gap(), abs=1e-3)


def test_conversations_with_their_own_readouts(tmp_path):
    pair = tiny.model(head="CausalLM", chat=True)
    rows = [(text.text, "question" if "?" in text.text else "statement") for text in lp.sample().texts]
    run = lp.sweep(pair, rows, chat=True, pool="last", layers=1, untrained=False, folds=1)
    path = tmp_path / "prompts.jsonl"
    lines = [
        {"messages": [{"role": "user", "content": "Is it?"}], "readout": ["No", "Yes"]},
        {
            "messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "I"}],
            "readout": [" do", " am"],
        },
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    entry = lp.steer(run, source="statement", target="question", prompts=path).result.steering[-1]
    rendered = ["<turn>user\nIs it?<end>\n<turn>assistant\n", "<turn>user\nGo<end>\n<turn>assistant\nI"]
    gaps = [
        log_probability(*pair, text, line["readout"][1]) - log_probability(*pair, text, line["readout"][0])
        for text, line in zip(rendered, lines, strict=True)
    ]
    assert entry.positions == "turn" and entry.base == pytest.approx(sum(gaps) / 2, abs=1e-3)
    assert entry.doses[-1].effect.value != 0 and len(entry.generations) == 10

    path.write_text(json.dumps(lines[0]) + '\n{"prompt": "Hello"}\n')
    with pytest.raises(lp.LayerprobeError, match="line 2 has no readout"):
        lp.steer(run, source="statement", target="question", prompts=path)
    path.write_text('{"messages": [{"role": "robot", "content": "Hi"}]}\n')
    with pytest.raises(lp.LayerprobeError, match=r"line 1.*unknown role 'robot'"):
        lp.steer(run, source="statement", target="question", prompts=path)


def test_a_masked_model_cannot_be_steered():
    run = lp.sweep(
        tiny.model("bert", head="MaskedLM"), lp.sample(), label="Number", layers=1, l2=0.1, folds=1
    )
    with pytest.raises(lp.LayerprobeError, match="Use erase"):
        lp.steer(run, source="Sing", target="Plur")


def test_each_entry_keeps_its_own_direction_and_a_replaced_one_leaves_no_generations():
    quick = {"source": "lo", "target": "hi", "layers": 1, "doses": 1, "draws": 2}
    run = steered("read", layers=1, doses=1, draws=2)
    lp.steer(run, **quick, generations=0, prompts=LOW_PROMPTS)
    assert run.direction(1, source="lo", target="hi").positions == "last"  # other prompts, the same direction
    lp.steer(run, **quick, generations=0, positions="all")
    with pytest.raises(lp.LayerprobeError, match="several directions"):
        run.direction(1, source="lo", target="hi")
    for entry in run.result.steering:
        found = run.direction(id=entry.id)
        assert (found.positions, found.method) == (entry.positions, entry.direction)
    lp.steer(run, **quick, generations=0)
    assert not any(path.startswith("generations") for path in run.outcome.files)


def test_the_positions_of_a_continued_prompt():
    expected = {"all": [0, 1, 2, 3], "prompt": [0, 1, 2], "last": [2], "generated": [2, 3], "turn": [1]}
    assert {name: Prompt("", [7, 8, 9], [1]).edited(name, 4) for name in expected} == expected


@pytest.fixture(scope="module")
def first_entry():
    """Steers one small run, and returns the entry that is new."""
    pair = tiny.model(head="CausalLM", chat=True)
    rows = [(text.text, "long" if len(text.text) > 60 else "short") for text in lp.sample().texts[:100]]
    run = lp.sweep(pair, rows, layers=1, l2=0.1, untrained=False, folds=1)
    quick = {"source": "short", "target": "long", "doses": 1, "draws": 2, "new_tokens": 1, "fit_words": 300}
    return pair, lambda **options: lp.steer(run, **quick, **options).result.steering[-1]


def test_prompts_are_read_as_any_other_data(first_entry, tmp_path, caplog):
    _, steer = first_entry
    prompts, readout = ["The dog, I think,", "The café"], (" is", " are")
    expected = steer(prompts=prompts, readout=readout)
    path = tmp_path / "prompts.csv"
    path.write_text(f"n;start\n1;{prompts[0]}\nn;start\n2;{prompts[1]}\n", encoding="cp1252")
    with pytest.raises(lp.LayerprobeError, match="encoding"):
        steer(prompts=path, readout=readout)
    found = steer(prompts=path, readout=readout, encoding="cp1252", text="start")
    assert (found.base, found.prompts) == (expected.base, 2) and "1 (repeated header rows)" in caplog.text
    with pytest.raises(lp.LayerprobeError, match="row 2: the text is missing or empty"):
        steer(prompts=[prompts[0], ""], readout=readout)


def test_texts_and_conversations_can_share_a_list(first_entry):
    chat = [{"role": "user", "content": "Is it?"}]
    entry = first_entry[1](prompts=["The dog", chat, {"prompt": "A cat", "text": "not this"}])
    assert [text.prompt for text in entry.generations[:3]] == ["The dog", "Is it?", "A cat"]


def test_a_readout_follows_its_prompt_as_a_model_would_write_it(first_entry):
    pair, steer = first_entry

    def gap(prompt, source, target):
        return pytest.approx(
            log_probability(*pair, prompt, target) - log_probability(*pair, prompt, source), abs=1e-3
        )

    with pytest.raises(lp.LayerprobeError, match=r"no leading space.*The dogis.*spacing"):
        steer(prompts=["The dog"], readout=("is", "are"))
    assert steer(prompts=["The dog"], readout=("is", "are"), spacing="tidy").base == gap(
        "The dog", " is", " are"
    )
    assert steer(prompts=["The cat "], readout=("is", "are")).base == gap("The cat", " is", " are")
    assert steer(prompts=["Well?\n"], readout=("No", "Yes")).base == gap("Well?\n", "No", "Yes")


def test_copies_of_one_prompt_are_not_judged():
    (entry, _) = steered("read", prompts=LOW_PROMPTS[:2] * 10, readout=(" w3", " w150")).result.steering
    assert not entry.beats_random and "cannot be judged" in entry.text


def test_a_model_that_reads_its_padding_generates_from_each_prompt_alone(few_sentences):
    run = lp.sweep(
        tiny.model("rwkv", head="CausalLM"), few_sentences, label="Number", layers=1, untrained=False, folds=1
    )

    def first_text(*prompts):
        options = {"doses": 1, "draws": 2, "new_tokens": 6, "readout": (" is", " are")}
        lp.steer(run, source="Sing", target="Plur", prompts=prompts, **options)
        return run.result.steering[-1].generations[0].text

    assert first_text("The dog") == first_text(
        "The dog", "A much longer prompt stands beside it in the batch"
    )
