"""The emulator's scripted responses to the example Dags."""

import datetime
import zlib
from typing import Any

from airflow_provider_sai.demo.pdf import build_pdf
from airflow_provider_sai.testing import Ask, SaiEmulator, Step, TurnRecord

MACHINE_IDS = ("m1", "m2", "m3")


def script_examples(sai: SaiEmulator) -> None:
    """Register all scripts. A message uses the first whose ``when`` it contains, or else gets sample data."""
    _script_invoices(sai)
    script_fleet(sai)
    script_month_end(sai)
    script_chaining(sai)
    script_refund(sai)
    script_portals(sai)
    script_sign_in(sai)


def _script_invoices(sai: SaiEmulator) -> None:
    invoices = []
    for number, day, total in (("INV-2207", 3, 1840.0), ("INV-2231", 15, 265.75), ("INV-2260", 28, 920.5)):
        date, path = f"2026-09-{day:02}", rf"C:\Users\sai\Downloads\Acme {number}.pdf"
        sai.add_file(path, build_pdf([f"Acme invoice {number}", f"Date: {date}", f"Total: {total:,.2f}"]))
        invoices.append({"number": number, "date": date, "total": total, "pdf": path})
    sai.script(
        when="Acme portal and download the invoices dated in September 2026",
        times=None,
        duration=5,
        output={"invoices": invoices},
        steps=[
            Step(
                "Open the Acme portal",
                rationale="The invoices are behind the portal's sign-in.",
                code="await machine.browser.newtab('https://billing.acme.example')",
            ),
            Step("Sign in", rationale="The browser has filled in the saved account."),
            Step("Filter the invoices to September 2026", rationale="The list opens on the whole year."),
            Step("Download the three invoices", rationale="There is no second page."),
        ],
    )


def script_fleet(sai: SaiEmulator, duration: float = 8) -> None:
    def build_parcel(turn: TurnRecord) -> dict[str, str]:
        number = turn.inputs["number"]
        return {"number": number, "status": "held" if number.endswith("3") else "delivered"}

    sai.script(when="Look up the parcel", times=None, duration=duration, output=build_parcel)


def script_month_end(sai: SaiEmulator, duration: float = 4) -> None:
    sai.script(when="compare each invoice", times=None, duration=duration, output=_build_statement)
    sai.script(
        when="dispute invoice",
        times=None,
        duration=duration,
        approvals=[Ask("Submit the dispute?", "action", "The vendor is told at once.", after=duration / 2)],
        steps=[Step("Open the invoice"), Step("Fill in the dispute form"), Step("Read the confirmation")],
        output=lambda turn: {
            "case_number": None if turn.answers[-1].response == "no" else f"CASE-{turn.inputs['number']}"
        },
    )


def _build_statement(turn: TurnRecord) -> dict[str, Any]:
    """Return two deterministic invoices. For two of the vendors, the second exceeds its purchase order."""
    vendor, month = turn.inputs["vendor"], datetime.datetime.strptime(turn.inputs["month"], "%B %Y")
    ordered_cents = zlib.crc32(vendor.encode()) % 2000 * 100
    excess_cents = {"Cedar Cloud": 12_000, "Rowan Travel": 4_550}.get(vendor, 0)
    invoices = [
        {
            "number": f"{vendor[:3].upper()}-{month:%y%m}{day:02}",
            "date": f"{month:%Y-%m}-{day:02}",
            "billed_cents": billed_cents,
            "ordered_cents": ordered_cents,
        }
        for day, billed_cents in ((5, ordered_cents), (19, ordered_cents + excess_cents))
    ]
    return {"invoices": invoices}


def script_chaining(sai: SaiEmulator, duration: float = 3) -> None:
    outputs = {
        "Sign in to the Globex": "I am signed in.",
        "past their delivery date": {"account_manager": "the Globex desk", "orders": ["PO-881", "PO-904"]},
        "order PO-881": "12 October",
        "order PO-904": "19 October",
        "Draft an email to the Globex desk": "The email is in Drafts.",
        "File an expense claim": {"claim_number": "EXP-5120"},
        "Export this year's ledger": "/home/sai/Downloads/ledger.csv",
    }
    for when, output in outputs.items():
        sai.script(when=when, times=None, duration=duration, output=output)


def script_portals(sai: SaiEmulator, duration: float = 3) -> None:
    outputs = {
        "supplier portal with the saved account": "I am signed in.",
        "our open orders there": {"numbers": ["PO-1201", "PO-1207"]},
        "Sign out of that portal": "I am signed out.",
    }
    for when, output in outputs.items():
        sai.script(when=when, times=None, duration=duration, output=output)


def script_sign_in(sai: SaiEmulator, duration: float = 3) -> None:
    sai.script(
        when="bank's portal, and read yesterday's closing balance",
        times=None,
        duration=duration,
        blocked="The bank has sent a code to the account holder's phone, and I can't sign in without it.",
        until_screen_is_used=True,
        steps=[Step("Open the bank's portal"), Step("Sign in")],
        output={"account": "Main account", "closing_balance": "48210.55"},
    )


def script_refund(sai: SaiEmulator) -> None:
    approval = Ask(
        "Refund $184.50 for order A-10482",
        type="action",
        description=(
            "Returned on 28 September: a desk lamp ($129.00) and a cable set ($55.50).\n"
            "The money goes to the card that paid, ending in 4417. A refund can't be undone."
        ),
        after=3,
    )
    steps = [Step("Open order A-10482"), Step("Check the returned items"), Step("Fill in the refund form")]
    sai.script(
        when="order A-10482",
        times=None,
        duration=4,
        approvals=[approval],
        steps=steps,
        output={"reference": "RF-77310"},
    )
