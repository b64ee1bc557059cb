"""The commands for variables. No message of theirs quotes an item's value."""

import sys
from pathlib import Path

from corelet.cli._flags import Decorator, UsageError, argument, flag, one_of, option, whole_number
from corelet.cli._format import (
    CliError,
    byte_writer,
    fields,
    say,
    say_json,
    say_sections,
    table,
    timestamp,
)
from corelet.cli.client._api import Api, ResponseError, Wire
from corelet.cli.client._command import client_command

MAX_VALUE_BYTES = 64 << 10

_INDEX_HELP = "Act only if this is its ModifyIndex."
_check_index_option = option("check-index", read=whole_number(0), metavar="INDEX", help=_INDEX_HELP)


def _out_option(*forms: str) -> Decorator:
    text = "The default is table on a terminal, and json elsewhere."
    return option("out", **one_of("table", "json", *forms), help=text)


def _wants_json(out: str | None) -> bool:
    return out == "json" or (out is None and not sys.stdout.isatty())


@client_command(unsupported="in out template verbose ui")
@argument("path")
@argument("pairs", multiple=True, metavar="KEY=VALUE...")
@flag("force", help="Replace the variable if there is one.")
@_check_index_option
def put(api: Api, path: str, pairs: tuple[str, ...], force: bool, check_index: int | None) -> None:
    """Save a variable with just these items. A VALUE of @FILE is that file, and - is stdin."""
    if path == "-" or path.startswith("@"):
        raise UsageError("corelet reads no variable file. Write PATH KEY=VALUE.")
    if force and check_index is not None:
        raise UsageError("-force cannot go with -check-index. Drop one.")
    if sum(pair.partition("=")[2] == "-" for pair in pairs) > 1:
        raise UsageError("only one item can come from stdin. Use KEY=@FILE for the others.")
    items = dict(_item(number, pair) for number, pair in enumerate(pairs, 1))
    cas = None if force else check_index or 0
    try:
        saved = api.put(f"var/{path.strip('/')}", {"Items": items}, cas=cas)
    except ResponseError as error:
        if error.status == 409 and check_index is None:
            raise CliError(f"cannot make {path!r}: it exists. Add -force to replace it.") from None
        raise _explained(error, path) from None
    say(f"Saved variable {saved['Path']!r} at index {saved['ModifyIndex']}.")


@client_command(unsupported="template ui")
@argument("path")
@option("item", metavar="KEY", help="Print only this item's value, as it is.")
@_out_option()
def get(api: Api, path: str, item: str | None, out: str | None) -> None:
    """Show a variable, with its values."""
    found = api.get_if_any(f"var/{path.strip('/')}")
    if found is None:
        raise CliError(f"cannot find the variable {path!r}. Try `corelet var list`.")
    items = found.get("Items") or {}
    if item is not None:
        if item not in items:
            raise CliError(f"cannot find the item {item!r}. There are: {', '.join(sorted(items))}")
        byte_writer(sys.stdout)(items[item].encode())
    elif _wants_json(out):
        say_json(found)
    else:
        ttl = (found.get("Lock") or {}).get("TTL")
        say_sections(
            fields(_summary(found) | {"Lock TTL": ttl}),
            "Items\n" + fields(dict(sorted(items.items()))),
        )


@client_command(unsupported="per-page page-token filter template ui")
@argument("prefix", metavar="[PREFIX]", required=False)
@_out_option("terse")
def list_(api: Api, prefix: str | None, out: str | None) -> None:
    """List variables, without their values."""
    found = api.get("vars", prefix=prefix) or []
    if _wants_json(out):
        say_json(found)
    elif out == "terse":
        for variable in found:
            say(variable["Path"])
    elif rows := [_summary(variable) for variable in found]:
        say(table(list(rows[0]), [list(row.values()) for row in rows]))
    else:
        say("No variables found")


@client_command()
@argument("path")
@_check_index_option
def purge(api: Api, path: str, check_index: int | None) -> None:
    """Delete a variable for good."""
    try:
        api.delete(f"var/{path.strip('/')}", cas=check_index)
    except ResponseError as error:
        raise _explained(error, path) from None
    say(f"Purged variable {path!r}.")


def _item(number: int, pair: str) -> tuple[str, str]:
    key, equals, value = pair.partition("=")
    if not (key and equals):
        raise UsageError(f"cannot read item {number}. Write KEY=VALUE.")
    try:
        if value == "-":
            data = sys.stdin.buffer.read(MAX_VALUE_BYTES + 1)
        elif value.startswith("@"):
            with Path(value[1:]).open("rb") as file:
                data = file.read(MAX_VALUE_BYTES + 1)
        else:
            data = (value[1:] if value.startswith("\\@") else value).encode()
        if len(data) > MAX_VALUE_BYTES:
            raise CliError(f"cannot save {key!r}: it is over {MAX_VALUE_BYTES} bytes.")
        return key, data.decode()
    except OSError as error:
        fix = "For a value that begins with @, write \\@."
        raise CliError(f"cannot read the file for {key!r}: {error.strerror}. {fix}") from None
    except UnicodeError:
        raise CliError(f"cannot save {key!r}: it is not UTF-8. Encode it with base64.") from None


def _explained(error: ResponseError, path: str) -> CliError:
    if error.status != 409:  # A 409's body holds the variable's values, so it is never shown.
        return error
    return CliError(
        f"cannot change {path!r}: it is locked, or its index is another. See `corelet var get`."
    )


def _summary(variable: Wire) -> dict[str, object]:
    return {
        "Namespace": variable["Namespace"],
        "Path": variable["Path"],
        "Last Updated": timestamp(variable["ModifyTime"]),
        "Check Index": variable["ModifyIndex"],
    }
