"""Lists and objects that were saved as text: JSON, or what pandas and `datasets` put in a cell."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

# NumPy prints an array's items with no commas between them.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s+(?=['"{]))?""")
_OBJECT = re.compile(r"""\s*(\[\s*['"]?)?\{\s*\\?['"]""")


def parse_objects(value: Any) -> Any:
    """The object or list of objects that `value` holds as text, or None."""
    if isinstance(value, str):
        value = parse_literal(value) if _OBJECT.match(value) else None
        if not (isinstance(value, list) and isinstance(value[0], str)):
            return value
    # Outside Arrow, a list of JSON values is a list of texts.
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        items = [parse_literal(item) if _OBJECT.match(item) else None for item in value]
        return items if all(isinstance(item, dict) for item in items) else None
    return None


def parse_literal(text: str) -> Any:
    """The value that `text` spells, or None. Nothing in it is run."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        source = _ITEM_END.sub(lambda match: match[1] + ("," if match[2] else ""), text.strip())
        return ast.literal_eval(_WithoutArrays().visit(ast.parse(source, mode="eval")))
    return None


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node

    def visit_Constant(self, node: ast.Constant) -> Any:
        if node.value is ...:
            raise ValueError("NumPy left the middle of a long array out")
        return node
