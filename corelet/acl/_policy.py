"""Reads a policy's rules, in HCL or JSON, into the form in which Nomad's servers give them."""

from collections.abc import Collection
from typing import Any

from corelet.acl._capabilities import BLOCK_TYPES, VARIABLE_CAPABILITIES
from corelet.errors import ConflictError
from corelet.jobspec import hcl
from corelet.jobspec.hcl import Block, Body, HclError, Located, quote

MAX_RULES_CHARACTERS = 64 << 10

Rules = dict[str, Any]

_ARGUMENTS = ("policy", "capabilities")


def parse_rules(text: str) -> Rules:
    """Give the rules with every capability spelt out, or raise `ConflictError`. It blocks."""
    if len(text) > MAX_RULES_CHARACTERS:
        raise ConflictError(f"cannot read rules of over {MAX_RULES_CHARACTERS} characters")
    try:
        source = hcl.Source.of(text, "rules")
        if source.text.lstrip().startswith("{"):
            return _read(_as_body(hcl.read_json(source)))
        return _read(hcl.parse(source, hcl1=True))
    except HclError as error:
        raise ConflictError(f"cannot read the policy's rules: {error}") from None


def _read(body: Body) -> Rules:
    hcl.check_names(body, "a policy", blocks=BLOCK_TYPES)
    if not body.blocks:
        raise HclError("they allow and deny nothing. Add a block, such as namespace or node.")
    rules: Rules = dict.fromkeys(kind.wire for kind in BLOCK_TYPES.values())
    for block in body.blocks:
        kind = BLOCK_TYPES[block.type]
        if kind.label is None:
            hcl.check_labels(block, 0)
            if rules[kind.wire]:
                raise HclError(f"there is a {block.type} block already. Keep one.", block.at)
            rules[kind.wire] = _read_block(block)
            continue
        is_default = block.type == "namespace" and not block.labels
        hcl.check_labels(block, 0 if is_default else 1)
        if not kind.label.fullmatch(name := "default" if is_default else block.labels[0]):
            fix = "Write up to 128 letters, digits, dashes and *."
            raise HclError(f"{quote(name)} cannot name a {block.type}. {fix}", block.at)
        rules[kind.wire] = rules[kind.wire] or []
        rules[kind.wire].append({"Name": name, **_read_block(block)})
    return rules


def _read_block(block: Block) -> Rules:
    kind, body, is_namespace = BLOCK_TYPES[block.type], block.body, block.type == "namespace"
    arguments = _ARGUMENTS if kind.capabilities else _ARGUMENTS[:1]
    hcl.check_names(body, block.type, attributes=arguments, blocks=["variables"] * is_namespace)
    level = ""
    if "policy" in body.attributes or not kind.capabilities:
        expression = hcl.required(block, "policy")
        level = hcl.Scope().evaluate(expression, hcl.to_string)
        if level or not kind.capabilities:
            _check_among(level, kind.levels, "policy", expression.at)
    rule: Rules = {"Policy": level}
    if kind.capabilities:
        implied = ("deny",) if level == "deny" else kind.levels.get(level, ())
        rule["Capabilities"] = [*_capabilities(block, kind.capabilities), *implied] or None
    if is_namespace:
        paths = [path for variables in body.blocks for path in _read_variables(variables)]
        rule["Variables"] = {"Paths": paths} if paths else None
    return rule


def _read_variables(block: Block) -> list[Rules]:
    hcl.check_labels(block, 0)
    hcl.check_names(block.body, "variables", blocks=["path"])
    if not block.body.blocks:
        raise HclError("this variables block has no path block. Add one.", block.at)
    paths = []
    for path in block.body.blocks:
        hcl.check_labels(path, 1)
        hcl.check_names(path.body, "path", attributes=["capabilities"])
        if not (spec := path.labels[0]) or spec.startswith("/"):
            raise HclError("no variable has such a path. Write one with no leading /.", path.at)
        granted = _capabilities(path, VARIABLE_CAPABILITIES)
        if "read" in granted and "list" not in granted:
            granted.append("list")
        paths.append({"PathSpec": spec, "Capabilities": ["deny"] if "deny" in granted else granted})
    return paths


def _capabilities(block: Block, known: Collection[str]) -> list[str]:
    if (attribute := block.body.attributes.get("capabilities")) is None:
        return []
    names = list(hcl.Scope().evaluate(attribute.expression, hcl.to_strings))
    for name in names:
        _check_among(name, known, "capability", attribute.at)
    return names


def _check_among(name: str, known: Collection[str], what: str, at: hcl.Location) -> None:
    if name != "deny" and name not in known:
        choices = f" Write one of {', '.join((*known, 'deny'))}." if len(known) < 5 else ""
        message = f"there is no {what} {quote(name)} here.{choices}"
        raise HclError(message, at, misspelt=name, known=known)


def _as_body(node: Located) -> Body:
    """Give JSON the shape of the HCL that says the same."""
    attributes, blocks = {}, []
    for key, member in _members(node):
        if key in _ARGUMENTS:
            attributes[key] = hcl.Attribute(member.at, key, hcl.Literal(member.at, member.plain()))
        elif key == "path" or (key in BLOCK_TYPES and BLOCK_TYPES[key].label):
            blocks += [Block(one.at, key, (name,), _as_body(one)) for name, one in _members(member)]
        else:
            blocks.append(Block(member.at, key, (), _as_body(member)))
    return Body(attributes, tuple(blocks))


def _members(node: Located) -> list[tuple[str, Located]]:
    objects = node.value if isinstance(node.value, list) else [node]
    if not all(isinstance(one.value, dict) for one in objects):
        raise HclError("expected an object.", node.at)
    return [member for one in objects for member in one.value.items()]
