"""Serialize turns, trajectories, events, sessions and uploads to the API's JSON."""

from datetime import UTC, datetime
from typing import Any

from ..records import Upload
from ..state.machine import Session
from ..state.results import Result
from ..state.turn import Turn
from .http_types import PATH_PREFIX, omit_none

MAX_LISTED_STEPS = 500
_NO_RESULT = Result()


def serialize_turn(turn: Turn, now: float) -> dict[str, Any]:
    result = turn.get_final_result(now) or _NO_RESULT
    body = {
        "turnId": turn.id,
        "sessionId": None if turn.started_at is None else turn.session_id,
        "machineId": turn.machine_id,
        "status": turn.get_status(now),
        "output": result.output,
        "reason_code": result.reason_code,
        "usage": None
        if turn.ended_at is None
        else _build_token_counts(turn.model_call_count, turn.output_tokens),
        "recordTrajectory": turn.message.records_trajectory,
        "trajectory": _build_trajectory_link(turn),
    }
    if result.reason_code:
        body |= omit_none({"raw_answer": result.raw_answer, "error_code": result.error_code})
    if turn.message.is_structured:
        body["evidence"] = list(result.evidence)
        body["template"] = turn.message.body["message"]
        body["inputs"] = turn.message.options.get("inputs", {})
        if result.output_errors:
            body["output_errors"] = list(result.output_errors)
    return body


def has_final_screenshot(turn: Turn) -> bool:
    return turn.message.records_trajectory and turn.started_at is not None and turn.ended_at is not None


def serialize_trajectory(turn: Turn) -> dict[str, Any]:
    link = _build_trajectory_link(turn)
    steps = []
    for index, (timestamp, step) in enumerate(
        turn.steps[:MAX_LISTED_STEPS] if turn.message.records_trajectory else ()
    ):
        text_fields = {
            "title": step.title,
            "rationale": step.rationale,
            "code": step.code,
            "error": step.error,
        }
        screenshot = f"{link['url']}/screenshots/{index}" if step.screenshot else None
        steps.append(
            {
                "index": index,
                "timestamp": _format_timestamp(timestamp),
                **omit_none(text_fields),
                "screenshot": screenshot,
            }
        )
    if has_final_screenshot(turn) and (index := len(steps)) < MAX_LISTED_STEPS:
        screenshot = f"{link['url']}/screenshots/{index}"
        steps.append(
            {
                "index": index,
                "final": True,
                "timestamp": _format_timestamp(turn.updated_at),
                "screenshot": screenshot,
            }
        )
    return {"turnId": turn.id, "trajectory": link, "steps": steps}


def serialize_events(session: Session, since: str) -> dict[str, Any]:
    turn = session.latest_turn
    if turn is None:
        return {"sessionId": session.id, "status": "idle", "events": [], "text": "", "cursor": "start:0"}
    cursor_turn, _, position = since.rpartition(":")
    start_index = int(position) if cursor_turn == turn.id and position.isdecimal() else 0
    model = session.model or "auto"
    return omit_none(
        {
            "sessionId": session.id,
            "status": _get_session_status(turn),
            "events": turn.events[start_index:],
            "text": turn.result.text if turn.result and turn.result.has_final_response else "",
            "cursor": f"{turn.id}:{len(turn.events)}",
            "approval": turn.pending_approval.to_json() if turn.pending_approval else None,
            "usage": _build_usage(turn.model_call_count, turn.output_tokens, model),
            "sessionUsage": _build_usage(
                session.previous_model_call_count + turn.model_call_count,
                session.previous_output_tokens + turn.output_tokens,
                model,
            ),
        }
    )


def serialize_session(session: Session, updated_at: float) -> dict[str, Any]:
    return omit_none(
        {
            "sessionId": session.id,
            "title": session.turns[0].message.text[:60] if session.turns else None,
            "updatedAt": int(updated_at * 1000),
            "active": session.active,
        }
    )


def serialize_upload(upload: Upload) -> dict[str, Any]:
    return {
        "path": upload.path,
        "name": upload.path.rpartition("/")[2],
        "mime": upload.mime,
        "size": upload.size,
        "fileId": upload.file_id,
    }


def _get_session_status(turn: Turn) -> str:
    if turn.result is None:
        return "needs_approval" if turn.pending_approval else "running"
    return "idle" if turn.result.has_final_response or turn.result.reason_code == "aborted" else "error"


def _build_trajectory_link(turn: Turn) -> dict[str, Any]:
    is_recorded = (turn.message.records_trajectory and bool(turn.steps)) or has_final_screenshot(turn)
    return {"recorded": is_recorded, "url": f"{PATH_PREFIX}turns/{turn.id}/trajectory"}


def _build_token_counts(call_count: int, output_tokens: int) -> dict[str, int]:
    return {"inputTokens": 4_600 * call_count, "outputTokens": output_tokens}


def _build_usage(call_count: int, output_tokens: int, model: str) -> dict[str, Any] | None:
    if not call_count:
        return None
    totals = _build_token_counts(call_count, output_tokens) | {
        "cacheReadTokens": 3_000 * (call_count - 1),
        "cacheWriteTokens": 3_000,
    }
    usage = {**totals, "costUsd": round(0.0125 * call_count, 4), "modelCalls": call_count}
    return {**usage, "byModel": {model: usage}}


def _format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
