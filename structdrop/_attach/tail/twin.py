"""Finds a `forward` that ends in an add and a ReLU, and makes a twin of it that stops short of both.

The twin is the block's own source, compiled again with only those steps changed. So unlike a traced graph it
keeps the block's branches and side effects, and reads the block's attributes afresh on each call.

Where the original returns `relu(a + b)`, the twin returns `(RELU, (ADD, a, b), maker, relu)`. On a path that
adds nothing, `a` stands in the place of the terms. Any other `return` is left alone. With `note_the_maker`,
if `a` was last named in `a = self.child(x)`, then `maker` is `("child", x)`. Otherwise it is None.
"""

import ast
import linecache
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

RELU = "structdrop: relu"
ADD = "structdrop: add"
ADD_IN_PLACE = "structdrop: add in place"

_MAKER, _SUM = "_structdrop_maker", "_structdrop_sum"  # variables of the twin


class Tail(NamedTuple):
    original: Callable[..., Any]
    twin: Callable[..., Any]
    # The dotted name of what was called last, which may yet turn out to be no ReLU. It begins at the block if
    # `of_block`, and otherwise among the original's globals. It is empty for a tensor's own `relu`.
    activation: tuple[str, ...]
    of_block: bool
    body: list[ast.stmt]  # the twin's


@cache
def tail_of(forward: Callable[..., Any], change: Callable[[ast.FunctionDef, CodeType], None]) -> Tail | None:
    """None if `forward` does not end so, or if its source is missing or is not what runs.

    `change` edits the twin further, once it stops short.
    """
    if not isinstance(forward, FunctionType) or hasattr(forward, "__wrapped__"):
        return None
    code = forward.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, forward.__globals__)))
    except SyntaxError:
        return None
    found = [node for node in ast.walk(tree) if _defines(node, code)]
    if not found or _compiled(tree, code) != code or not code.co_argcount:
        return None
    (definition,) = found
    assert isinstance(definition, ast.FunctionDef)
    name = _stop_short(definition.body)
    if name is None:
        return None
    change(definition, code)
    definition.body.insert(0, _set_maker(ast.Constant(None), definition.body[0]))
    of_block = name[:1] == code.co_varnames[:1]
    twin_code = _compiled(ast.fix_missing_locations(tree), code)
    is_local = not of_block and bool(name) and name[0] in code.co_varnames + code.co_freevars
    if is_local or twin_code is None or twin_code.co_freevars != code.co_freevars:
        return None
    twin = FunctionType(
        twin_code, forward.__globals__, code.co_name, forward.__defaults__, forward.__closure__
    )
    twin.__kwdefaults__ = forward.__kwdefaults__
    return Tail(forward, twin, name[1:] if of_block else name, of_block, definition.body)


def _defines(node: ast.AST, code: CodeType) -> bool:
    return isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == (
        code.co_name,
        code.co_firstlineno,
    )


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The function's code. The whole file is compiled, so that names resolve as they did. None of it runs."""

    def within(code: CodeType) -> Iterator[CodeType]:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from within(constant)

    every = within(compile(tree, like.co_filename, "exec", dont_inherit=True))
    place = (like.co_name, like.co_firstlineno)
    return next((code for code in every if (code.co_name, code.co_firstlineno) == place), None)


def _stop_short(body: list[ast.stmt]) -> tuple[str, ...] | None:
    """Change the end of a function's body. Returns the activation's name, or None if it ends otherwise."""
    last: ast.expr | None
    match body:
        case [*before, ast.Assign([ast.Name(assigned)], last), ast.Return(ast.Name(name))] if (
            assigned == name
        ):
            pass
        case [*before, ast.Return(last)]:
            pass
        case _:
            return None
    match last:
        case ast.Call(ast.Attribute(operand, "relu" | "relu_"), [], []):
            activation: tuple[str, ...] | None = ()
        # A ReLU's other argument says only whether it works in place.
        case ast.Call(function, [operand] | [operand, ast.Constant()], [] | [ast.keyword(_, ast.Constant())]):
            activation = _dotted(function)
        case _:
            return None
    # The last call, as a function of its operand.
    relu: Any = ast.parse(f"lambda {_SUM}: 0", mode="eval").body
    ast.increment_lineno(relu, last.lineno - 1)
    relu.body = last
    if activation == ():
        last.func.value = ast.Name(_SUM, ast.Load())  # type: ignore[attr-defined]
    else:
        last.args[0] = ast.Name(_SUM, ast.Load())
    if deferred := _deferred(operand):
        operand = deferred
    elif not (isinstance(operand, ast.Name) and _defer_last_sum(before, operand.id)):
        return None
    result = _marked(RELU, operand, ast.Name(_MAKER, ast.Load()), relu)
    body[:] = [*before, ast.copy_location(ast.Return(result), body[-1])]
    return activation


def _defer_last_sum(body: list[ast.stmt], variable: str) -> bool:
    """Where the statements end by setting the variable to a sum, set it to the terms. True if any do."""
    match body:
        case [*_, ast.If(_, first, second)]:
            return _defer_last_sum(first, variable) | _defer_last_sum(second, variable)
        case [*_, ast.Assign([ast.Name(name)], value)] if name == variable:
            deferred = _deferred(value)
        case [*_, ast.AugAssign(ast.Name(name), ast.Add(), term)] if name == variable:
            deferred = _marked(ADD_IN_PLACE, ast.Name(name, ast.Load()), term)
        case [*_, ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "add_")) as value)] if name == variable:
            deferred = _deferred(value)
        case _:
            return False
    if deferred:
        body[-1] = ast.copy_location(ast.Assign([ast.Name(variable, ast.Store())], deferred), body[-1])
    return deferred is not None


def _deferred(expression: ast.expr) -> ast.expr | None:
    """The terms of a sum, or None if it is none."""
    match expression:
        case ast.BinOp(a, ast.Add(), b) | ast.Call(ast.Attribute(ast.Name("torch"), "add"), [a, b], []):
            return _marked(ADD, a, b)
        case ast.Call(ast.Attribute(ast.Name() as a, "add" | "add_" as method), [b], []):
            return _marked(ADD if method == "add" else ADD_IN_PLACE, a, b)
    return None


def note_the_maker(definition: ast.FunctionDef, code: CodeType) -> None:
    """Keep `_MAKER` up to date, in a function that stops short. A closure could change the term unseen."""
    body = definition.body
    sums = (node for each in body for node in ast.walk(each) if mark_of(node) in (ADD, ADD_IN_PLACE))
    terms = {ast.unparse(node.elts[1]) for node in sums if isinstance(node, ast.Tuple)}
    if len(terms) == 1 and (term := terms.pop()) in code.co_varnames and term not in code.co_cellvars:
        body[:] = _with_notes(body, term, block=code.co_varnames[0])


def _with_notes(body: list[ast.stmt], term: str, block: str) -> list[ast.stmt]:
    noted: list[ast.stmt] = []
    for statement in body:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Name(owner), child), [x], []) as call
            ) if (name, owner) == (term, block) and not isinstance(x, ast.Starred):
                noted.append(_set_maker(ast.Tuple([ast.Constant(child), x], ast.Load()), statement))
                call.args = [ast.Subscript(ast.Name(_MAKER, ast.Load()), ast.Constant(1), ast.Load())]
            case ast.If(test, first, second) if not _touches(test, term):
                statement.body, statement.orelse = (
                    _with_notes(each, term, block) for each in (first, second)
                )
            case _ if _touches(statement, term):
                noted.append(_set_maker(ast.Constant(None), statement))
        noted.append(statement)
    return noted


def _touches(node: ast.AST, variable: str) -> bool:
    """Whether it names the variable, other than to hand it on among the terms."""
    match node:
        case ast.Name(name):
            return name == variable
        case ast.Assign(_, value) if mark_of(value):
            return _touches(value, variable)
        case ast.Tuple(items) if mark_of(node):
            return any(_touches(item, variable) for item in items if not isinstance(item, ast.Name))
    return any(_touches(child, variable) for child in ast.iter_child_nodes(node))


def _set_maker(value: ast.expr, place: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(_MAKER, ast.Store())], value), place)


def mark_of(node: ast.AST) -> object:
    match node:
        case ast.Tuple([ast.Constant(mark), *_]) if mark in (RELU, ADD, ADD_IN_PLACE):
            return mark
    return None


def _marked(mark: str, *items: ast.expr) -> ast.expr:
    return ast.Tuple([ast.Constant(mark), *items], ast.Load())


def _dotted(expression: ast.expr) -> tuple[str, ...] | None:
    match expression:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if start := _dotted(owner):
            return (*start, name)
    return None
