"""Node pools. The node is in one of them, and a job runs only if it names that one, or `all`."""

import re
from collections.abc import Mapping

from corelet.errors import ConflictError
from corelet.model import Job, quote
from corelet.scheduler.state._node_records import BUILT_IN_POOLS, NodePool
from corelet.scheduler.state._state import State
from corelet.scheduler.state._transaction import Transaction

MAX_NODE_POOLS = 1000
MAX_DESCRIPTION_CHARACTERS = 256  # As in Nomad.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


def add_implied_pools(txn: Transaction) -> None:
    """Add the built-in pools, the node's own, and those of jobs from before pools were kept."""
    named = {
        view.version.job.node_pool for view in txn.state.list_jobs() if not view.version.job.stop
    }
    for name in sorted({*BUILT_IN_POOLS, txn.node.node_pool, *named} - txn.state.node_pools.keys()):
        txn.node_pools.add(NodePool(name=name, description=BUILT_IN_POOLS.get(name, "")))


def check_pool(state: State, job: Job) -> None:
    if job.node_pool not in state.node_pools:
        raise ConflictError(
            f"cannot run a job in the node pool {quote(job.node_pool)}: it does not exist. "
            f"This node is in {quote(state.node.node.node_pool)}."
        )


def put_pool(txn: Transaction, name: str, description: str, meta: Mapping[str, str]) -> None:
    is_new = name not in txn.state.node_pools
    for applies, why in (
        (name in BUILT_IN_POOLS, "it is built in. Choose another name"),
        (not _NAME.fullmatch(name), "name it with up to 128 letters, digits, - and _"),
        (
            len(description) > MAX_DESCRIPTION_CHARACTERS,
            f"keep its description to {MAX_DESCRIPTION_CHARACTERS} characters",
        ),
        (
            is_new and len(txn.state.node_pools) >= MAX_NODE_POOLS,
            f"there are {MAX_NODE_POOLS} already. Delete some",
        ),
    ):
        if applies:
            raise ConflictError(f"cannot save the node pool {quote(name)}: {why}.")
    if is_new:
        txn.node_pools.add(NodePool(name=name, description=description, meta=meta))
    else:
        txn.node_pools.update(name, description=description, meta=meta)


def delete_pool(txn: Transaction, name: str) -> None:
    txn.state.node_pool(name)
    jobs = (view for view in txn.state.list_jobs() if view.version.job.node_pool == name)
    for applies, why in (
        (name in BUILT_IN_POOLS, "it is built in"),
        (name == txn.node.node_pool, "this node is in it. Change the agent's node_pool first"),
        (any(view.record.status != "dead" for view in jobs), "it has non-terminal jobs. Stop them"),
    ):
        if applies:
            raise ConflictError(f"cannot delete the node pool {quote(name)}: {why}.")
    txn.node_pools.delete(name)
