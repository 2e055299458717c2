"""The default fit beside its peers, on small problems with solvers of their own.

Each row is kept under runs/benchmarks/suite, and the tables show all that are there, so a run may be split up.
Peers learn from all snapshots but those of the test and calibration splits. An FNO gets the seconds of our row.
"""

import argparse
import logging
import os
import pkgutil
import time
from importlib import import_module

import torch
from threadpoolctl import threadpool_limits

from benchmarks import suite
from benchmarks.suite.contenders import CONTENDERS, Limits, measured
from benchmarks.suite.problem import Problem
from benchmarks.suite.results import COARSE, OURS, stored, tables

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# The small FNO is tried on sets of up to so many snapshots.
SMALL_SET = 300


def named_problems() -> dict[str, list[Problem]]:
    """The problems of each module of the suite that lists `PROBLEMS`, under its name, and each under its own."""
    names = [module.name for module in pkgutil.iter_modules(suite.__path__) if not module.name.startswith("_")]
    groups = {
        name: found for name in names if (found := getattr(import_module(f"{suite.__name__}.{name}"), "PROBLEMS", []))
    }
    return groups | {problem.name: [problem] for group in groups.values() for problem in group}


def applies(contender: str, problem: Problem, count: int) -> bool:
    """Whether a contender enters a case."""
    return not (contender == COARSE and problem.coarse is None) and not (contender == "small FNO" and count > SMALL_SET)


def run(problem: Problem, count: int, arguments: argparse.Namespace) -> None:
    """Measure and store the chosen contenders on one case."""
    case = problem.name, count
    for contender in CONTENDERS:
        wanted = contender in arguments.contenders and not (arguments.missing and stored(case, contender))
        if not (wanted and applies(contender, problem, count)):
            continue
        ours = stored(case, OURS)
        seconds = arguments.seconds or (ours.seconds if ours else 0.0)
        if "FNO" in contender and not seconds:
            raise SystemExit(
                f"{problem.name} at {count} has no row of ours to time an FNO by. Run it, or pass --seconds."
            )
        trainer = {"max_steps": arguments.max_steps} if arguments.max_steps else {}
        row = measured(contender, problem, count, Limits(seconds, CLOCKS[arguments.clock], trainer))
        row.store()
        error = "failed" if row.error is None else f"{100 * row.error:.3g}%"
        print(f"{problem.name}, {count}, {contender}: {error} in {row.seconds:.1f} s, {row.notes}", flush=True)


def main() -> None:
    """Run what the command line asks for, and print the tables."""
    known = named_problems()
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    parser.add_argument("problems", nargs="+", choices=known, metavar="PROBLEM", help=", ".join(known))
    parser.add_argument("--counts", nargs="+", type=int, help="of snapshots; by default each problem's own")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--missing", action="store_true", help="run only the rows that are not stored")
    parser.add_argument("--table", action="store_true", help="run nothing, and print what is stored")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, help="for each FNO, in place of our row's")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread of a busy machine")
    parser.add_argument("--max_steps", type=int, help="cuts our fit short, to check the runner")
    arguments = parser.parse_args()

    problems = {problem.name: problem for name in arguments.problems for problem in known[name]}
    cases = [(name, count) for name, problem in problems.items() for count in arguments.counts or problem.counts]
    if not arguments.table:
        logging.disable(logging.INFO)
        torch.set_num_threads(arguments.threads)
        with threadpool_limits(arguments.threads):
            for name, count in cases:
                run(problems[name], count, arguments)
    print(f"\n{tables(cases, list(CONTENDERS))}")


if __name__ == "__main__":
    main()
