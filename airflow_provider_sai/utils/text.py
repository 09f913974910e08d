"""Format untrusted text, such as the agent's, for logs, Markdown and file names."""

import hashlib
import re

# Control characters, and invisible characters that reorder or hide text.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]"
)


def escape_control_characters(text: str) -> str:
    """Replace invisible characters, such as terminal escapes, with their escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def format_log_line(text: object, max_length: int = 1000) -> str:
    """
    Return one line without terminal escapes or Airflow's log group markers.

    Redact ``text`` first, because a truncated secret no longer matches.
    """
    line = escape_control_characters(" ".join(str(text).split()))
    line = re.sub(r"::(?=(end)?group::)", ": :", line)
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def build_directory_name(turn_id: str) -> str:
    """``turn_id`` is opaque, so it is sanitized against path traversal."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", turn_id)[:100]
    digest = hashlib.sha256(turn_id.encode()).hexdigest()[:12]
    return safe_name if safe_name and safe_name == turn_id else f"{safe_name}.{digest}"


def format_duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(max(0, seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {whole_seconds} s" if minutes else f"{whole_seconds} s"


def quote_markdown(text: str, *, exact: bool = False) -> str:
    """
    Quote each line as a code span. Spans wrap, whereas a code block would widen Airflow's form.

    :param exact: For a command: preserve whitespace, and mark line breaks to distinguish them from wrapping.
    """
    lines = escape_control_characters(text).split("\n")
    if exact:
        lines = [re.sub(r"^ | (?= |$)", "\N{NO-BREAK SPACE}", line).replace("\t", "⇥") for line in lines]
        lines = [*(f"{line}↵" for line in lines[:-1]), lines[-1]]
    return "\\\n".join(_build_code_span(line) for line in lines if line.strip(" \t"))


def _build_code_span(line: str) -> str:
    """The delimiter is longer than any backtick run in ``line``, so no link, image or markup is rendered."""
    delimiter = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", line))])
    return f"{delimiter} {line} {delimiter}"
