# Traefik in front of every Consul service that is tagged "traefik.enable=true", such as the one in
# shop.nomad.hcl. It watches Consul's catalogue, so it needs no reload when a backend comes or goes.
#
# The agent needs a `consul` block, and `traefik` in /usr/local/bin. Where Consul has ACLs, it also
# needs `service_identity` and `task_identity` there: see docs/consul.md.
#
#     corelet job run -var port=8080 examples/traefik.nomad.hcl

variable "port" {
  type    = number
  default = 8080
}

variable "consul_address" {
  type    = string
  default = "127.0.0.1:8500"
}

job "traefik" {
  group "traefik" {
    network {
      port "http" {
        static = var.port
      }
    }

    task "traefik" {
      driver = "exec"

      # Where Consul has ACLs, this gives Traefik a token of its own, in CONSUL_HTTP_TOKEN.
      consul {}

      config {
        command = "traefik"
        args = [
          "--entrypoints.web.address=${NOMAD_ADDR_http}",
          "--providers.consulcatalog.endpoint.address=${var.consul_address}",
          "--providers.consulcatalog.exposedbydefault=false",
          # A backend that has left must be dropped within its shutdown_delay.
          "--providers.consulcatalog.watch=true",
          "--providers.providersthrottleduration=200ms",
          "--global.checknewversion=false",
          "--global.sendanonymoususage=false",
        ]
      }

      resources {
        memory = 256
      }
    }
  }
}
