"""The syntax tree. Chains of operators and of accesses are flat, so length is never depth."""

from typing import Any

import attrs

from corelet.jobspec.hcl._source import Position


@attrs.frozen(eq=False)
class Expression:
    at: Position


@attrs.frozen(eq=False)
class Literal(Expression):
    value: Any


@attrs.frozen(eq=False)
class Reference(Expression):
    """A name, and the constant keys that follow it."""

    name: str
    keys: tuple[Literal, ...]
    written: str  # As `${...}`: the text that stands for it where unknown names pass through.


@attrs.frozen(eq=False)
class Splat(Expression):
    steps: tuple[Expression, ...]  # Applied to each element.


@attrs.frozen(eq=False)
class Access(Expression):
    target: Expression
    steps: tuple[Expression, ...]  # Keys and splats.


@attrs.frozen(eq=False)
class Operator(Expression):
    symbol: str
    unary: bool = False


@attrs.frozen(eq=False)
class Operation(Expression):
    postfix: tuple[Expression, ...]  # Operands and operators, in reverse Polish order.


@attrs.frozen(eq=False)
class Conditional(Expression):
    condition: Expression
    then: Expression
    otherwise: Expression


@attrs.frozen(eq=False)
class Call(Expression):
    name: str
    arguments: tuple[Expression, ...]
    expand_last: bool


@attrs.frozen(eq=False)
class ListOf(Expression):
    items: tuple[Expression, ...]


@attrs.frozen(eq=False)
class ObjectOf(Expression):
    items: tuple[tuple[Expression, Expression], ...]


@attrs.frozen(eq=False)
class Loop:
    key_name: str | None
    value_name: str
    collection: Expression


@attrs.frozen(eq=False)
class For(Expression):
    loop: Loop
    value: Expression
    key: Expression | None = None  # Present when the result is an object.
    condition: Expression | None = None
    grouped: bool = False


@attrs.frozen(eq=False)
class Template(Expression):
    parts: tuple[Expression, ...]


@attrs.frozen(eq=False)
class Join(Expression):
    """A template's `%{for}`: the texts that a loop gives, run together."""

    texts: For


@attrs.frozen(eq=False)
class Attribute:
    at: Position
    name: str
    expression: Expression
    references: tuple[Reference, ...] = ()  # Every one inside the expression.
    escaped: frozenset[str] = frozenset()  # Every name that it writes as `$${name}`.


@attrs.frozen(eq=False)
class Body:
    attributes: dict[str, Attribute]
    blocks: tuple["Block", ...]


@attrs.frozen(eq=False)
class Block:
    at: Position
    type: str
    labels: tuple[str, ...]
    body: Body
