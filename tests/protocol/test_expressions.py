import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflow_app.protocol.retries import MAX_LENGTH, evaluate, parse_expression

from .strategies import text, unless_refused, words

expressions = st.recursive(
    st.sampled_from(["retried", "0", "1", "2.5", "1000", "9" * 30]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["pow", "min", "max"]), inner, inner)
        | st.builds(
            "{}({})".format, st.sampled_from(["-", "sqrt", "abs", "exp", "floor", "ceil", "round"]), inner
        )
    ),
    max_leaves=6,
).filter(lambda expression: len(expression) <= MAX_LENGTH)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("1000", 1000),
        ("1000 * (1 + retried)", 4000),
        ("pow(2, retried) * 1000", 8000),
        ("max(10, min(retried, 2))", 10),
        ("sqrt(abs(-16)) + exp(0)", 5),
        ("floor(retried / 2) + ceil(0.1)", 2),
        ("round(2.5)", 3),
        ("1 + 2 * 3 - 4", 3),
    ],
)
def test_an_expression_gives_milliseconds(expression, value):
    assert evaluate(expression, retried=3) == value


@pytest.mark.parametrize("growth", ["pow(2, retried)", "exp(retried)", "round(pow(1.5, retried))"])
def test_a_capped_backoff_keeps_its_cap_however_many_retries_there_were(growth):
    assert evaluate(f"min(1000 * {growth}, 60000)", retried=5000) == 60000


@pytest.mark.parametrize("expression", ["1 / (retried - 3)", "sqrt(-1)", "pow(0, -1)", "exp(999) - exp(999)"])
def test_an_expression_may_have_no_value(expression):
    assert evaluate(expression, retried=3) is None


@pytest.mark.parametrize(
    "expression",
    [
        *("2 ** retried", "7 // 2", "7 % 2", "1e3", "1_000", "0x10", "+1", "1, 2", "pow(2)", "pow(2, 3,)"),
        *(
            "min(1, 2, 3)",
            "attempt",
            "retried.real",
            "1 if retried else 2",
            "open(1)",
            "'1'",
            "1\n+1",
            "5s",
            "",
        ),
    ],
)
def test_what_qstash_lacks_is_refused_although_python_has_it(expression):
    with pytest.raises(ValueError, match=r"is not a valid retry delay.*pow\(2, retried\)"):
        parse_expression(expression)


@given(expressions, st.integers(0, 2**31))
def test_every_expression_of_the_grammar_gives_a_number_or_nothing(expression, retried):
    parse_expression(expression)
    value = evaluate(expression, retried)
    assert value is None or not math.isnan(value)


@given(
    text | words("1", "2.5", "retried", "pow", "abs", "(", ")", ",", " ", "*", "-", "/", "not ", " in ", ".")
)
def test_any_text_gives_an_expression_or_our_error(expression):
    with unless_refused("is not a valid retry delay"):
        parse_expression(expression)
    assert isinstance(evaluate(expression, 1), float | None)
