"""Parses and runs templates with gotpl. No other module reads the text of gotpl's errors."""

import difflib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

import gotpl
from gotpl.parse.lexer import lex
from gotpl.parse.tokens import TokenKind
from gotpl.runtime.context import ContextFunction, RenderContext
from gotpl.runtime.values import INVALID

from corelet.gotemplate._sources import RenderError

Budget = gotpl.ExecutionBudget
Template = gotpl.Template
Functions = Mapping[str, Callable[..., object]]

# The engine's messages that hold only types, counts and the template's own words.
_HARMLESS = re.compile(
    r"wrong (number of args|type) for .*|missing key or attribute '\w+'|undefined variable .*"
    r"|range cannot iterate over \w+|template '.*' is not defined|nil is not a command"
    r"|non-callable command has arguments|exceeded maximum template depth .*"
)


def parse(
    source: str,
    delimiters: Sequence[str],
    functions: Functions,
    budget: Budget,
    *,
    is_strict: bool,
    methods: Sequence[str] = (),
    why_absent: Callable[[str], str] = lambda _name: "",
) -> Template:
    """Parse a template that may call these functions, and these `methods` of values."""
    try:
        bracketed = _with_calls_bracketed(source, delimiters)
        return Template(
            bracketed,
            delimiters=(delimiters[0], delimiters[1]),
            functions=functions,
            missing_key="error" if is_strict else "default",
            # Without it, a template could reach any attribute of a Python object.
            sandbox=gotpl.SandboxPolicy(
                allow_methods=methods,
                allow_functions=functions,
                allow_custom_lookup=True,
                max_template_chars=len(bracketed) + 1,
                default_budget=budget,
            ),
        )
    except gotpl.TemplateSyntaxError as error:
        why = str(error).split(": ", 1)[1]
        if unknown := re.fullmatch(r"function '(\w+)' not defined", why):
            why = why_absent(unknown[1][:60]) or _explain_unknown(unknown[1][:60], functions)
        raise RenderError(f"line {error.line}: {why[:200]}") from None
    except RecursionError:
        raise RenderError("it is nested too deeply") from None
    except UnicodeError:
        raise RenderError("it is not UTF-8; save it as that") from None


def execute(template: Template, dot: object = INVALID) -> str:
    """Give the template's text. The default `dot` is as Go's nil: any field of it is missing."""
    try:
        return template.render(dot)
    except Exception as error:
        line = getattr(error, "line", None)
        raise RenderError((f"line {line}: " if line else "") + _explain_failure(error)) from None


def names_in(source: str, delimiters: Sequence[str]) -> frozenset[str]:
    """Give the functions that a valid template names."""
    tokens = lex(source, left_delimiter=delimiters[0], right_delimiter=delimiters[1])
    return frozenset(token.value for token in tokens if token.kind is TokenKind.IDENTIFIER)


def _execute_template(context: RenderContext, name: str, *dot: object) -> str:
    if len(dot) > 1:
        raise RenderError('write executeTemplate "NAME", or executeTemplate "NAME" VALUE')
    try:
        return context.render_template(name, dot[0] if dot else INVALID)
    except gotpl.TemplateExecutionError as error:
        if error.message != f"template {name!r} is not defined":
            raise
    raise RenderError("executeTemplate names no template that is defined")  # It may be a secret.


EXECUTE_TEMPLATE = ContextFunction(_execute_template)


def _with_calls_bracketed(source: str, delimiters: Sequence[str]) -> str:
    """Rewrite `scratch.Get` as `(scratch).Get`. Go reads both, and gotpl only the second."""
    tokens = lex(source, left_delimiter=delimiters[0], right_delimiter=delimiters[1])
    data, parts, done = source.encode(), [], 0
    for token, following in itertools.pairwise(tokens):
        if (token.kind, following.kind) == (TokenKind.IDENTIFIER, TokenKind.FIELD):
            parts += [data[done : token.start], f"({token.value})".encode()]
            done = token.end
    return b"".join([*parts, data[done:]]).decode()


def _explain_unknown(name: str, functions: Functions) -> str:
    close = difflib.get_close_matches(name, list(functions), n=1)
    return f"corelet has no function {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")


def _explain_failure(error: Exception) -> str:
    """Say why a rendering failed, without quoting any value that the template has read."""
    if isinstance(error.__cause__, RenderError):
        return str(error.__cause__)
    if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
        return "it takes too much memory"
    if isinstance(error.__cause__, RecursionError) and "'executeTemplate'" in str(error):
        return "its calls of executeTemplate go to too great a depth"
    message = getattr(error, "message", "")
    if isinstance(error, gotpl.BudgetExceededError) or _HARMLESS.fullmatch(message):
        return message
    if found := re.match(r"(?:function|method) '(\w+)' failed", message):
        return f"{found[1]} cannot use the values that it was given"
    if found := re.match(r"(?:attribute|method|property) '(\w+)' is not allowed", message):
        return f"this value has no field .{found[1]}"
    return "a value there is of the wrong kind"
