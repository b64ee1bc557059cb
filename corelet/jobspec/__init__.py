"""Reads job files, in HCL2 or JSON, into Nomad's wire data, and finds their `${...}` references."""

from typing import TYPE_CHECKING

from corelet.jobspec._errors import JobFileError
from corelet.jobspec.references._find import (
    REFERENCE,
    RuntimeReference,
    Stage,
    exported_name,
    is_nomad_name,
    meta_keys_by_name,
    name_of,
    names_in,
    references_in,
)
from corelet.jobspec.references._possible_names import template_names

if TYPE_CHECKING:
    from corelet.jobspec._job_file import JobFile, load_job, load_jobs, parse_job
else:

    def __getattr__(name):
        """Load the reader at its first use. An agent is sent most jobs as JSON."""
        if name not in ("JobFile", "load_job", "load_jobs", "parse_job"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from corelet.jobspec import _job_file

        return getattr(_job_file, name)
