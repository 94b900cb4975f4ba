"""The builtin `number`, and the example that replaces it, beside math-verify."""

import pytest
from baton import SOURCE, read_lines
from reward_runner import values_of

pytest.importorskip("math_verify")
import final_numbers  # noqa: E402

TABLE = read_lines(final_numbers.TABLE)


def samples_of(rows):
    return [{"completion": text, "row": {"answer": answer}} for text, answer in rows]


def test_the_stored_verdicts_are_those_of_math_verify():
    for row in TABLE:
        assert final_numbers.verdict(row["completion"], row["answer"]) == row["math_verify"], row


def test_no_spelling_in_any_sentence_is_paid_against_math_verify(tmp_path):
    texts = final_numbers.PROSE + final_numbers.LATEX + final_numbers.HEDGES
    rows = [
        (text.format(spelling), answer)
        for answer, right, wrong in final_numbers.GSM8K + final_numbers.MATH
        for spelling in (answer, *right, *wrong)
        for text in texts
    ]
    values = values_of({"builtin": "number"}, samples_of(rows), tmp_path)
    paid = [row for row, value in zip(rows, values, strict=True) if value == 1]
    assert len(paid) > 1000
    assert [row for row in paid if not final_numbers.verdict(*row)] == []


def test_the_example_pays_all_that_math_verify_does(tmp_path):
    function = f"{SOURCE}/examples/math-verify/verifier.py:correct"
    rows = [(row["completion"], row["answer"]) for row in TABLE]
    values = values_of({"python": function}, samples_of(rows), tmp_path)
    assert [value == 1 for value in values] == [row["math_verify"] for row in TABLE]
