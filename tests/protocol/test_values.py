import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflow_app.exceptions import InvalidValue
from workflow_app.protocol import values

from .strategies import json_values, text, unless_refused, words


@given(json_values)
def test_any_value_comes_back_as_json_has_it_or_is_refused_by_name(value):
    with unless_refused("The result is not JSON: Out of range float"):
        written = values.encode(value, "The result", 10_000)
        assert values.decode(written.encode()) == json.loads(json.dumps(value))


@given(st.binary(min_size=1))
def test_any_bytes_are_read_as_json_or_text_or_stay_bytes(data):
    value = values.decode(data)
    assert value in (data, data.decode(errors="replace")) or value == json.loads(data)


@given(words("[", "{", "]", '"', "\\", "\\\\"))
def test_brackets_inside_text_do_not_count_as_nesting(leaf):
    value = leaf
    for _ in range(values.MAX_DEPTH):
        value = [leaf, value]
    assert values.decode(values.encode(value, "It", 10**6)) == value
    with pytest.raises(InvalidValue, match="nested more than"):
        values.encode([value], "It", 10**6)


@given(text)
def test_any_text_can_be_stored_and_printed_on_one_line(value):
    assert b"\x00" not in values.storable(value).encode()
    assert len(values.printable(value).encode().decode().splitlines()) <= 1
