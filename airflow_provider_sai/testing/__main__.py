"""``python -m airflow_provider_sai.testing``: serve the emulator until it is interrupted."""

import argparse
import json
import shlex
import signal
import threading
from contextlib import suppress
from dataclasses import fields

from .emulator.sai_emulator import SaiEmulator
from .emulator.settings import USER_ID, Readings


def _build_parser() -> argparse.ArgumentParser:
    defaults = Readings()
    parser = argparse.ArgumentParser(
        prog="python -m airflow_provider_sai.testing",
        description="Serve an emulator of the Sai API on 127.0.0.1. It runs no agent.",
    )
    add_argument = parser.add_argument
    add_argument("--port", type=int, default=0, help="default: any free port")
    add_argument(
        "--machines",
        nargs="+",
        metavar="ID",
        help="computer ids, separated by commas or spaces (default: m1)",
    )
    add_argument("--plan", choices=("paid", "free"), default="paid")
    add_argument("--api-key", default="sapi_emulator", help="the accepted API key (default: %(default)s)")
    add_argument("--latency", type=float, default=0.0, metavar="SECONDS", help="delay of each response")
    add_argument("--turn-duration", type=float, default=0.2, metavar="SECONDS", help="default: %(default)s")
    add_argument("--certfile", help="serve HTTPS with this certificate")
    add_argument("--keyfile", help="private key of --certfile")
    add_argument(
        "--rate-limits",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="enforce the plan's rate limits",
    )
    add_argument = parser.add_argument_group(
        "behaviour that Sai's documentation does not specify"
    ).add_argument
    add_argument("--busy-machine", choices=("wait", "conflict"), default=defaults.busy_machine)
    add_argument("--replaced-session", choices=("open", "closed"), default=defaults.replaced_session)
    add_argument(
        "--refused-messages-count",
        action=argparse.BooleanOptionalAction,
        default=defaults.refused_messages_count,
    )
    add_argument("--has-live-url", action=argparse.BooleanOptionalAction, default=defaults.has_live_url)
    add_argument("--schema-limit", type=int, choices=(32_000, 32_768), default=defaults.schema_limit)
    add_argument("--updated-at", choices=("events", "restless", "still"), default=defaults.updated_at)
    add_argument("--expired-approval", choices=("goes_on", "ends"), default=defaults.expired_approval)
    add_argument("--unrecorded-turns", choices=("judged", "rejected"), default=defaults.unrecorded_turns)
    return parser


def main() -> None:
    parser = _build_parser()
    args = parser.parse_args()
    if bool(args.certfile) != bool(args.keyfile):
        parser.error("--certfile and --keyfile must be passed together")
    machine_ids = " ".join(args.machines or ()).replace(",", " ").split()
    machine_ids = machine_ids or [f"free-{USER_ID}" if args.plan == "free" else "m1"]
    try:
        sai = SaiEmulator(
            machine_ids,
            plan=args.plan,
            api_key=args.api_key,
            readings=Readings(**{field.name: getattr(args, field.name) for field in fields(Readings)}),
            latency=args.latency,
            port=args.port,
            tls=(args.certfile, args.keyfile) if args.certfile else None,
            turn_duration=args.turn_duration,
            rate_limits=args.rate_limits,
            keep_requests=0,
        ).start()
    except (OSError, OverflowError, ValueError) as error:
        parser.error(f"cannot start{f' with --certfile {args.certfile}' if args.certfile else ''}: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), sai:
        print(
            f"Sai emulator at {sai.url}",
            "It runs no agent: turns return sample data.",
            f"Computers: {', '.join(machine_ids)}",
            f"export AIRFLOW_CONN_SAI_DEFAULT={shlex.quote(json.dumps(sai.connection()))}",
            sep="\n",
            flush=True,
        )
        threading.Event().wait()


if __name__ == "__main__":
    main()
