"""Hypothesis strategies for JSON with arbitrary Unicode, extreme numbers and keys that Airflow reserves."""

import json

from hypothesis import strategies as st

EDGE_CASE_TEXT = st.lists(
    st.characters() | st.sampled_from(["\0", "\ud83d", "\ude00", "\\", "\\u0000", "\u2028"]), max_size=6
).map("".join)
KEYS = EDGE_CASE_TEXT | st.sampled_from(
    ["__classname__", "__version__", "__data__", "__id__", "__type", "__var", "a#b"]
)
NUMBERS = st.integers() | st.floats() | st.sampled_from([10**25, -(2**63) - 1, 2**64, 1e25, 1.5e300, 5e-324])
EDGE_CASE_JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | EDGE_CASE_TEXT,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=6,
)


def replace_lone_surrogates(value):
    """Return ``value`` with each unpaired surrogate replaced by U+FFFD."""
    text = json.dumps(value, ensure_ascii=False)
    return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
