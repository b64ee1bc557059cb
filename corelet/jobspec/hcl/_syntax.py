"""The syntax tree. Chains of operators and of accesses are flat, so length is never depth."""

from typing import Any

import attrs

from corelet.jobspec.hcl._source import Position

_node = attrs.frozen(eq=False, repr=False)


@_node
class Expression:
    at: Position


@_node
class Literal(Expression):
    value: Any


@_node
class Reference(Expression):
    """A name, and the constant keys that follow it."""

    name: str
    keys: tuple[Literal, ...]
    written: str  # As `${...}`: the text that stands for it where unknown names pass through.


@_node
class Splat(Expression):
    steps: tuple[Expression, ...]  # Applied to each element.


@_node
class Access(Expression):
    target: Expression
    steps: tuple[Expression, ...]  # Keys and splats.


@_node
class Operator(Expression):
    symbol: str
    unary: bool = False


@_node
class Operation(Expression):
    postfix: tuple[Expression, ...]  # Operands and operators, in reverse Polish order.


@_node
class Conditional(Expression):
    condition: Expression
    then: Expression
    otherwise: Expression


@_node
class Call(Expression):
    name: str
    arguments: tuple[Expression, ...]
    expand_last: bool


@_node
class ListOf(Expression):
    items: tuple[Expression, ...]


@_node
class ObjectOf(Expression):
    items: tuple[tuple[Expression, Expression], ...]


@_node
class Loop:
    key_name: str | None
    value_name: str
    collection: Expression


@_node
class For(Expression):
    loop: Loop
    value: Expression
    key: Expression | None = None  # Present when the result is an object.
    condition: Expression | None = None
    grouped: bool = False


@_node
class Template(Expression):
    parts: tuple[Expression, ...]


@_node
class Join(Expression):
    """A template's `%{for}`: the texts that a loop gives, run together."""

    texts: For


@_node
class Attribute:
    at: Position
    name: str
    expression: Expression
    references: tuple[Reference, ...] = ()  # Every one inside the expression.
    escaped: frozenset[str] = frozenset()  # Every name that it writes as `$${name}`.


@_node
class Body:
    attributes: dict[str, Attribute]
    blocks: tuple["Block", ...]


@_node
class Block:
    at: Position
    type: str
    labels: tuple[str, ...]
    body: Body
