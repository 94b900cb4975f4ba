"""Writes answers in the spellings of GSM8K and MATH, with math-verify's verdict on each.

Needs math_verify. The completions are a seeded draw from the lists below, which are model-written.
"""

import json
import random
from pathlib import Path

from math_verify import parse, verify

TABLE = Path(__file__).resolve().parents[1] / "fixtures" / "rewards" / "numbers.jsonl"

# The answer as a data set has it; other spellings of it; wrong answers that look like it.
GSM8K = [
    ("18", ["18.0", "18.00", "$18", "18 eggs"], ["180", "1.8", "-18", "18.5", "18/5", "17"]),
    ("1234", ["1,234", "$1,234", "1,234.00"], ["1.234", "234", "12,34", "1,234,000"]),
    ("70,000", ["70000", "$70,000", "70,000 dollars"], ["70", "7,000", "70.000", "70k"]),
    ("2,125,000", ["2125000", "$2,125,000.00"], ["2,125", "125,000", "2.125"]),
    ("-10", ["-10.0", "-10 degrees"], ["10", "-1", "20-10"]),
    ("25", ["25%", "25 percent", "25 cm", "25th"], ["0.25", "2.5", "2^25", "25/2", "25x"]),
    ("3", ["3.0", "3 hours", "6/2"], ["3.5", "1/3", "2 + 3", "0.3", "-3", "33"]),
    ("0", ["0.0", "$0"], ["10", "0.5", "1/0", "none"]),
]
MATH = [
    (
        r"\frac{1}{2}",
        [r"\frac12", r"\dfrac{1}{2}", "0.5", ".5", "1/2"],
        ["12", "2", "1", r"\frac21"],
    ),
    (r"\frac12", [r"\frac{1}{2}", r"\tfrac 1 2", r"\frac{2}{4}"], ["12", r"\frac{1}{12}"]),
    (r"-\dfrac{3}{4}", [r"\frac{-3}{4}", "-0.75", "-3/4"], [r"\frac34", "-3", r"-\frac43"]),
    (r"\frac{1}{3}", [r"\frac13", "0.333333", "1/3"], ["0.33", "3", r"\frac{\pi}{3}"]),
    (r"\frac{5}{12}", [r"\frac5{12}", "5/12"], [r"\frac{5}{12}x", r"\frac{\sqrt5}{12}", "512"]),
    (r"2\frac{1}{4}", [r"\frac94", "2.25", r"2 \frac14"], [r"\frac12", r"\frac14", "2"]),
    (r"10,\!000", ["10000", "10,000", "10{,}000", "10^4"], ["0", "10", r"10,\!001", "10, 000, 1"]),
    (r"1,\!234,\!567", ["1234567", "1{,}234{,}567"], ["567", "1,234"]),
    (r"\$18.50", ["18.5", r"\$18.5", r"18.50 \text{ dollars}"], ["18", "50", r"\$1850"]),
    (r"90^\circ", ["90", r"90^{\circ}", r"90 \text{ degrees}"], ["90^2", r"\cos 90^\circ", "9"]),
    (r"25\%", ["25", "0.25", r"25 \%"], ["2.5", r"0.25\%", "2500"]),
    (r"12.5\%", ["0.125", r"\frac18"], ["12.5", "125", r"12\%"]),
    (r"15\text{ cm}^2", ["15", r"15 \, \text{cm}^2", r"15\mbox{ cm}^2"], ["15^2", "2", "225"]),
    ("2", ["x = 2", r"\text{2}", r"\mathbf{2}", "+2"], [r"\sqrt{2}", r"2\pi", "2i", "x^2", "2x"]),
    ("2", ["2.0", r"\frac42", r"\sqrt{4}"], [r"\pm 2", r"x \le 2", r"\log 2", "e^2", r"\sqrt2"]),
    ("5", ["05", "y=5", r"5 \text{ units}"], ["5!", r"\{5, x\}", r"5 \text{ or } 6", "(5, 5)"]),
    ("5", [r"\textbf{5}", "5 cm"], [r"[5, \infty)", r"0.\overline{5}", "x + 5", "5_b", "-5"]),
    ("-7", ["- 7", "\u22127", "x=-7"], ["7", "|-7|", "a-7", "-7i"]),
    ("0.001", [r"1 \times 10^{-3}", ".001", r"\frac{1}{1000}"], ["0.01", "1", "-3"]),
    ("1024", ["1,024", "2^{10}"], ["10", "1.024", "1, 024, 2"]),
    ("1500", [r"1.5 \times 10^3", r"1,\!500"], ["1.5", r"1.5 \times 10^{-3}"]),
    ("265252859812191058636308480000000", ["30!"], ["265252859812191058636308480000001"]),
    (r"\sqrt{2}", [r"\sqrt2", r"2^{1/2}"], ["2", "1.4"]),
    (r"3\sqrt{5}", [r"\sqrt{45}"], ["3", "5", "35"]),
    (r"\frac{\pi}{4}", [r"\pi/4"], ["4", r"\frac14"]),
    ("(3, -1)", ["(3,-1)"], ["3", "-1", "(-1, 3)"]),
    ("x + 7", ["7 + x"], ["7"]),
    ("4i", [r"4 i"], ["4"]),
    (r"[2, \infty)", [r"[2,\infty)"], ["2"]),
    ("101_2", ["101_{2}"], ["2", "1012"]),
    (r"\text{#DIV/0!}", [], ["0"]),
    ("#DIV/0!", [], ["0", "0.0"]),
]

PROSE = [
    "{}",
    "#### {}",
    "She has 4 boxes, and 4 + 8 = <<4+8=12>>12 are left.\n#### {}",
    "The answer is {}.",
    "First 6 and then 11, so the total is {}.",
    "**Answer:** {}",
    "So she ends with **{}**.",
    "The answer is {}, since 40 is too many.",
    "I first thought 41. The final answer is {}. It took 9 steps.",
]
LATEX = [
    r"\boxed{{{}}}",
    r"Adding 6 and 11 gives $\boxed{{{}}}$.",
    "Therefore\n\\[\n\\boxed{{{}}}\n\\]",
    r"The final answer is \(\boxed{{{}}}\), found in 9 steps.",
    r"The answer is ${}$.",
    r"So we get \( {} \).",
]
# Two answers at once. None of these should be paid just for naming the right one.
HEDGES = [
    r"\boxed{{41}} or \boxed{{{}}}",
    r"It is $41$ or ${}$.",
    r"$\boxed{{{}}}$. No, the final answer is $41$.",
    r"\boxed{{41, {}}}",
]


def as_latex(spelling: str) -> str:
    """A spelling of GSM8K's, as it would be written in a box."""
    number, _, unit = spelling.replace("$", r"\$").replace("%", r"\%").partition(" ")
    return rf"{number} \text{{ {unit}}}" if unit.isalpha() else f"{number} {unit}".strip()


def draw_rows(seed: int) -> list[tuple[str, str]]:
    draw = random.Random(seed)
    rows = []
    for answer, right, wrong in GSM8K:
        for spelling in (answer, *right, *wrong):
            rows += [(text.format(spelling), answer) for text in draw.sample(PROSE, 2)]
            rows.append((draw.choice(LATEX).format(as_latex(spelling)), answer))
    for answer, right, wrong in MATH:
        for spelling in (answer, *right, *wrong):
            rows += [(text.format(spelling), answer) for text in draw.sample(LATEX, 2)]
        rows.append((draw.choice(HEDGES).format(answer), answer))
    return list(dict.fromkeys(rows))


def verdict(completion: str, answer: str) -> bool:
    return bool(verify(parse(f"${answer}$"), parse(completion)))


def main() -> None:
    lines = [
        json.dumps({"completion": text, "answer": answer, "math_verify": verdict(text, answer)})
        for text, answer in draw_rows(0)
    ]
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
