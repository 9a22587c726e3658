"""Input as hostile as its carrier allows."""

import json
import re
from contextlib import contextmanager

from hypothesis import strategies as st

from workflow_app import FlowControl, StepSettings

_AWKWARD = "\x00\r\n\t\x1c\x85\xa0\u2028\ud800\udfff٣²é😀%,=:/\\\"'"
text = st.text(st.characters(exclude_categories=()) | st.sampled_from(_AWKWARD), max_size=12)
numbers = st.integers() | st.floats() | st.sampled_from([10**400, -0.0, 2**31])
json_values = st.recursive(
    st.none() | st.booleans() | numbers | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=5,
)

_limits = st.tuples(st.integers(0, 2**31 - 1), st.integers(0, 2**31 - 1)).filter(any)
flow_controls = st.builds(
    lambda key, limits, period: FlowControl(key, *limits, period),
    st.text("abcXYZ019._-", min_size=1, max_size=8),
    _limits,
    st.integers(1, 7 * 86400),
)
step_settings = st.builds(
    StepSettings,
    st.none() | flow_controls,
    st.none() | st.integers(0, 100),
    st.sampled_from([None, "0", "1000 * pow(2, retried)"]),
)


def words(*vocabulary):
    """Text that is nearly right far more often than random text would be."""
    return st.lists(st.sampled_from([*vocabulary, *vocabulary, *_AWKWARD[:8]]), max_size=8).map("".join)


def damaged(fields):
    """A valid JSON object in which up to two fields are missing, or hold anything."""
    names = st.sampled_from(sorted(fields))
    return st.builds(
        lambda changed, dropped: {
            name: value for name, value in {**fields, **changed}.items() if name != dropped
        },
        st.dictionaries(names, json_values, max_size=2),
        st.none() | names,
    )


def to_json(value):
    # A number that overflows is valid JSON, unlike Python's spelling of it.
    return json.dumps(value).replace("Infinity", "1e999").encode()


@contextmanager
def unless_refused(complaint):
    """The block may raise a ``ValueError``, but only one that says this: Python's own would say little."""
    try:
        yield
    except ValueError as error:
        if not re.search(complaint, str(error)):
            raise
