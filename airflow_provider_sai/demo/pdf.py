"""Build a one-page PDF to store on an emulated machine."""

from collections.abc import Sequence


def build_pdf(lines: Sequence[str]) -> bytes:
    """Return a PDF that shows ``lines``, which must be ASCII without parentheses or backslashes."""
    text = "BT /F1 16 Tf 72 760 Td 28 TL " + " ".join(f"({line}) '" for line in lines) + " ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents 4 0 R "
        "/Resources << /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >> >>",
        f"<< /Length {len(text)} >>\nstream\n{text}\nendstream",
    ]
    body, xref_table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for object_number, content in enumerate(objects, 1):
        xref_table += f"{len(body):010} 00000 n \n"
        body += f"{object_number} 0 obj\n{content}\nendobj\n"
    entry_count = len(objects) + 1
    trailer = f"trailer\n<< /Size {entry_count} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    return f"{body}xref\n0 {entry_count}\n{xref_table}{trailer}".encode("ascii")
