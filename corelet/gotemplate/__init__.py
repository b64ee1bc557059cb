"""Go templates with Nomad's functions.

To add a function, edit one place, and list it in `docs/files.md`:

- One that only computes is a row of `PURE_FUNCTIONS`, in `_functions.py`.
- One that looks something up is a `@_lookup` declaration, in `_lookups.py`.

The agent never renders: `python -m corelet.gotemplate` is the process that does, and the agent
answers its queries. `engine` is slow to import, so it is not imported here.
"""

from corelet.gotemplate._lookups import LOOKUPS, LookupContext
from corelet.gotemplate._policy import FunctionPolicy
from corelet.gotemplate._sources import (
    Answer,
    MissingVariableError,
    NoAnswerYetError,
    Query,
    QuerySource,
    RefusedTooOftenError,
    RenderError,
    ServiceSource,
    TemplateDataSource,
    VariableSource,
)
