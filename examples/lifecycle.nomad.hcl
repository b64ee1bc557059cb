# Every lifecycle hook, a reserved core and a shared neighbour. Each task prints its own cpus.
# It needs two cpus, and neither root nor Docker:
#
#     corelet run examples/lifecycle.nomad.hcl

locals {
  show_cpus = "echo \"on cpus $(awk '/Cpus_allowed_list/ {print $2}' /proc/self/status)\""

  # The stop signal reaches the shell at once only while it is in `wait`.
  until_stopped = "trap 'echo stopping; exit 0' INT TERM; while :; do sleep 1 & wait; done"
}

job "lifecycle" {
  type = "batch"

  group "demo" {
    # Runs to its end before anything else below starts.
    task "init" {
      driver = "raw_exec"
      lifecycle {
        hook = "prestart"
      }
      config {
        command = "/bin/sh"
        args    = ["-c", "${local.show_cpus}; echo 42 > ${NOMAD_ALLOC_DIR}/data/answer"]
      }
    }

    # Starts before the main task, and is stopped after it.
    task "proxy" {
      driver = "raw_exec"
      lifecycle {
        hook    = "prestart"
        sidecar = true
      }
      config {
        command = "/bin/sh"
        args    = ["-c", "${local.show_cpus}; ${local.until_stopped}"]
      }
    }

    # The main task. No other task runs on its core, not even those of its own group.
    task "solver" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args = [
          "-c",
          "${local.show_cpus}; sleep 2; echo \"the answer is $(cat ${NOMAD_ALLOC_DIR}/data/answer)\"",
        ]
      }
      resources {
        cores  = 1
        memory = 64
      }
    }

    # Runs once, after the main task has started.
    task "announce" {
      driver = "raw_exec"
      lifecycle {
        hook = "poststart"
      }
      config {
        command = "/bin/sh"
        args    = ["-c", local.show_cpus]
      }
    }

    # Starts after the main task, and is stopped after it.
    task "monitor" {
      driver = "raw_exec"
      lifecycle {
        hook    = "poststart"
        sidecar = true
      }
      config {
        command = "/bin/sh"
        args    = ["-c", "${local.show_cpus}; ${local.until_stopped}"]
      }
    }

    # Runs when all the others are over, however they ended.
    task "cleanup" {
      driver = "raw_exec"
      lifecycle {
        hook = "poststop"
      }
      config {
        command = "/bin/sh"
        args    = ["-c", local.show_cpus]
      }
    }
  }

  # It keeps off the reserved core, and gets it back once the group above is over.
  group "neighbour" {
    task "watch" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "sleep 1; ${local.show_cpus}; sleep 3; ${local.show_cpus}"]
      }
    }
  }
}
