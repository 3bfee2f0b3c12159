"""A first run that needs no data."""

from pathlib import Path

import layerprobe as lp
from layerprobe.cli.options import AsJson, Out, Overwrite
from layerprobe.cli.output import say, show_run


def demo(out: Out = Path("layerprobe-demo"), overwrite: Overwrite = False, as_json: AsJson = False) -> None:
    """Sweep, erase and steer gpt2 on the bundled sample."""
    from layerprobe.run.folder import check_destination

    check_destination(out.expanduser(), overwrite)
    say("1/3 Probing gpt2 for part of speech.", "bold")
    run = lp.sweep("gpt2", "sample:", label="upos")
    say("2/3 Erasing it.", "bold")
    lp.erase(run, layers=[2, 6, 10], measure_tokens=700)
    say("3/3 Steering nouns toward verbs.", "bold")
    lp.steer(run, source="NOUN", target="VERB", layers=[6], generations=2, new_tokens=10)
    run.save(out, overwrite=overwrite)
    show_run(run, as_json)
