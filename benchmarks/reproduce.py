"""Rerun the experiments of both papers, and write a report with a verdict on each claim.

    python benchmarks/reproduce.py --data DIRECTORY --jobs 2
    python benchmarks/reproduce.py --quick

Each finished run is appended to a CSV file under --out, and is not repeated. The report and the
figures depend only on those files.
"""

import argparse
from pathlib import Path

from reproduction import ensembles, searches, training
from reproduction.plan import Plan
from reproduction.report import write_report
from reproduction.samples import SLUMP_FILE

EXPERIMENTS = {
    "hybrid": training.run_hybrid,
    "operators": training.run_operators,
    "weak": ensembles.run_weak,
    "paper": ensembles.run_paper,
    "tuned": ensembles.run_tuned,
    "search": searches.run_search,
}


def parse_arguments() -> tuple[Plan, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--runs", type=int, help="seeds; default 50, and expensive cases use a fraction of them")
    add("--quick", action="store_true", help="one run on small budgets: a check, not a result")
    add("--jobs", type=int, default=1, help="processes; -1 uses all cores")
    add("--only", nargs="*", choices=EXPERIMENTS, help="with no names, only the report is made")
    add("--data", type=Path, help=f"contains {SLUMP_FILE}, and tables as regression/*.csv")
    add("--out", type=Path, help="default: build/reproduction, or build/reproduction-quick")
    arguments = parser.parse_args()
    if arguments.runs is not None and arguments.runs < 1:
        parser.error(f"--runs must be at least 1; got {arguments.runs}.")
    if arguments.jobs == 0:
        parser.error("--jobs must be a positive number, or -1 for all cores; got 0.")
    if arguments.data is not None and not (arguments.data / SLUMP_FILE).is_file():
        parser.error(
            f"--data must be a directory that contains {SLUMP_FILE}; got {arguments.data}."
        )
    output_directory = arguments.out or Path(
        "build", "reproduction-quick" if arguments.quick else "reproduction"
    )
    plan = Plan(
        arguments.runs or (1 if arguments.quick else 50),
        arguments.quick,
        arguments.jobs,
        arguments.data,
        output_directory,
    )
    return plan, list(EXPERIMENTS) if arguments.only is None else arguments.only


def main() -> None:
    plan, names = parse_arguments()
    if plan.data is None and names:
        print("Without --data, Concrete Slump and the regression tables are left out.")
    for name in names:
        EXPERIMENTS[name](plan)
    print(write_report(plan.output_directory))
    print(f"\nThe report, the figures and the raw results are in {plan.output_directory}.")


if __name__ == "__main__":
    main()
