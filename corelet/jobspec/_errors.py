"""How reading a job file fails."""


class JobFileError(Exception):
    """A job file cannot be read. The text says where, why, and what to do."""
