"""A reward in verl's form that asks math-verify, which compares formulas as well as numbers."""

from math_verify import parse, verify  # type: ignore[import-untyped]


def correct(solution_str: str, ground_truth: str) -> float | None:
    """The answer is bare LaTeX, as in MATH. One that cannot be read gives no reward at all."""
    answer = parse(f"${ground_truth}$")
    return float(verify(answer, parse(solution_str))) if answer else None
