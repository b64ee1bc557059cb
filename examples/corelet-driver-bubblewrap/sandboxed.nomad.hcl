job "sandboxed" {
  group "main" {
    task "pinned" {
      driver = "bubblewrap"

      config {
        command = "/bin/sh"
        args    = ["-c", "while :; do grep Cpus_allowed_list /proc/self/status; sleep 1; done"]
      }

      resources {
        cores  = 1
        memory = 64
      }
    }
  }
}
