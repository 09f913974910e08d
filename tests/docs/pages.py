"""Find the documentation pages and extract their Python samples."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def extract_samples(page):
    code_blocks = re.findall(r"^ *```python\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in code_blocks]


def save_dags(page, output_directory):
    """Save each sample that starts with a comment like ``# dags/pay.py``, and return the other samples."""
    other_samples = []
    for sample in extract_samples(page):
        if path_match := re.match(r"# (dags/\w+\.py)\n", sample):
            dag_path = output_directory / path_match[1]
            dag_path.parent.mkdir(exist_ok=True)
            dag_path.write_text(sample)
        else:
            other_samples.append(sample)
    return other_samples
