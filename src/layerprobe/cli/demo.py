"""A first run that needs no data."""

from pathlib import Path

import layerprobe as lp
from layerprobe.cli.options import AsJson, Out, Overwrite
from layerprobe.cli.output import say, show_run

_DRAWS = 5  # of each control; fewer than the default, to keep the demo under two minutes


def demo(out: Out = Path("layerprobe-demo"), overwrite: Overwrite = False, as_json: AsJson = False) -> None:
    """Sweep, erase and steer gpt2 on the bundled sample."""
    from layerprobe.run.folder import check_destination

    check_destination(out.expanduser(), overwrite)
    say("1/3 Probing gpt2 for part of speech.", "bold")
    run = lp.sweep("gpt2", "sample:", label="upos")
    run.save(out, overwrite=overwrite)  # the later steps add to the folder, and cannot lose the sweep
    say(f"2/3 Erasing and swapping it at layer {run.result.verdict.layer}, the best on dev.", "bold")
    lp.erase(run, layers=run.result.verdict.layer, draws=_DRAWS)
    say("3/3 Steering nouns toward verbs.", "bold")
    lp.steer(
        run,
        source="NOUN",
        target="VERB",
        doses=[-1, 1],
        draws=_DRAWS,
        fit_words=2000,
        generations=2,
        new_tokens=8,
    )
    show_run(run, as_json)
