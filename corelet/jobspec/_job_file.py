"""Loads a job file, in HCL or in JSON."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corelet.jobspec import hcl
from corelet.jobspec._errors import JobFileError
from corelet.jobspec._schema import LITERALS
from corelet.jobspec.hcl import HclError, Located, Source
from corelet.jobspec.reader._from_hcl import job_from_hcl
from corelet.jobspec.reader._from_json import job_from_json
from corelet.jobspec.reader._variables import VariableSources, declared_names, is_json, job_scope
from corelet.jobspec.references._file_checks import FileChecks, WrittenReferences

if TYPE_CHECKING:
    from corelet.model import Problem

MAX_SHOWN_MISTAKES = 20


class JobFile:
    """A job as Nomad's wire data, which remembers where each value was written."""

    def __init__(self, job: Located, written: WrittenReferences) -> None:
        self._written = written
        self._job = job
        # The job to submit. Each task also lists the names that its config wrote as `$${name}`.
        self.runnable: dict[str, Any] = job.plain()
        # The job exactly as Nomad's own parser gives it.
        self.wire: dict[str, Any] = job.plain()
        for group in self.wire["TaskGroups"] or ():
            if group["Volumes"]:
                group["Volumes"] = dict(sorted(group["Volumes"].items()))
            for task in group["Tasks"] or ():
                task.pop(LITERALS, None)

    def to_json(self) -> str:
        """Gives what `nomad job run -output` prints, without the last newline."""
        return hcl.write_json({"Job": self.wire}, indent="    ")

    def explain(self, problem: "Problem") -> str:
        """Shows a problem at the line that wrote its field, or the nearest block around it."""
        # Advice is indented lines after a colon. Any other line break is shown escaped.
        message, *advice = problem.message.split("\n")
        if not (message.endswith(":") and all(line.startswith("  ") for line in advice)):
            message, advice = problem.message, []
        return self._job.nearest(problem.path).at.render(message, advice)

    def check(self, environ: Collection[str] = ()) -> None:
        """Rejects what Nomad would let through by accident, such as a misspelt reference.

        `environ` names the variables that a task might inherit.
        """
        found = FileChecks(self._job, self._written, environ).mistakes(self.runnable)
        if mistakes := list(itertools.islice(found, MAX_SHOWN_MISTAKES + 1)):
            more = ["and more"] if len(mistakes) > MAX_SHOWN_MISTAKES else []
            raise JobFileError("\n".join([*dict.fromkeys(mistakes[:MAX_SHOWN_MISTAKES]), *more]))


def load_job(
    path: Path,
    *,
    variables: Mapping[str, str] = {},
    var_files: Sequence[Path] = (),
    environ: Mapping[str, str] = {},
) -> JobFile:
    """Reads a job from disk. Functions such as `file` read from the job's own folder."""
    return load_jobs([path], variables=variables, var_files=var_files, environ=environ)[0]


def load_jobs(
    paths: Sequence[Path],
    *,
    variables: Mapping[str, str] = {},
    var_files: Sequence[Path] = (),
    environ: Mapping[str, str] = {},
) -> list[JobFile]:
    """Reads several jobs from disk. A variable is set in those that declare it."""
    with _rendered_errors():
        texts = [Source.read(path) for path in paths]
        bodies = [hcl.parse(text) for text in texts if len(texts) > 1 and not is_json(text)]
        declared = frozenset(name for body in bodies for name in declared_names(body))
        files = [Source.read(path) for path in var_files]
        inputs = VariableSources(environ, files, variables, declared)
        return [_read(text, inputs, path.parent) for text, path in zip(texts, paths, strict=True)]


def parse_job(
    text: str, *, filename: str, variables: Mapping[str, str] = {}, var_text: str = ""
) -> JobFile:
    """Reads a job that came from elsewhere, and so may not look at this host's files."""
    with _rendered_errors():
        files = [Source.of(var_text, "<variables>")] if var_text else []
        return _read(Source.of(text, filename), VariableSources({}, files, variables), None)


@contextmanager
def _rendered_errors() -> Iterator[None]:
    try:
        yield
    except HclError as error:
        raise JobFileError(str(error)) from None


def _read(source: Source, inputs: VariableSources, folder: Path | None) -> JobFile:
    if is_json(source):
        if (inputs.arguments or inputs.files) and not inputs.of_other_jobs:
            raise HclError("a JSON job has no variables. Drop -var and -var-file.", source.at(0))
        return JobFile(job_from_json(source), WrittenReferences())
    body = hcl.parse(source)
    hcl.check_names(body, "a job file", blocks=("job", "variable", "variables", "locals"))
    jobs = [block for block in body.blocks if block.type == "job"]
    if not jobs:
        raise HclError('there is no job in this file. Add job "NAME" { }.', source.at(0))
    if len(jobs) > 1:
        raise HclError("a file holds one job. Move this one to its own file.", jobs[1].at)
    scope = hcl.Scope(functions=hcl.standard_functions(folder), passes_unknown_names=True)
    scope, escaped = job_scope(body, inputs, scope)
    return JobFile(job_from_hcl(jobs[0], scope, escaped), WrittenReferences(body, escaped))
