"""``python -m airflow_provider_sai.demo``: run the provider without an API key or an Airflow deployment."""

import argparse
import signal
import sys
import time
from functools import partial

from airflow_provider_sai.demo.invoice_run import run_invoices_dag
from airflow_provider_sai.demo.local_airflow import LocalAirflow
from airflow_provider_sai.demo.sandbox import run_sandbox

print_line = partial(print, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m airflow_provider_sai.demo",
        description="Run the invoice Dag in a temporary Airflow, against the Sai emulator.",
    )
    parser.add_argument(
        "--ui", action="store_true", help="keep Airflow running, to trigger the examples in its UI"
    )
    args = parser.parse_args()

    # Each component has its own process session and misses these signals, so exit through the cleanup code.
    for exit_signal in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(exit_signal, lambda signal_number, _: sys.exit(128 + signal_number))

    print_line(
        "Starting Airflow and the Sai emulator. The emulator runs no agent: its responses are scripted."
    )
    try:
        with run_sandbox() as (airflow, api):
            if args.ui:
                serve_ui(airflow)
            else:
                run_invoices_dag(airflow, api, print_line)
    except (RuntimeError, TimeoutError) as error:
        sys.exit(f"The demo failed. {error}")


def serve_ui(airflow: LocalAirflow) -> None:
    print_line(f"\n  Airflow:   {airflow.home.url}/dags")
    print_line(f"  Username:  admin\n  Password:  {airflow.home.passwords['admin']}")
    print_line("\nOpen a Dag and press Trigger. Ctrl-C stops Airflow and deletes its data.")
    while True:
        airflow.raise_if_crashed()
        time.sleep(1)


if __name__ == "__main__":
    main()
