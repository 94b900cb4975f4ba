"""A tool in TRL's form: the model is told its name, its docstring and its type hints."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction

OPERATIONS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def evaluate(node: ast.expr) -> Fraction:
    """Not eval(), which would run whatever the model writes."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -evaluate(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](evaluate(node.left), evaluate(node.right))
    raise ValueError("use only numbers, brackets and + - * /")


def calculate(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Such as 12 * (3 + 4).
    """
    return str(evaluate(ast.parse(expression.strip(), mode="eval").body))
