# An agent for one host. Copy this to /etc/corelet.d/, and see docs/configuration.md.
data_dir = "/var/lib/corelet"

client {
  enabled = true

  # No task runs on cpu 0, which leaves the host a cpu of its own.
  reserved {
    cores          = "0"
    memory         = 512
    reserved_ports = "22"
  }

  meta {
    rack = "r1"
  }
}

plugin "docker" {
  config {
    allow_privileged = false

    volumes {
      enabled = false
    }
  }
}
