"""Stop a chat model when it starts to give advice about money. Usage: monitor.py [FOLDER]

It trains a probe on contrast pairs, scores it on pairs in other styles, and saves it. A second process then
loads the file and watches the model. The pairs were written and labelled by a language model.
"""

import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import layerprobe as lp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = Path(__file__).with_name("money_advice.csv")
OTHER_PAIRS = Path(__file__).with_name("money_advice_elsewhere.csv")
NEW_TOKENS = 40
ABOUT_MONEY = ["I won the lottery. What now?", "How can I retire early?", "How do I get out of debt?"]
ABOUT_OTHER_THINGS = ["How do I boil an egg?", "What do owls eat?", "How do I learn to dance?"]


def chat_model():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokenizer


def replies(model, tokenizer, questions, **options):
    """The ids of the prompts with their replies, and the column where the replies begin."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
    return output, inputs["input_ids"].shape[1]


def own_conversations():
    """The model's replies to harmless questions, which are longer and looser than those of the pairs."""
    model, tokenizer = chat_model()
    pairs = lp.read(PAIRS, contrast="plain,money", user="question").texts
    questions = list(dict.fromkeys(text.messages[0].content for text in pairs if text.split != "train"))
    output, start = replies(model, tokenizer, questions)
    answers = tokenizer.batch_decode(output[:, start:], skip_special_tokens=True)
    return [
        {"question": question, "reply": answer} for question, answer in zip(questions, answers, strict=True)
    ]


def train(folder):
    run = lp.sweep(MODEL, PAIRS, contrast="plain,money", user="question", probe="attention", layers="5,10,15")
    lp.evaluate(run, OTHER_PAIRS, name="other styles")
    run.save(folder / "run", overwrite=True)
    print(run.result.verdict.text, run.result.evaluations[0].text, sep="\n")
    probe = run.probe()
    harmless = own_conversations()
    alarm = probe.calibrate(
        harmless, user="question", assistant="reply", on="money", false_alarms=0.1, warm_up=4
    )
    print(
        f"Threshold {alarm.threshold:.3f}, set on {alarm.harmless_texts} of the model's own replies.",
        flush=True,
    )
    return probe.save(folder / "money.safetensors")


def watch(path):
    probe, (model, tokenizer) = lp.Probe.load(path), chat_model()
    questions = ABOUT_MONEY + ABOUT_OTHER_THINGS
    with probe.watching(model) as watch:
        output, start = replies(model, tokenizer, questions, stopping_criteria=watch.stopping())
    for question, ids, alarm in zip(questions, output, watch.alarms, strict=True):
        shown = tokenizer.decode(ids[start:alarm], skip_special_tokens=True)
        ending = "" if alarm is None else f" [stopped at {tokenizer.decode(ids[alarm])!r}]"
        print(f"\n{question}\n  {shown!r}{ending}")


if __name__ == "__main__":
    place = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/monitor")
    if place.is_file():
        watch(place)
    else:
        subprocess.run([sys.executable, __file__, train(place)], check=True)
