"""Print one table of false claims, missed effects and coverage. Exit with 1 if a promise is broken."""

import argparse
import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.calibration.suite import WORLDS, start_worker, studies_in
from benchmarks.calibration.tally import Tally, table
from benchmarks.timing import cold_store, timed


def main() -> int:
    options = _options()
    numbers = range(options.first_seed, options.first_seed + options.studies)
    tallies, failed = [], []
    with cold_store(), ProcessPoolExecutor(options.jobs, get_context("spawn"), start_worker) as pool:
        jobs = {name: pool.submit(timed, studies_in, name, numbers) for name in options.world}
        for name, job in jobs.items():
            try:
                seconds, studies = job.result()
            except Exception:  # the other worlds' studies are still worth printing
                logging.exception("%s could not be studied", name)
                failed.append(name)
                continue
            tallies.append(Tally(WORLDS[name], studies))
            print(f"{name}: {seconds / len(studies):.2f} s a study", file=sys.stderr, flush=True)
    print(table(tallies))
    failed += [tally.world.name for tally in tallies if not tally.holds]
    print(f"{options.studies} studies a world. Failed: {', '.join(failed) or 'none'}.", file=sys.stderr)
    return 1 if failed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--studies", type=int, default=200, help="Studies in each world.")
    parser.add_argument("--first-seed", type=int, default=0, help="Develop on 1000 and up; confirm on 0.")
    parser.add_argument(
        "--world", nargs="+", action="extend", choices=WORLDS, metavar="NAME", help="Any of: %(choices)s."
    )
    parser.add_argument("--jobs", type=int, default=2, help="Processes, each on one core.")
    options = parser.parse_args()
    if min(options.studies, options.jobs) < 1:
        parser.error("--studies and --jobs must be at least 1.")
    options.world = list(dict.fromkeys(options.world or WORLDS))
    return options


if __name__ == "__main__":
    sys.exit(main())
