import pytest

from corelet.agent.config._client import ClientConfig
from corelet.agent.run._job_files import check_job_files, explain
from corelet.jobspec import JobFileError

JOB = """job "j" {
  group "g" {
    network { port "www" {} }
    task "t" {
      driver = "exec"
      config { command = "x" }
      %s
    }
  }
}
"""
TCP = 'type = "tcp"\ninterval = "1s"\ntimeout = "1s"'
GRPC = TCP.replace("tcp", "grpc")


def template(line, data="x", destination="local/x"):
    rest = {"data": data, "destination": destination}
    lines = (f'{key} = "{value}"' for key, value in rest.items() if not line.startswith(key))
    return "template {\n" + "\n".join([line, *lines]) + "\n}"


def verdict(tmp_path, block, **config):
    (path := tmp_path / "j.hcl").write_text(JOB % block)
    try:
        [one] = check_job_files([path], ClientConfig(**config), variables={}, var_files=())
    except JobFileError as error:
        return str(error)
    return explain(one.file, one.refusals)


@pytest.mark.parametrize(
    ("block", "line", "words"),
    [
        ('service { port = "www" }', 7, 'add provider = "nomad"'),
        ('service {\nport = "ww"\nprovider = "nomad"\n}', 8, "did you mean 'www'"),
        ('service {\nname = "a_b"\nprovider = "nomad"\n}', 8, "letters, digits and dashes"),
        ('service {\naddress_mode = "docker"\nprovider = "nomad"\n}', 8, "address_mode = 'docker'"),
        (f'service {{\ncheck {{\n{TCP}\n}}\nprovider = "nomad"\n}}', 8, "cannot check no port"),
        (f'service {{\ncheck {{\n{GRPC}\n}}\nprovider = "nomad"\nport = 1\n}}', 9, "type = 'grpc'"),
        (template('data = "\\n{{ key `a` }}"'), 8, "line 2: 'key' needs Consul"),
        (template('data = "{{ with secret `a` }}{{ end }}"'), 8, "'secret' needs Vault"),
        (template('data = "{{ file `a` }}"'), 8, "does not support the function 'file'"),
        (template('data = "{{ if 1 }}"'), 8, "cannot render 'local/x': line 1"),
        (template('destination = "proc/x"'), 8, "the task's /proc is the kernel's"),
        (template('destination = "alloc/logs/t.stdout.0"'), 8, "alloc/logs, which is read-only"),
        (template('destination = "../../x"'), 8, "leads out of the allocation"),
        (template('source = "../../x"'), 8, "leads out of the allocation"),
        (template('perms = "rw"'), 8, "in octal"),
        (template('change_mode = "script"'), 8, "add change_script"),
        ('meta { corelet_ready = "checks" }', 7, "prestart sidecar"),
        ('meta { corelet_prestop = "[\\"a\\", 1]" }', 7, "write a shell command"),
    ],
)
def test_a_mistake_is_shown_at_its_line(tmp_path, block, line, words):
    text = verdict(tmp_path, block)
    assert f"j.hcl:{line}:" in text and words in text


@pytest.mark.parametrize(
    "block",
    [
        template('destination = "${NOMAD_ALLOC_DIR}/x"'),
        template('destination = "/secrets/x"'),
        template('destination = "etc/x"'),
        template('destination = "x"'),
        template("env = true", destination=".env"),
        template('left_delimiter = "[["', data="{{ key }}"),
        'meta { corelet_prestop = "[ -f x ] && rm x" }',
    ],
)
def test_what_is_right_passes(tmp_path, block):
    assert verdict(tmp_path, block) == ""


def test_an_agent_may_be_told_to_register_consuls_services(tmp_path):
    assert verdict(tmp_path, 'service { port = "www" }', registers_consul_services=True) == ""
    assert "'none'" in verdict(
        tmp_path, 'service { port = "none" }', registers_consul_services=True
    )
