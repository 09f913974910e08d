"""``make chaos``: kill Airflow's components at random under load, then audit the turns."""

import argparse
import dataclasses
import json
import math
import shutil
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.chaos.accounts import BUSY_MACHINE_MODES, create_faulty_account
from tests.chaos.audit import Evidence, find_coverage_gaps, find_violations
from tests.chaos.cluster import run_cluster
from tests.chaos.report import print_report
from tests.chaos.runner import ChaosRunner
from tests.chaos.workload import BATCH_SIZE

TERMINATION_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, handle_termination_signal)
    all_passed = True
    for seed in options.seed:
        started_at = time.time()
        print(f"Starting PostgreSQL, Redis, Airflow and the emulator with seed={seed}.")
        try:
            passed = run_seed(options, seed)
        except (RuntimeError, TimeoutError, AssertionError) as error:
            sys.exit(f"The chaos run with seed={seed} was aborted: {error}")
        print(f"\nSeed {seed} {'passed' if passed else 'FAILED'} in {time.time() - started_at:.0f} s.")
        all_passed &= passed
    sys.exit(not all_passed)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument(
        "--tasks", type=parse_positive_int, default=200, help=f"tasks per seed, in batches of {BATCH_SIZE}"
    )
    parser.add_argument(
        "--seed", type=int, nargs="+", default=[1, 2], help="one run per seed; an even seed marks no task"
    )
    parser.add_argument(
        "--minutes", type=parse_positive_int, default=30, help="timeout; unfinished tasks then count as lost"
    )
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="save the logs and emulator records")
    return parser.parse_args()


def parse_positive_int(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def handle_termination_signal(received_signal, _frame):
    # The servers run in separate process sessions, so a second Ctrl-C must not interrupt the cleanup.
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + received_signal)


def run_seed(options, seed):
    """Execute and audit one chaos run. Return True if it has no violations and no coverage gaps."""
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(TemporaryDirectory(prefix="sai-chaos-")))
        accounts = {
            mode: cleanup.enter_context(create_faulty_account(mode, seed)) for mode in BUSY_MACHINE_MODES
        }
        if options.keep:
            cleanup.callback(save_artifacts, root, accounts, options.keep / f"seed-{seed}")
        stack = cleanup.enter_context(run_cluster(root))
        runner = ChaosRunner(stack, accounts, math.ceil(options.tasks / BATCH_SIZE), seed)
        runner.run_workload(timeout=options.minutes * 60)
        evidence = Evidence(
            list(runner.jobs.values()),
            runner.turns,
            stack.database.dump_texts(stack.fernet) | runner.log_collector.dump_texts(),
            runner.rejected_messages,
            stack.list_lock_keys(),
            # A killed worker can leave a temporary file, whose name starts with a dot.
            files={f"file://{path}": path.read_bytes() for path in runner.output_directory.glob("*/[!.]*")},
            kill_counts=runner.killer.kill_counts,
            uses_marks=runner.uses_marks,
        )
        violations = find_violations(evidence)
        print_report(runner, evidence, violations)
    coverage_gaps = find_coverage_gaps(evidence)
    for gap in coverage_gaps:
        print(f"Insufficient coverage: {gap}.")
    return not coverage_gaps and not any(violations.values())


def save_artifacts(root, accounts, output_directory):
    shutil.copytree(root, output_directory, ignore=shutil.ignore_patterns("latest"), dirs_exist_ok=True)
    for account_name, sai in accounts.items():
        for record_type, records in {"turns": sai.turns, "requests": sai.requests}.items():
            lines = [json.dumps(dataclasses.asdict(record), default=str) for record in records]
            (output_directory / f"{account_name}-{record_type}.jsonl").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
