"""The java driver, with the host's real JVM."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from corelet.drivers.java import JavaDriver
from corelet.drivers.testing import DriverConformance
from integration.support.agent import open_agent, wait_until
from integration.support.running import job, mask_of, pids_of
from tests.support import require

SOURCES = {
    # The kit's tasks are shell scripts, so this runs one and passes signals on.
    "Shell": """
        public class Shell {
            static volatile Process shell;
            public static void main(String[] args) throws Exception {
                shell = new ProcessBuilder("/bin/sh", "-c", "kill -STOP $$; " + args[0])
                    .inheritIO().start();
                for (String name : new String[] {"TERM", "INT", "USR1"})
                    sun.misc.Signal.handle(new sun.misc.Signal(name), signal -> send(name));
                var stat = java.nio.file.Path.of("/proc/" + shell.pid() + "/stat");
                while (!java.nio.file.Files.readString(stat).contains(") T")) Thread.sleep(1);
                send("CONT");
                System.exit(shell.waitFor());
            }
            static void send(String name) {
                try {
                    String kill = "kill -" + name + " " + shell.pid();
                    new ProcessBuilder("/bin/sh", "-c", kill).start();
                } catch (java.io.IOException error) { throw new RuntimeException(error); }
            }
        }""",
    "Report": """
        public class Report {
            public static void main(String[] args) throws Exception {
                System.out.println(Runtime.getRuntime().availableProcessors() + " "
                    + System.getProperty("colour") + " " + String.join("|", args) + " "
                    + System.getProperty("user.name"));
                Thread.sleep(600_000);
            }
        }""",
}


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    require(os.geteuid() == 0, "needs root")
    require(shutil.which("javac"), "no javac: install default-jdk-headless")
    folder = tmp_path_factory.mktemp("classes")
    for name, source in SOURCES.items():
        (folder / f"{name}.java").write_text(source)
    subprocess.run(["javac", "-nowarn", *folder.glob("*.java")], check=True, capture_output=True)
    subprocess.run(["jar", "cfe", "app.jar", "Report", "Report.class"], check=True, cwd=folder)
    folder.chmod(0o755)
    return folder


@pytest.mark.full
class TestJava(DriverConformance):
    class driver(JavaDriver):
        async def prepare(self, run):
            shutil.copy(TestJava.classes / "Shell.class", run.dirs.local)  # As an artifact is.
            await super().prepare(run)

    @pytest.fixture(autouse=True)
    def _classes(self, classes):
        TestJava.classes = classes

    def task_config(self, script):
        # With another character set the JVM would spoil the environment that it passes on.
        options = ["-Dfile.encoding=UTF-8", "-XX:TieredStopAtLevel=1"]
        return {"class": "Shell", "class_path": "/local", "jvm_options": options, "args": [script]}


def test_a_jar_runs_on_its_core_and_outlives_the_agent(classes):
    require(len(os.sched_getaffinity(0)) >= 2, "needs two cpus")
    task = """
        volume "app" {
          type   = "host"
          source = "app"
        }
        task "t" {
          driver = "java"
          config {
            jar_path    = "/app/app.jar"
            jvm_options = ["-Dcolour=${NOMAD_TASK_NAME}"]
            args        = ["a b", "c"]
          }
          constraint {
            attribute = "${attr.driver.java.version}"
            operator  = "version"
            value     = ">= 11"
          }
          volume_mount {
            volume      = "app"
            destination = "/app"
          }
          resources { cores = 1 }
        }"""
    binds = "\n".join(f'"{path}" = "{path}"' for path in ("/etc", "/lib", "/lib64", "/usr"))
    config = (
        f'client {{\n host_volume "app" {{ path = "{classes}" }}\n chroot_env {{\n{binds}\n}}\n}}'
    )
    with open_agent(config=config) as agent:
        alloc = agent.run(job("java-jar", task, type="system"))
        assert wait_until(lambda: agent.logs(alloc["ID"], "t")) == "1 t a b|c nobody\n"
        [pid] = pids_of("java-jar")
        assert len(mask_of(pid)) == 1
        assert b"\0-XX:ActiveProcessorCount=1\0" in Path(f"/proc/{pid}/cmdline").read_bytes()
        attributes = agent.node()["Attributes"]
        assert "Runtime Environment" in attributes["driver.java.runtime"]
        assert " VM " in attributes["driver.java.vm"]

        agent.kill()
        agent.start()
        assert "driver.java.version" in agent.node()["Attributes"]
        [stub] = agent.allocs("java-jar")
        assert (stub["DesiredStatus"], pids_of("java-jar")) == ("run", [pid])
