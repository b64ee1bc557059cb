"""Parts that several shapes share."""

import datetime
from typing import Any

from corelet.scheduler import Row

Wire = dict[str, Any]


def timestamp(time_ns: int) -> str | None:
    """RFC 3339, or None for never."""
    if not time_ns:
        return None
    seconds, rest_ns = divmod(time_ns, 10**9)
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%FT%T}.{rest_ns:09}Z"


def indexes(row: Row) -> Wire:
    return {"CreateIndex": row.create_index, "ModifyIndex": row.modify_index}


def indexes_and_times(row: Row) -> Wire:
    return indexes(row) | {"CreateTime": row.create_time_ns, "ModifyTime": row.modify_time_ns}
