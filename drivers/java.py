"""The `java` driver: the host's JVM, in the same sandbox as an `exec` task."""

import posixpath
import re

import attrs

from corelet.drivers import DriverError, Fingerprint, Host, Program, TaskRun
from corelet.drivers.exec import ExecPluginConfig, SandboxConfig, SandboxDriver
from corelet.drivers.host_program import VersionProbe, find_program

_MISSING = "there is no java on the agent's PATH. Install a Java runtime"
# The JVM may print notices first, such as "Picked up JAVA_TOOL_OPTIONS".
_VERSION = re.compile(r'^\w+ version "(?P<version>[^"]+)".*\n(?P<runtime>.+)\n(?P<vm>.+)', re.M)


@attrs.frozen(kw_only=True)
class JavaConfig(SandboxConfig):
    class_: str = ""
    class_path: str = ""
    jar_path: str = ""
    jvm_options: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        if not (self.class_ or self.jar_path):
            raise ValueError('cannot tell what to run: set "jar_path" or "class"')


class JavaDriver(SandboxDriver[JavaConfig]):
    name = "java"
    task_config = JavaConfig

    def __init__(self, config: ExecPluginConfig, host: Host) -> None:
        super().__init__(config, host)
        self._probe = VersionProbe("-version", host.state_dir)
        self._java = (
            "/usr/bin/java"  # Until `prepare` has looked. An adopted run has no use for it.
        )

    async def fingerprint(self) -> Fingerprint:
        if not (java := await find_program("java")):
            return Fingerprint(healthy=False, detected=False, reason=_MISSING)
        if not (sandbox := await super().fingerprint()).healthy:
            return sandbox
        match = _VERSION.search(await self._probe.ask(java))
        return Fingerprint(healthy=True, attributes=match.groupdict() if match else {})

    async def prepare(self, run: TaskRun[JavaConfig]) -> None:
        if not (java := await find_program("java")):
            raise DriverError(f"cannot start the task: {_MISSING}")
        self._java = java

    def program(self, run: TaskRun[JavaConfig]) -> Program:
        task, argv = run.config, [self._java]
        if cores := len(run.cgroup.reserved):  # First, so that the job's own option wins.
            argv += [f"-XX:ActiveProcessorCount={cores}"]
        argv += task.jvm_options
        argv += ["-jar", task.jar_path] if task.jar_path else []
        argv += [task.class_] if task.class_ else []
        program = self.sandboxed(run, *argv, *task.args, also_binds=self._home_to_mount())
        class_path = {"CLASSPATH": task.class_path} if task.class_path else {}
        return attrs.evolve(program, env={**program.env, **class_path})

    def _home_to_mount(self) -> list[str]:
        """Name a JDK that is installed outside /usr, unless the operator says what tasks see."""
        home = posixpath.dirname(posixpath.dirname(self._java))
        is_own_folder = home.count("/") > 1 and re.search("jdk|jre|java|jvm", home, re.I)
        return [home] if is_own_folder and not self.host.chroot_env else []
