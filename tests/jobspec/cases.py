"""Expressions and their values. The integration tests put the same ones to Nomad."""

# ruff: noqa: E501

LANGUAGE = {
    "1 + 2 * 3 - 4 / 8": 6.5,
    "[10 - 2 - 3, -5 % 3, 5.5 % 2, -(1 + 1), 1e3, 1/3 * 3]": [5, -2, 1.5, -2, 1000, 1],
    '"${0.1 + 0.2} ${1e30} ${1e-7}"': "0.3 1000000000000000000000000000000 0.0000001",
    "[1e30, 0.00001, 1e-7, 9223372036854775807]": [1e30, 0.00001, 1e-7, 2**63 - 1],
    '[!!true, 1 < 2 == true, true || false && false, "2" >= 2]': [True, True, True, True],
    '[1 == "1", 1 == true, null == null, [1] == [1], {a = 1} != {a = 1}]': [
        False, False, True, True, False,
    ],
    "false ? 1 : false ? 2 : 3": 3,
    '[true ? 1 : "a", true ? [1] : ["a", "b"], true ? 1 : [][0], false ? null : 2]': [
        "1", ["1"], 1, 2,
    ],
    "/* c */ 1 # d": 1,
    "[\n1, // one\n2,\n]": [1, 2],
    '({ a = 1, "b c" : 2\n (upper("d")) = 3\n 4 = 5, true = 6 })': {
        "4": 5, "D": 3, "a": 1, "b c": 2, "true": 6,
    },
    "{ a = { b = 1 } }": [{"a": {"b": 1}}],
    '[[1, [2]][1][0], [[7]].0[0], {a = {b = 3}}.a["b"], [5]["0"]]': [2, 7, 3, 5],
    "[{a = [1, 2]}, {a = [3, 4]}][*].a[0]": [1, 3],
    "[{a = [1, 2]}, {a = [3, 4]}].*.a[0]": [1, 2],
    '["x"[*], null[*]]': [["x"], []],
    '[for k, v in {b = 1, a = 2} : "${k}${v}"]': ["a2", "b1"],
    "[for i, v in [5, 6, 7] : i * v if v != 6]": [0, 14],
    '{for v in ["ab", "ac", "b"] : substr(v, 0, 1) => v...}': {"a": ["ab", "ac"], "b": ["b"]},
    '{\n for v in ["a"] :\n v => 1\n}': {"a": 1},
    r'"\t\"\\ \u00e9 e\u0301 \U0001F600 <&>"': '\t"\\ \u00e9 \u00e9 \U0001f600 <&>',
    '"$${a} $$${1} $$ $ % %%{b} $${"': "${a} $${1} $$ $ % %{b} ${",
    '"${[1]}"': [1],
    '"a ${~ "b" ~} c ${"d${1}"}"': "abc d1",
    '"${\n1 +\n2\n}x"': "3x",
    '"%{ if 1 > 2 }a%{ else }b%{ endif }%{ if false }c%{ endif }"': "b",
    '"%{ for i, v in ["a", "b"] ~} ${i}=${v}, %{~ endfor }"': "0=a,1=b,",
    '"${attr.unique.network.ip-address}:${ NOMAD_PORT_http }"': (
        "${attr.unique.network.ip-address}:${ NOMAD_PORT_http }"
    ),
    '["${meta["a b"]}", node.class, "${a.0}${a[1].b}"]': [
        '${meta["a b"]}', "${node.class}", "${a.0}${a[1].b}",
    ],
    '{ "${NOMAD_X}" = 1 }': [{"${NOMAD_X}": 1}],
    '<<EOT\n a\\n "b"\n $${c} ${1}\nEOTX\n  EOT': ' a\\n "b"\n ${c} 1\nEOTX\n',
    "<<EOT\nEOT": "",
    "<<-EOT\n    a\n\n      b ${1}\n \n    EOT": "a\n\n  b 1\n \n",
    "<<-EOT\n  a\n${1}\n  EOT": "  a\n1\n",
    "<<-EOT\n\ta\n\t\tb\n\tEOT": "a\n\tb\n",
    "<<-EOT\n  %{ for v in [1, 2] ~}\n  n ${v}\n  %{ endfor ~}\n  EOT": "  n 1\n  n 2\n",
    "<<EOT\na\n%{~ if true ~}\n b\n%{~ endif }\nEOT": "a b\n",
    "upper(<<A\nx\nA\n)": "X\n",
}  # fmt: skip

FUNCTIONS = {
    "[abs(-2), ceil(1.2), floor(-1.2), signum(-3), max(1, 3), min([4, 2]...)]": [2, 2, -2, -1, 3, 2],
    '[log(8, 2), pow(2, 0.5), parseint("-fF", 16), parseint("Z", 62)]': [3, 2**0.5, -255, 61],
    '[chomp("a\\r\\n\\n"), indent(2, "a\\nb"), join("-", [1], ["b"])]': ["a", "a\n  b", "1-b"],
    '[lower("ÀB"), upper("aß"), title("a b-c d_e o\'x")]': ["àb", "Aß", "A B-C D_e O'X"],
    '[replace("a/b/", "/b/", "x"), replace("ab", "", "-")]': ["ax", "-a-b-"],
    'regex_replace("é1 b22", "(?P<l>\\\\pL)([[:digit:]]+)", "$2$${l}$$ $9")': "1é$  22b$ ",
    '[regex_replace("baac", "a*", "-"), regex_replace("a\\n", "$", "!")]': ["-b-c-", "a\n!"],
    '[reverse("abc"), strrev("x\\u0301y"), strlen("x\\u0301🇫🇷🇩🇪")]': ["cba", "yx\u0301", 3],
    '[split(",", "a,,b"), split("", "ab"), split(",", "")]': [["a", "", "b"], ["a", "b"], [""]],
    '[substr("hello", 1, 3), substr("hello", -2, -1), substr("hi", 5, 1)]': ["ell", "lo", ""],
    '[trim("?!a?", "!?"), trim("aa", "a"), trimspace(" a\\n")]': ["a", "", "a"],
    '[trimprefix("aab", "a"), trimsuffix("abb", "b")]': ["ab", "ab"],
    'format("%v %#v %v %v %q %t %% %.2s|%-4s|%4s", [1], "a", null, true, "a", true, "xyz", "b", 1)': (
        '[1] "a" null true "a" true % xy|b   |   1'
    ),
    'format("%05d %+d %x %#X %o %b %.3d", -42, 1, 255, 255, 8, 5, 7)': "-0042 +1 ff 0XFF 10 101 007",
    'format("%6.2f %f %e %.1E %e", 3.14159, 1, 1234.5, 0.00012, 0)': (
        "  3.14 1.000000 1.234500e+03 1.2E-04 0.000000e+00"
    ),
    'format("%g %g %.3g %v %v %v", 1e21, 0.00001, 1234.5, 100000, 12345678, 1.5)': (
        "1e+21 1e-05 1.23e+03 100000 1.2345678e+07 1.5"
    ),
    'format("%[2]s %[1]s %s", "a", "b")': "b a b",
    'formatlist("%s=%s", ["a", "b"], 1)': ["a=1", "b=1"],
    "[chunklist([1, 2, 3], 2), chunklist([1], 0)]": [[[1, 2], [3]], [[1]]],
    '[coalesce(null, "", "a"), coalesce(1, "a"), coalescelist([], [1])]': ["", "1", [1]],
    '[compact(["a", "", null]), concat([1], ["a"])]': [["a"], [1, "a"]],
    '[contains([1], 1), contains([1], "1"), contains([1], true)]': [True, False, False],
    '[distinct([2, "2", 1]), element([1, 2], 3), index([5, 6], 1)]': [["2", "1"], 2, 6],
    "[flatten([1, [[2], []]]), keys({b = 1, a = 2}), values({b = 1, a = 2})]": [
        [1, 2], ["a", "b"], [2, 1],
    ],
    '[length([7]), lookup({a = 1}, "a", 2), lookup({}, "a", 2)]': [1, 1, 2],
    "merge({a = 1, b = 1}, null, {b = 2})": {"a": 1, "b": 2},
    "[range(2), range(3, 1), range(0, 1, 0.4), range(0)]": [[0, 1], [3, 2], [0, 0.4, 0.8], []],
    "[setunion([3, 10], [3, 1]), setintersection([1, 2], [2, 3])]": [[1, 3, 10], [2]],
    'setproduct([1, "a"], [2])': [["1", 2], ["a", 2]],
    '[for k, v in setunion(["b", "a"]) : k]': ["a", "b"],
    '[slice([1, 2, 3], 1, 2), sort([9, 10]), zipmap(["a"], [1])]': [[2], ["10", "9"], {"a": 1}],
    '[try({}.a, [][0], 3), can({}.a), can(1)]': [3, False, True],
    '[convert("1", number), convert([2, 1, 2], set(string))]': [1, ["1", "2"]],
    'convert({a = 1, b = ["true"]}, object({b = tuple([bool])}))': {"b": [True]},
    '[base64encode("é"), base64decode("w6k="), urlencode("a b/~*")]': ["w6k=", "é", "a+b%2F~%2A"],
    'csvdecode("a,b\\n1,\\"x,y\\"\\n")': [{"a": "1", "b": "x,y"}],
    'jsondecode("{\\"a\\": [1.5, null, true]}")': {"a": [1.5, None, True]},
    'jsonencode({b = "<é", a = [1e-7, null]})': '{"a":[0.0000001,null],"b":"\\u003cé"}',
    'yamldecode("a: &x {b: [yes, 010, 1e3, 0x1f, \'1\', ~, 1:30]}\\nc:\\n  <<: *x\\n  d: 2001-01-01").c': {
        "b": [True, 10, 1000, 31, "1", None, "1:30"], "d": "2001-01-01T00:00:00Z",
    },
    'yamlencode({a = [1, {b = "x\\ny"}, [true]], c = {}, d = null, e = "é"})': (
        '"a":\n- 1\n- "b": |-\n    x\n    y\n- - true\n"c": {}\n"d": null\n"e": "é"\n'
    ),
    '[yamlencode("a"), yamlencode(1)]': ['"a"\n', "1\n...\n"],
    '[for h in [md5("a"), sha1("a"), sha256("a"), sha512("a")] : substr(h, 0, 8)]': [
        "0cc175b9", "86f7e437", "ca978112", "1f40fc92",
    ],
    '[uuidv5("dns", "a"), strlen(uuidv4())]': ["4f3f2898-69e3-5a0d-820a-c4e87987dbce", 36],
    'formatdate("EEE D MMM YYYY hh:mm:ss ZZZ Z \'o\'\'c\' H aa", "2020-01-02T15:04:05Z")': (
        "Thu 2 Jan 2020 15:04:05 UTC Z o'c 3 pm"
    ),
    'formatdate("EEEE MMMM YY-MM-DD ZZZ ZZZZZ AA", "2020-01-02T00:04:05-01:30")': (
        "Thursday January 20-01-02 -0130 -01:30 AM"
    ),
    'timeadd("2020-12-31T23:00:00Z", "1.5h")': "2021-01-01T00:30:00Z",
    '[cidrhost("10.0.0.9/24", -2), cidrnetmask("10.0.0.0/12"), cidrsubnet("fd00::/48", 16, 10)]': [
        "10.0.0.254", "255.240.0.0", "fd00:0:0:a::/64",
    ],
    'cidrsubnets("10.1.0.0/16", 4, 8, 4)': ["10.1.0.0/20", "10.1.16.0/24", "10.1.32.0/20"],
    '[basename("a/b/"), dirname("a/b"), dirname("a"), abspath("/a/../b"), pathexpand("/~")]': [
        "b", "a", ".", "/b", "/~",
    ],
    '[file("data/a.txt"), filebase64("data/a.txt")]': ["${x}\r\n", "JHt4fQ0K"],
    '[fileexists("data/a.txt"), fileexists("none")]': [True, False],
    '[fileset("data", "*.txt"), fileset(".", "**/{a,b}.t?t")]': [
        ["a.txt"], ["data/a.txt", "data/in/b.txt"],
    ],
}  # fmt: skip

CASES = LANGUAGE | FUNCTIONS


def write_job(folder, expressions):
    """A job whose one task has the expressions in its config, as v0, v1 and so on."""
    (folder / "data/in").mkdir(parents=True, exist_ok=True)
    (folder / "data/a.txt").write_bytes(b"${x}\r\n")
    (folder / "data/in/b.txt").touch()
    lines = "".join(f"v{count} = {each}\n" for count, each in enumerate(expressions))
    path = folder / "job.nomad.hcl"
    path.write_text(f'job "j" {{\ntask "t" {{\nconfig {{\n{lines}}}\n}}\n}}\n')
    return path


def config_of(wire):
    return wire["TaskGroups"][0]["Tasks"][0]["Config"]
