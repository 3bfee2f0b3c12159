"""Runs in the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from layerprobe.report import sites, slices, tables, wording
from layerprobe.report.terminal.layout import lines, only, plain, spaced, table
from layerprobe.report.terminal.patching import patching_summary
from layerprobe.results.comparison import Comparison
from layerprobe.results.layers import Evaluation
from layerprobe.results.result import Result

_ROOMY_NAME = 12  # characters; a longer name leaves room for one interval only
_MOST_POSITIONS = 9
_MOST_SLICES = 20
_MOST_COLUMNS = 7


def summary(result: Result, *, full: bool = False) -> RenderableType:
    """The finding and one table, with the rows of --by. `full` adds every other table."""
    if result.patching:
        return patching_summary(result, full)
    metric, counts = wording.METRICS[result.metric], result.data.counts
    rows = f"{counts.train:,} train, {counts.dev:,} dev and {counts.test:,} test rows"
    if result.method.folds:
        rows = f"{result.method.folds} folds"
    about = f"\n{result.data.name}: {rows}; {sites.extent(result)}"
    by_position = _position_table(result)
    parts: list[RenderableType | None] = [
        plain(wording.title(result), "bold") + plain(about, "not bold"),
        _finding(result),
        by_position or _site_table(result),
        *_slice_tables(result, full),
    ]
    if full:
        parts += [
            _site_table(result) if by_position else None,
            *(table(rows, chosen=sites.judged_row(result)) for rows in tables.further_measures(result)),
            table(tables.baselines(result), {metric} if result.method.study == "sweep" else ()),
            table(tables.leads(result), {"Difference"}),
            table(tables.verdict_measures(result), {"Value"}),
            table(tables.folds(result)),
            *(
                Group(
                    table(tables.sparse(result, entry), {metric}), plain(f"Sparse probes at {where}.", "dim")
                )
                for entry, where in sites.sparse_sites(result)
            ),
            table(tables.capacity(result), {"Selectivity"}),
            lines([*wording.peak_lines(result), result.no_selectivity_reason]),
        ]
    return spaced(*parts)


def evaluation_table(result: Result, evaluation: Evaluation) -> RenderableType:
    """The run's probes on another set, by site."""
    rows, chosen = tables.evaluation(result, evaluation), sites.name(result, result.verdict.place)
    name, *measures = rows[0]
    sparse = [heading for heading in measures if heading.startswith("k = ")]
    dense = [heading for heading in measures if heading not in sparse]
    key = f"* Chosen on the original dev set. 95% intervals. {_shortlist_note(result)}"
    return spaced(
        plain(f"{evaluation.name}: {wording.counted(evaluation.rows, 'row')}", "bold"),
        Group(
            table(only(rows, [name, *dense]), {wording.METRICS[result.metric]}, chosen),
            plain(key.strip(), "dim"),
        ),
        *(
            table(only(rows, [name, *sparse[start : start + _MOST_COLUMNS]]), chosen=chosen)
            for start in range(0, len(sparse), _MOST_COLUMNS)
        ),
        plain(evaluation.text),
    )


def comparison_table(comparison: Comparison) -> RenderableType:
    """Each run's peak with its ties and verdict, the paired differences, and any failed cells."""
    rows = tables.peaks(comparison)
    too_wide = ("Margin", "Tied with", "Higher on test")
    columns = [name for name in (rows[0] if rows else ()) if name not in too_wide and "selective" not in name]
    return spaced(
        table(only(rows, columns)),
        lines(
            f"{run.name}: {wording.peak_lines(run.result)[0]}"
            for run in comparison.runs
            if run.result.peaks.score.tied_sites or run.result.peaks.score.higher_sites
        ),
        table(tables.differences(comparison), {"First minus second"}),
        lines(f"Failed: {name}: {cause}" for name, cause in comparison.failures.items()),
    )


def _finding(result: Result) -> RenderableType:
    answers = [
        Text.assemble(f"{question} ", (answer, "bold")) for question, answer, _ in wording.answers(result)
    ]
    further = [*result.findings.values(), result.capacity.text if result.capacity else None]
    if not result.method.probe_saved:
        further.append(wording.PROBE_NOT_SAVED)
    return spaced(Text("   ").join(answers), plain(result.verdict.text), lines(further))


def _site_table(result: Result) -> RenderableType:
    rows, noun = tables.layers(result), sites.noun(result)
    intervals = {"Selectivity" if "Selectivity" in rows[0] else "Margin"}
    is_roomy = all(len(name) <= _ROOMY_NAME for name, _ in sites.named_rows(result))
    if is_roomy and "Converged" not in rows[0] and "Dev" not in rows[0]:
        intervals.add(wording.METRICS[result.metric])
    star = (
        f"Each fold at the {noun} that is best on its own dev rows"
        if result.cross_validation
        else "Best on dev"
    )
    best = wording.best_baseline_name(result)
    key = f"* {star}. 95% intervals. Margin: lead over {best}. {_shortlist_note(result)}"
    return Group(
        table(rows, intervals, sites.judged_row(result)), plain(key.strip(), "dim"), *_higher_sites(result)
    )


def _position_table(result: Result) -> RenderableType | None:
    """Layer by position, where that holds every site and fits."""
    count = len(sites.offsets(result))
    if not 1 < count <= _MOST_POSITIONS or len(result.layers) != count * len(sites.layer_numbers(result)):
        return None
    place = result.verdict.place
    column = 1 + sites.offsets(result).index(place.offset)
    scores = table(tables.positions(result), chosen=str(place.layer), star_column=column)
    key = f"{wording.METRICS[result.metric]} on test. Word 0 is the row's own. * Best on dev: {place.label}."
    return Group(scores, plain(key, "dim"), *_higher_sites(result))


def _higher_sites(result: Result) -> list[Text]:
    places = sites.higher_on_test(result)
    return [plain(f"Reliably higher on test: {wording.sites_phrase(places)}.", "dim")] if places else []


def _shortlist_note(result: Result) -> str:
    if not sites.is_shortlisted(result):
        return ""
    return f"These are the best {len(sites.listed(result))} of {len(result.layers):,} {sites.noun(result)}s on dev."


def _slice_tables(result: Result, full: bool) -> list[RenderableType]:
    _, where = sites.judged_with(result, "slices")
    drawn: list[RenderableType] = []
    for parts in slices.by_column(result).values():
        shown = parts if full else slices.at_most(parts, _MOST_SLICES)
        key = f"At {where}."
        if len(shown) < len(parts):
            key += f" These are {len(shown)} of {len(parts):,} values."
        rows = tables.slices(result, shown)
        drawn.append(Group(table(rows, {wording.METRICS[result.metric]}), plain(key, "dim")))
    return drawn
