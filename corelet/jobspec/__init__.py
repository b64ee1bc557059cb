"""Job files, in HCL2 or JSON, as Nomad's wire data."""

from corelet.jobspec._job_file import JobFile, JobFileError, load_job, load_jobs, parse_job

__all__ = ["JobFile", "JobFileError", "load_job", "load_jobs", "parse_job"]
