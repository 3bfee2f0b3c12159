"""The command that writes a probe or a direction as a file of its own."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import layerprobe as lp
from layerprobe.cli.options import AsJson, Overwrite, RunArgument, SameData, SameModel
from layerprobe.cli.output import show_json, show_line
from layerprobe.cli.reuse import Head, Layer, Offset, layer_or_key

if TYPE_CHECKING:
    from layerprobe.results.alarm import Alarm, Moment

_ALARM, _DIRECTION = "A probe's alarm", "A steering direction"


def _option(metavar: str, help: str, panel: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel)


def export(
    run: RunArgument,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="A .safetensors file for a probe, or a .gguf file for a direction."
        ),
    ],
    layer: Layer = None,
    head: Head = None,
    offset: Offset = 0,
    alarm_on: Annotated[
        str | None, _option("CLASS", "The class that raises it: the sweep's, or true, 1 or yes.", _ALARM)
    ] = None,
    false_alarms: Annotated[
        float | None, _option("X", "Share of harmless texts that may: 0.01.", _ALARM)
    ] = None,
    warm_up: Annotated[
        int | None, _option("N", "First tokens of a text, which cannot raise it.", _ALARM)
    ] = None,
    at: Annotated[
        str | None, _option("token|end", "When it is raised: at any token, if that catches enough.", _ALARM)
    ] = None,
    min_recall: Annotated[
        float | None, _option("X", "Share of its class that it must catch on dev: 0.2.", _ALARM)
    ] = None,
    source: Annotated[str | None, _option("CLASS", "The class that it pushes away from.", _DIRECTION)] = None,
    target: Annotated[str | None, _option("CLASS", "The class that it pushes toward.", _DIRECTION)] = None,
    direction: Annotated[str | None, _option("mean_difference|probe", "Its kind.", _DIRECTION)] = None,
    id: Annotated[str | None, _option("ID", "Its id in results.json.", _DIRECTION)] = None,
    dose: Annotated[float | None, _option("X", "What to multiply it by: 1.", _DIRECTION)] = None,
    model: SameModel = None,
    data: SameData = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a probe as one file, or a steering direction for llama.cpp."""
    path = lp.export(
        run,
        out,
        layer=layer_or_key(layer),
        head=head,
        offset=offset,
        alarm_on=alarm_on,
        false_alarms=false_alarms,
        warm_up=warm_up,
        at=cast("Moment | None", at),
        min_recall=min_recall,
        model=model,
        data=data,
        source=source,
        target=target,
        direction=direction,
        id=id,
        dose=dose,
        overwrite=overwrite,
    )
    alarm = lp.Probe.load(path).alarm if path.suffix.lower() == ".safetensors" else None
    if as_json:
        show_json({"file": str(path), "alarm": alarm})
        return
    if alarm:
        show_line(_described(alarm))
    show_line(f"Wrote {path}")


def _described(alarm: "Alarm") -> str:
    from layerprobe.report.wording import with_interval

    moment = "at any token where" if alarm.at == "token" else "at the end of a text, if"
    sentences = [
        f"The alarm is raised {moment} the probability of {alarm.on} exceeds {alarm.threshold:.6g}, which allows "
        f"{100 * alarm.false_alarms:g}% false alarms by {alarm.harmless_texts:,} harmless dev texts."
    ]
    if alarm.test_false_alarms:
        sentences.append(f"On test, its false-alarm rate is {with_interval(alarm.test_false_alarms)}.")
    if alarm.test_recall:
        sentences.append(f"Its recall is {with_interval(alarm.test_recall)}.")
    return " ".join(sentences)
