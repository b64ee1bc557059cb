"""Awkward values, and ways to damage sound input."""

import copy

WORDS = [
    *("", " ", "a", "t", "g", "A.b-c_d", "\xe9", "e\u0301", "\U0001f600", "\xdf", "\u0130"),
    *("\u0663", "\xb2", "\u2028", "\n", "a\r\nb", "\t", "\x1b[2J", "\x7f", "a\x00b", "\\", '"'),
    *("'", "%", "*", "(", "[a", "{{", "}}", "0", "1", "-1", "+1", "1.5", "1e9", "0x10", "08"),
    *("644", "65536", "9" * 30, "9" * 5000, "true", "1s", "-1s", "0s", "1h30m", "9999999999h"),
    *(".s", "1-3", "3-1", "0,2", "0-99999", "1,,2", "-", "/", ".", "..", "../x", "/a/b", "local/x"),
    *("a:b", "a:b:ro", ":", "::", "a=b", "x" * 300, "~", "${", "${a}", "$${a}", "${meta.a}"),
    *("${NOMAD_PORT_http}", "${attr.cpu.numcores}", "%{", "$1", "10.0.0.0/8", "10.0.0.1", "::1"),
    *("::/0", "::1%a/64", "[::1]:80", "a:80", "a:99999", "[::", "http://a/b.tgz", "http://["),
    *("http://a:x/", "git::https://a/b?ref=c", "md5:00", "file:x", "* * * * *", "@daily"),
    *("0 0 30 2 *", "*/0 * * * *", "0 0 L * 1#9", "UTC", "Europe/Paris", "2020-01-01T00:00:00Z"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:60Z", "YYYY-MM'a", "%v", "%d%s", "%5.2f"),
    *("%[2]q", "%#x", "%.0g", "%e", "%t", "YQ==", "a,b\n1,2", '{"a": [1]}', "a: [1, {b: c}]"),
    *("- &a [*a]", "!!binary a", "? [a]\n: b", "a: 2020-13-45", "<<: 1", ".inf", "!!int a"),
    *("!!float ''", "!!timestamp a", "!!bool a", "0o9", "1_0", "1:2", "(a)|(?P<n>b)*"),
    *(">= 1.2, < 2", "~> 1", "regexp", "version", "semver", "set_contains", "distinct_property"),
    *("service", "batch", "system", "sysbatch", "bridge", "host", "none", "nomad", "consul"),
    *("http", "tcp", "script", "signal", "restart", "SIGHUP", "prestart", "poststop", "docker"),
    *("raw_exec", "exec", "require", "prefer", "checks", "fail", "delay", "required", "a/gpu"),
    *("root", "dir"),
]
NUMBERS = [0, 1, 2, 3, -1, 10, 101, 65536, 10**9, 10**12, 2**31, 2**63 - 1, -(2**63), 2**64, 10**99]
_FRAGMENTS = [
    *'{}[]()"\\\n.,:?=*-+~#!<>&|%$ a01\0é\r\t\ufeff\udc80',
    *("${", "%{", "~}", "<<E\n", "<<-E\n", "\nE\n", "for ", " in ", " if ", "null", "...", "/*"),
    *("=>", "[*]", ".*", "\\u", "\\U", "\\ud800", "1e", "dynamic ", "content {", "%{ endif }"),
]


def draw_value(rng, depth=2):
    match rng.randrange(8 if depth else 6):
        case 0:
            return rng.choice([None, True, False, 0.5, -1e300, 1e-300])
        case 1 | 2:
            return rng.choice(NUMBERS)
        case 3 | 4 | 5:
            return draw_word(rng)
        case 6:
            return [draw_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {draw_word(rng): draw_value(rng, depth - 1) for _ in range(rng.randrange(3))}


def draw_word(rng):
    word = rng.choice(WORDS)
    return word + rng.choice(WORDS) if rng.random() < 0.15 else word


def damage_text(rng, text):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, other = rng.randint(0, len(text)), rng.randint(0, len(text))
        patch = rng.choice(["", rng.choice(_FRAGMENTS), text[other : other + rng.randrange(40)]])
        text = text[:start] + patch + text[start + rng.choice([0, 0, 1, 3, 20]) :]
    return text


def damage_bytes(rng, data):
    for _ in range(rng.choice([0, 1, 1, 3])):
        start = rng.randint(0, len(data))
        data = data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.randrange(3) :]
    return data


def damage_tree(rng, tree):
    """A copy in which one member, at any depth, is replaced or gone."""
    tree = copy.deepcopy(tree)
    places, containers = [], [tree]
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    if places:
        container, key = rng.choice(places)
        container[key] = draw_value(rng)
        if rng.random() < 0.2:
            del container[key]
    return tree
