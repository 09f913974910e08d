"""``python -m airflow_provider_sai.smoke``."""

import argparse
import asyncio
import os
import signal
import sys

from airflow_provider_sai.client.client import SaiClient
from airflow_provider_sai.client.errors import SaiError
from airflow_provider_sai.client.settings import DEFAULT_URL, ConnectionSettings
from airflow_provider_sai.smoke.checks import run_checks
from airflow_provider_sai.smoke.probe import Probe

SIDE_EFFECTS_NOTICE = """\
This sends up to 14 short turns to {url}, billed to the key's account. They tell the agent to change nothing.
It creates 12 sessions, which replaces the key's current session on the computer.
It downloads one system file from the computer over direct control, except on a free plan.
It makes 5 billed judge calls, and records two turns, with screenshots of the computer.
Those two request approval to reply with a word, and this command answers both requests.
A third turn requests an approval. Do not answer it: it must expire, which takes up to 15 minutes."""
RATE_LIMIT_WARNING = (
    "It then repeats a message up to 601 times, which may block the account's messages for an hour."
)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m airflow_provider_sai.smoke",
        description="Check undocumented behaviour of the Sai API. The API key is read from SAI_API_KEY.",
    )
    parser.add_argument(
        "--host", required=True, help=f"the API's base URL, which has no default; Sai is at {DEFAULT_URL}"
    )
    parser.add_argument("--machine-id", help="an idle computer; by default the account's only one")
    parser.add_argument("--use-up-limit", action="store_true", help="also check if replays are rate-limited")
    parser.add_argument("--poll-interval", type=float, default=3, metavar="SECONDS")
    parser.add_argument("--yes", action="store_true", help="do not ask for confirmation")
    args = parser.parse_args(argv)
    if not args.host.strip():
        parser.error("--host is empty")
    if not args.poll_interval > 0:
        parser.error("--poll-interval must be greater than 0")
    if not (api_key := os.environ.get("SAI_API_KEY", "").strip()):
        parser.error("the environment variable SAI_API_KEY is not set")
    try:
        settings = ConnectionSettings.parse(host=args.host, api_key=api_key)
        print(
            SIDE_EFFECTS_NOTICE.format(url=settings.base_url)
            + (f"\n{RATE_LIMIT_WARNING}" if args.use_up_limit else "")
        )
        if not args.yes and not _prompt_for_confirmation():
            sys.exit("Nothing was sent.")
        if not asyncio.run(_report_checks(settings, args)):
            sys.exit("Each BROKEN row contradicts an assumption of the provider. Please report this table.")
    except SaiError as error:
        sys.exit(f"The checks did not complete. {error}")
    except KeyboardInterrupt, asyncio.CancelledError:
        sys.exit("Interrupted.")


def _prompt_for_confirmation() -> bool:
    print("Type yes to continue.", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


async def _report_checks(settings: ConnectionSettings, args: argparse.Namespace) -> bool:
    """Run the checks and print one row for each. Return False if any verdict is BROKEN."""
    if current_task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, current_task.cancel)
    client = SaiClient(lambda: asyncio.sleep(0, settings))
    probe = Probe(client, await _select_machine(client, args.machine_id), args.poll_interval)
    verdicts = []
    _print_row("Question", "Observed", "Verdict")
    try:
        async for result in run_checks(probe, use_up_limit=args.use_up_limit):
            _print_row(result.question, result.observed, result.verdict)
            verdicts.append(result.verdict)
    finally:
        if not_aborted := await probe.abort_all_turns():
            raise SaiError(f"These may still be running. Stop them in the Sai app: {', '.join(not_aborted)}.")
    return "BROKEN" not in verdicts


async def _select_machine(client: SaiClient, requested_id: str | None) -> str:
    machine_ids = [machine.machine_id for machine in await client.list_machines()]
    matching_ids = [
        machine_id for machine_id in machine_ids if requested_id is None or machine_id == requested_id.strip()
    ]
    if len(matching_ids) != 1:
        raise SaiError(
            f"Select one machine with --machine-id. The account has: {', '.join(machine_ids) or 'none'}."
        )
    return matching_ids[0]


def _print_row(question: str, observed: str, verdict: str) -> None:
    print(f"{question:<46}  {observed:<34}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
