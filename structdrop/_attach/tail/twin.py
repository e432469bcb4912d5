"""Finds a `forward` that ends in an add and a ReLU, and makes a twin of it that a `Call` can steer.

The twin is the block's own source, compiled again with these changes. So unlike a traced graph it keeps the
block's branches and side effects, and reads the block's attributes afresh on each call.

    y = self.norm(x)        y = call.child(self.norm, x)        # a stand-in for the output
    log(y)                  log(call.read(y))                   # the output itself
    y += x                  y = call.add(y, x, True)            # only the last add
    return relu(y)          return y if call.is_fused else relu(call.read(y))
"""

import ast
import linecache
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

CALL = "_structdrop_call"  # the twin's keyword for its `Call`
_TOTAL = "_structdrop_total"


class Twin(NamedTuple):
    original: Callable[..., Any]
    run: Callable[..., Any]
    block: str  # the name of its first parameter
    # The dotted name of what is called last, which may yet turn out to be no ReLU. It begins at the block or
    # among the original's globals. It is empty for a tensor's own `relu`.
    activation: tuple[str, ...]
    body: list[ast.stmt]


class _Ask(ast.Call):
    """A call of one of `Call`'s methods."""


@cache
def twin_of(forward: Callable[..., Any]) -> Twin | None:
    """None if `forward` does not end so, or if its source is missing or is not what runs."""
    if not isinstance(forward, FunctionType) or hasattr(forward, "__wrapped__"):
        return None
    code = forward.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, forward.__globals__)))
    except SyntaxError:
        return None
    functions = {(each.name, each.lineno): each for each in ast.walk(tree) if type(each) is ast.FunctionDef}
    definition = functions.get((code.co_name, code.co_firstlineno))
    if definition is None or not code.co_argcount or _compiled(tree, code) != code:
        return None
    block, activation = code.co_varnames[0], _change_the_end(definition.body)
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, _TOTAL} - {block}
    if activation is None or variables.intersection(activation[:1]):
        return None
    # A closure could read its variables at any time, and a pattern can have no call in it.
    patterns = (_names_in(each) for each in ast.walk(definition) if isinstance(each, ast.pattern))
    _StandIns(block, variables.difference(code.co_cellvars, code.co_freevars, *patterns)).visit(definition)
    definition.args.kwonlyargs.append(ast.arg(CALL))
    definition.args.kw_defaults.append(None)
    changed = _compiled(ast.fix_missing_locations(tree), code)
    if changed.co_freevars != code.co_freevars:
        return None
    run = FunctionType(changed, forward.__globals__, code.co_name, forward.__defaults__, forward.__closure__)
    run.__kwdefaults__ = forward.__kwdefaults__
    return Twin(forward, run, block, activation, definition.body)


def _compiled(tree: ast.Module, like: CodeType) -> Any:
    """The function's code. The whole file is compiled, so that names resolve as they did. None of it runs."""
    found = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in found:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return None


def _change_the_end(body: list[ast.stmt]) -> tuple[str, ...] | None:
    """Returns the activation's name, or None if the function ends otherwise."""
    last: ast.expr | None
    match body:
        case [*before, ast.Assign([ast.Name(name)], last), ast.Return(ast.Name(same))] if name == same:
            pass
        case [*before, ast.Return(last)]:
            pass
        case _:
            return None
    total = ast.Name(_TOTAL, ast.Load())
    match last:
        case ast.Call(ast.Attribute(operand, "relu" | "relu_") as method, [], []):
            method.value, activation = total, []
        # A ReLU's other argument says only whether it works in place.
        case ast.Call(function, [operand] | [operand, ast.Constant()], [] | [ast.keyword(_, ast.Constant())]):
            last.args[0], activation = total, ast.unparse(function).split(".")
        case _:
            return None
    added = _as_add(operand)
    if not added and not (isinstance(operand, ast.Name) and _change_the_last_add(before, operand.id)):
        return None
    result = ast.IfExp(ast.Attribute(ast.Name(CALL, ast.Load()), "is_fused", ast.Load()), total, last)
    body[:] = [*before, _assign(_TOTAL, added or operand), ast.copy_location(ast.Return(result), last)]
    return tuple(activation)


def _change_the_last_add(body: list[ast.stmt], variable: str) -> bool:
    """Wherever the statements end by setting the variable to a sum. True if any do."""
    match body:
        case [*_, ast.If(_, first, second)]:
            return _change_the_last_add(first, variable) | _change_the_last_add(second, variable)
        case [*_, ast.Assign([ast.Name(name)], value)] if name == variable:
            added = _as_add(value)
        case [*_, ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "add_")) as value)] if name == variable:
            added = _as_add(value)
        case [*_, ast.AugAssign(ast.Name(name), ast.Add(), term)] if name == variable:
            added = _ask("add", term, ast.Name(name, ast.Load()), term, ast.Constant(True))
        case _:
            return False
    if added:
        body[-1] = _assign(variable, added)
    return added is not None


def _as_add(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.BinOp(a, ast.Add(), b) | ast.Call(ast.Attribute(ast.Name("torch"), "add"), [a, b], []):
            return _ask("add", node, a, b, ast.Constant(False))
        case ast.Call(ast.Attribute(ast.Name() as a, "add" | "add_" as method), [b], []):
            return _ask("add", node, a, b, ast.Constant(method == "add_"))
    return None


class _StandIns(ast.NodeTransformer):
    """Only one of `variables`, a term of the sum or a child is given a stand-in. All else reads it."""

    def __init__(self, block: str, variables: set[str]) -> None:
        self._block, self._variables = block, variables

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(name, ast.Load()) if name in self._variables:
                return _ask("read", node, node)
            case ast.AugAssign(ast.Name(name) as target) if name in self._variables:
                read = _ask("read", target, ast.Name(name, ast.Load()))
                return [_assign(name, read), self.generic_visit(node)]
            case ast.Assign([ast.Name(name)], value) if name in self._variables:
                return _assign(name, self._unread(value))
            case _Ask(ast.Attribute(_, "add"), terms):
                return _ask("add", node, *map(self._unread, terms))
        return self.generic_visit(node)

    def _unread(self, node: ast.expr) -> ast.expr:
        """An expression that may give a stand-in."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(self._block)), [x], []) if not isinstance(x, ast.Starred):
                return _ask("child", node, node.func, self._unread(x))
        return node if isinstance(node, ast.Name) else self.visit(node)


def children_in_the_sum(twin: Twin, block: object, hands_on: Callable[[Any], bool]) -> set[str]:
    """The children whose output can reach the sum unread. `hands_on` says which leave their input unread."""

    def makers(node: ast.expr, before: list[ast.stmt]) -> Iterator[str]:
        """Of the expression's value, after those statements."""
        match node, before:
            case _Ask(ast.Attribute(_, "child"), [ast.Attribute(_, child), x]), _:
                yield from makers(x, before) if hands_on(getattr(block, child, None)) else [child]
            case _Ask(ast.Attribute(_, "add"), [a, b, ast.Constant(in_place)]), _:
                yield from makers(a, before)
                yield from [] if in_place else makers(b, before)
            case ast.Name(name), [*earlier, last] if name not in _names_in(last):
                yield from makers(node, earlier)
            case ast.Name(name), [*earlier, ast.Assign([ast.Name(same)], value)] if name == same:
                yield from makers(value, earlier)
            case ast.Name(), [*earlier, ast.If() as last]:
                for way in _ways(last, block):
                    yield from makers(node, [*earlier, ast.Expr(last.test), *way])

    return set(makers(ast.Name(_TOTAL), twin.body[:-1]))


def _ways(choice: ast.If, block: object) -> list[list[ast.stmt]]:
    """A test of whether an attribute of the block is None goes as it would now. Others may go either way."""
    match choice.test:
        case ast.Compare(ast.Attribute(_, name), [ast.Is() | ast.IsNot() as way], [ast.Constant(None)]):
            if hasattr(block, name):
                holds = (getattr(block, name) is None) == isinstance(way, ast.Is)
                return [choice.body if holds else choice.orelse]
    return [choice.body, choice.orelse]


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _ask(method: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    """Tracebacks show it at that place."""
    function = ast.Attribute(ast.Name(CALL, ast.Load()), method, ast.Load())
    return ast.copy_location(_Ask(function, list(arguments), []), place)


def _assign(variable: str, value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(variable, ast.Store())], value), value)
