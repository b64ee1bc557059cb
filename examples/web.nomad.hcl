# Two backends for nginx.nomad.hcl. A new release replaces them one at a time, and is rolled back if
# it does not get healthy.
#
#     apt install busybox-static
#     corelet job run examples/web.nomad.hcl
#     corelet job run -var release=2 examples/web.nomad.hcl

variable "release" {
  type    = string
  default = "1"
}

job "web" {
  group "web" {
    count = 2

    update {
      max_parallel     = 1
      min_healthy_time = "2s"
      auto_revert      = true
    }

    # A backend leaves the service first, and answers for this long while nginx lets go of it.
    shutdown_delay = "3s"

    network {
      port "http" {}
    }

    service {
      provider = "nomad"
      name     = "web"
      port     = "http"
      check {
        type     = "http"
        path     = "/"
        interval = "1s"
        timeout  = "1s"
      }
    }

    # Your application goes here.
    task "server" {
      driver = "exec"
      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "${NOMAD_ADDR_http}", "-h", "${NOMAD_TASK_DIR}"]
      }

      resources {
        memory = 32
      }

      template {
        destination = "local/index.html"
        data        = "release ${var.release} from backend {{ env `NOMAD_ALLOC_INDEX` }}\n"
      }
    }
  }
}
