"""Changes a twin so that a site on the block's branch can wait for the add.

Each call of a child whose result may be a term of the sum becomes `BRANCH.call(self.child, x)`, which may
return a stand-in for the layer's output. Wherever else that result is read, it is `BRANCH.release(result)`,
which runs the layer after all. So the twin is right whichever path the block takes.
"""

import ast
from collections.abc import Callable
from types import CodeType

from torch import nn

from .twin import ADD, ADD_IN_PLACE, RELU, mark_of

BRANCH = "_structdrop_branch"  # a keyword of the twin


def hold_branches(definition: ast.FunctionDef, code: CodeType) -> None:
    """Change a function that stops short."""
    block = code.co_varnames[0]
    # A closure could read its variables at any time, such as when a checkpoint runs it again.
    _Holding(block, set(code.co_varnames) - {block, *code.co_cellvars}).visit_body(definition)
    definition.args.kwonlyargs.append(ast.copy_location(ast.arg(BRANCH), definition))
    definition.args.kw_defaults.append(None)


class _Holding(ast.NodeTransformer):
    """Only a local variable, a term or another such call is given a stand-in."""

    def __init__(self, block: str, variables: set[str]) -> None:
        self._block, self._variables = block, variables

    def visit_body(self, definition: ast.FunctionDef) -> None:
        self.generic_visit(module := ast.Module(definition.body, []))
        definition.body = module.body

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node.targets:
            case [ast.Name(name)] if name in self._variables:
                node.value = self._held(node.value)
                return node
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self._variables:
            return node
        released = ast.Assign([node.target], self.visit(ast.Name(node.target.id, ast.Load())))
        return [ast.copy_location(released, node), node]

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        if mark_of(node) is None:
            return self.generic_visit(node)
        node.elts = [self._held(item) for item in node.elts]
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_read = isinstance(node.ctx, ast.Load) and node.id in self._variables
        return _of_branch("release", node, node) if is_read else node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        """A pattern can have no call in it."""
        pattern, node.pattern = node.pattern, ast.MatchAs()
        self.generic_visit(node)
        node.pattern = pattern
        return node

    def _held(self, node: ast.expr) -> ast.expr:
        """An expression that may give a stand-in."""
        if isinstance(node, ast.Name):
            return node
        if call := _call_of_child(node, self._block):
            return _of_branch("call", node, call.func, self._held(call.args[0]))
        return self.visit(node)


def _of_branch(method: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(BRANCH, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


def _call_of_child(node: ast.AST, block: str) -> ast.Call | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner)), [x], []) if owner == block:
            return None if isinstance(x, ast.Starred) else node
    return None


def children_in_the_sum(body: list[ast.stmt], block: nn.Module, passes: Callable[[object], bool]) -> set[str]:
    """The children whose output can reach the sum unread, in a body that holds branches.

    An `if` that asks whether an attribute of the block is None is followed as it would be now. Any other may
    go either way. `passes` says whether a child hands a stand-in on.
    """

    def makers(node: ast.AST, held: dict[str, set[str]]) -> set[str]:
        """Of the stand-ins that an expression can give. Those that it reads are taken out of `held`."""
        match node:
            case ast.Name(name):
                return held.get(name, set())
            case ast.Call(ast.Attribute(ast.Name(owner), "call"), [ast.Attribute(_, child), x]) if (
                owner == BRANCH
            ):
                if passes(getattr(block, child, None)):
                    return makers(x, held)
                forget(x, held)
                return {child}
            case ast.Tuple(items) if mark_of(node) in (RELU, ADD, ADD_IN_PLACE):
                first, second = (makers(item, held) for item in items[1:3])
                return first | second if mark_of(node) == ADD else first
        forget(node, held)
        return set()

    def forget(node: ast.AST, held: dict[str, set[str]]) -> None:
        for each in ast.walk(node):
            if isinstance(each, ast.Name):
                held.pop(each.id, None)

    def follow(statements: list[ast.stmt], held: dict[str, set[str]]) -> dict[str, set[str]]:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    held[name] = makers(value, held)
                case ast.If(test, first, second):
                    forget(test, held)
                    ends = [follow(first if way else second, dict(held)) for way in _ways(test, block)]
                    held = {
                        name: ends[0].get(name, set()) | ends[-1].get(name, set())
                        for name in ends[0] | ends[-1]
                    }
                case _:
                    forget(statement, held)
        return held

    *before, last = body
    assert isinstance(last, ast.Return)
    assert last.value is not None
    return makers(last.value, follow(before, {}))


def _ways(test: ast.expr, block: nn.Module) -> tuple[bool, ...]:
    match test:
        case ast.Compare(
            ast.Attribute(ast.Name(), name), [ast.Is() | ast.IsNot() as way], [ast.Constant(None)]
        ) if hasattr(block, name):
            return ((getattr(block, name) is None) == isinstance(way, ast.Is),)
    return True, False
