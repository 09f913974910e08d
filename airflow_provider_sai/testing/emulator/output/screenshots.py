"""Stub screenshots: static images of a fictional portal, selected by the step's title and error."""

import re
from importlib.resources import files

from ..scripts import Step

_SIGN_IN_PATTERN = re.compile(r"sign.?in|log.?in|password", re.IGNORECASE)
_DETAIL_PATTERN = re.compile(r"detail|form|fill|submit|download|total", re.IGNORECASE)
_JPEG_COMMENT_MARKER = b"\xff\xfe"


def get_screenshot_jpeg(step: Step, index: int, *, final: bool) -> bytes:
    jpeg = (files(__package__) / "screens" / f"{_select_image_name(step, index, final)}.jpg").read_bytes()
    # A JPEG comment makes each step's bytes unique, so that a test can detect swapped screenshots.
    comment = f"Step {index}".encode()
    segment = _JPEG_COMMENT_MARKER + (len(comment) + 2).to_bytes(2) + comment
    # Insert it after the JFIF header, which must be the first segment and contains its length.
    header_end = 4 + int.from_bytes(jpeg[4:6])
    return jpeg[:header_end] + segment + jpeg[header_end:]


def _select_image_name(step: Step, index: int, final: bool) -> str:
    if step.error:
        return "error"
    if final:
        return "final"
    if _SIGN_IN_PATTERN.search(step.title):
        return "sign_in"
    return "record" if _DETAIL_PATTERN.search(step.title) else f"list_{index % 2}"
