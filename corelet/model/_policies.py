"""The parts of a job that say where it runs, and when it restarts, moves or is updated."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

SECOND = 1_000_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE


@attrs.frozen(kw_only=True)
class Constraint:
    l_target: str = ""
    r_target: str = ""
    operand: str = ""

    def __str__(self) -> str:
        return f"{self.l_target} {self.operand} {self.r_target}"


@attrs.frozen(kw_only=True)
class Affinity:
    l_target: str = ""
    r_target: str = ""
    operand: str = ""
    weight: int = 50


@attrs.frozen(kw_only=True)
class SpreadTarget:
    value: str = ""
    percent: int = 0


@attrs.frozen(kw_only=True)
class Spread:
    attribute: str = ""
    weight: int = 50
    spread_target: tuple[SpreadTarget, ...] = ()


@attrs.frozen(kw_only=True)
class RestartPolicy:
    """The defaults are a service job's."""

    attempts: int = 2
    interval_ns: int = 30 * MINUTE
    delay_ns: int = 15 * SECOND
    mode: Literal["fail", "delay"] = "fail"
    render_templates: bool = False


@attrs.frozen(kw_only=True)
class ReschedulePolicy:
    """The defaults are a service job's."""

    attempts: int = 0
    interval_ns: int = 0
    delay_ns: int = 30 * SECOND
    delay_function: str = "exponential"
    max_delay_ns: int = HOUR
    unlimited: bool = True


@attrs.frozen(kw_only=True)
class UpdateStrategy:
    stagger_ns: int = 30 * SECOND
    max_parallel: int = 1
    health_check: Literal["checks", "task_states", "manual"] = "checks"
    min_healthy_time_ns: int = 10 * SECOND
    healthy_deadline_ns: int = 5 * MINUTE
    progress_deadline_ns: int = 10 * MINUTE
    auto_revert: bool = False
    auto_promote: bool = False
    canary: int = 0


@attrs.frozen(kw_only=True)
class JobUpdate:
    """What a job keeps of its own `update` block. The whole block is merged into each group."""

    stagger_ns: int = 0
    max_parallel: int = 0


@attrs.frozen(kw_only=True)
class MigrateStrategy:
    max_parallel: int = 1
    health_check: Literal["checks", "task_states", ""] = "checks"
    min_healthy_time_ns: int = 10 * SECOND
    healthy_deadline_ns: int = 5 * MINUTE


@attrs.frozen(kw_only=True)
class DisconnectStrategy:
    lost_after_ns: int = 0
    stop_on_client_after_ns: int | None = None
    replace: bool = True
    reconcile: str = "best_score"


@attrs.frozen(kw_only=True)
class ScalingPolicy:
    type: str = "horizontal"
    min: int = 0
    max: int = 0
    enabled: bool = True
    policy: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Periodic:
    enabled: bool = True
    spec: str = ""
    specs: tuple[str, ...] = ()
    spec_type: str = "cron"
    prohibit_overlap: bool = False
    time_zone: str = "UTC"


@attrs.frozen(kw_only=True)
class ParameterizedJob:
    payload: Literal["optional", "required", "forbidden"] = "optional"
    meta_required: tuple[str, ...] = ()
    meta_optional: tuple[str, ...] = ()
