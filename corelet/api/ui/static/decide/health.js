// Judges events, tasks and allocations. A tone is "bad", "warn", "good" or "plain".

export const RECENT_MS = 5 * 60e3; // A task that runs again is failing for this long after a crash.

const HOOKS = ["prestart", "main", "poststart", "poststop"];
const FAILURES = [
  "Driver Failure",
  "Setup Failure",
  "Failed Validation",
  "Failed Artifact Download",
  "Disk Resources Exceeded",
];
const WARNINGS = ["Task hook failed", "Alloc Unhealthy"];

export const isOver = (alloc) => ["complete", "failed"].includes(alloc.ClientStatus);

export const inStartOrder = (tasks) =>
  tasks.toSorted((left, right) => HOOKS.indexOf(left.Hook) - HOOKS.indexOf(right.Hook));

export const roleOf = (task) => (task.IsSidecar ? `${task.Hook} sidecar` : task.Hook);

// The task's events, each with its tone.
export function judgedEvents(task) {
  return task.Events.map((event, index) => {
    const isBad =
      event.FailsTask ||
      FAILURES.includes(event.Type) ||
      (event.Type === "Terminated" && isCrash(task.Events, index));
    return { ...event, tone: isBad ? "bad" : WARNINGS.includes(event.Type) ? "warn" : "plain" };
  });
}

// An exit that was asked for is no crash, whatever its code. An exit with 0 is one if it had to be
// made good by a restart.
function isCrash(events, index) {
  const [{ Details }, next] = [events[index], events[index + 1]];
  if (Details.oom_killed === "true") return true;
  const cause = events.slice(0, index).findLast(({ Type }) => ["Started", "Killing", "Restart Signaled"].includes(Type));
  // Only ten events are kept, so the cause may be gone, and then what came next must tell.
  const wasAskedFor = cause ? cause.Type !== "Started" : next?.Type === "Killed" || next?.Details.start_delay === "0";
  return !wasAskedFor && (Details.exit_code !== "0" || ["Restarting", "Not Restarting"].includes(next?.Type));
}

// The event that says why the task last failed. "Not Restarting" only says that it gave up.
export function lastFailure(task) {
  const failures = judgedEvents(task).filter(({ tone }) => tone === "bad");
  return failures.findLast(({ Type }) => Type !== "Not Restarting") ?? failures.at(-1);
}

export function isFailing(task, now) {
  if (task.State === "dead") return task.Failed;
  const failure = lastFailure(task);
  if (!failure) return false;
  return task.StartedAt <= failure.Time || now - failure.Time < RECENT_MS;
}

export const failingTasks = (alloc, now) => alloc.Tasks.filter((task) => isFailing(task, now));

export const failingChecks = (alloc) =>
  alloc.Services.flatMap((service) =>
    service.Checks.filter(({ Status }) => Status === "failure").map((check) => ({ service, check })),
  );

export function taskStatus(task, now) {
  if (task.Failed) return { label: "failed", tone: "bad" };
  if (isFailing(task, now)) return { label: "failing", tone: "bad" };
  if (task.State === "dead") return { label: "ended", tone: "plain" };
  return { label: task.State, tone: task.State === "running" ? "good" : "warn" };
}

export function allocStatus(alloc, now) {
  const isWanted = alloc.DesiredStatus === "run";
  if (alloc.ClientStatus === "failed") return { label: "failed", tone: "bad" };
  if (isOver(alloc)) return { label: isWanted ? "complete" : "stopped", tone: "plain" };
  if (!isWanted) return { label: "stopping", tone: "plain" };
  if (failingTasks(alloc, now).length) return { label: "failing", tone: "bad" };
  if (failingChecks(alloc).length) return { label: "unhealthy", tone: "bad" };
  return { label: alloc.ClientStatus, tone: alloc.ClientStatus === "running" ? "good" : "warn" };
}

// The part of a view that opens a task: by default a failing one, and then on its stderr.
export function opening(alloc, now, name = "") {
  const task =
    alloc.Tasks.find(({ Name }) => Name === name) ??
    failingTasks(alloc, now)[0] ??
    alloc.Tasks.find(({ Hook }) => Hook === "main") ??
    alloc.Tasks[0];
  return { alloc: alloc.ID, task: task.Name, log: isFailing(task, now) ? "stderr" : "stdout" };
}
