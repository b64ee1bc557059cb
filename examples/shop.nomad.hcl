# Two backends for traefik.nomad.hcl, which count their visitors in Redis. They find Redis in Consul,
# and all three get its password from Vault. A new release starts beside the old one, which stops only
# once the new one is healthy, so no request fails.
#
# The agent needs a `consul` and a `vault` block, and Vault must be set up as in docs/vault.md.
#
#     apt install busybox-static redis-server
#     vault kv put -mount=secret default/shop/db password=$(openssl rand -hex 16)
#     corelet job run examples/shop.nomad.hcl
#     corelet job run -var release=2 examples/shop.nomad.hcl

variable "release" {
  type    = string
  default = "1"
}

job "shop" {
  vault {} # Each task logs in, and gets a token of its own.

  update {
    min_healthy_time = "2s"
    auto_revert      = true
  }

  group "db" {
    network {
      port "db" {}
    }

    service {
      name = "shop-db"
      port = "db"
      check {
        type     = "tcp"
        interval = "1s"
        timeout  = "1s"
      }
    }

    task "redis" {
      driver = "exec"
      config {
        command = "redis-server"
        args    = ["${NOMAD_SECRETS_DIR}/redis.conf"]
      }

      resources {
        memory = 64
      }

      template {
        destination = "secrets/redis.conf"
        data        = <<-EOT
          bind {{ env "NOMAD_IP_db" }}
          port {{ env "NOMAD_PORT_db" }}
          dir {{ env "NOMAD_ALLOC_DIR" }}/data
          requirepass {{ with secret "secret/default/shop/db" }}{{ .Data.data.password | toJSON }}{{ end }}
        EOT
      }
    }
  }

  group "web" {
    count = 2

    update {
      canary       = 2
      max_parallel = 2
      auto_promote = true
    }

    # A backend leaves Consul first, and answers for this long while Traefik lets go of it.
    shutdown_delay = "5s"

    network {
      port "http" {}
    }

    service {
      name = "shop"
      port = "http"
      tags = ["traefik.enable=true", "traefik.http.routers.shop.rule=PathPrefix(`/`)"]

      # A backend enters Consul, and so gets requests, only once its check has passed.
      meta {
        corelet_register = "healthy"
      }

      check {
        type     = "http"
        path     = "/?check"
        interval = "1s"
        timeout  = "2s"
      }
    }

    # Your application goes here.
    task "server" {
      driver = "exec"
      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "${NOMAD_ADDR_http}", "-h", "${NOMAD_TASK_DIR}"]
      }

      consul {} # Where Consul has ACLs, the template below needs a token to find Redis.

      secret "db" {
        provider = "vault"
        path     = "secret/default/shop/db"
        config {
          engine = "kv_v2"
        }
      }

      env {
        REDISCLI_AUTH = "${secret.db.password}"
        RELEASE       = var.release
      }

      resources {
        memory = 64
      }

      # The page reads this file for each request, so nothing need restart when Redis moves.
      template {
        destination = "alloc/db"
        change_mode = "noop"
        data        = "{{ range service `shop-db` }}redis://{{ .Address }}:{{ .Port }}\n{{ end }}"
        wait {
          min = "200ms"
          max = "1s"
        }
      }

      template {
        destination = "local/cgi-bin/index.cgi"
        perms       = "0755"
        data        = <<-EOT
          #!/bin/sh
          [ "$QUERY_STRING" = check ] && step=0 || step=1
          if visits=$(redis-cli -e -u "$(head -n 1 "$NOMAD_ALLOC_DIR/db")" incrby visits $step); then
            printf 'Content-Type: text/plain\r\n\r\nrelease %s, visit %s\n' "$RELEASE" "$visits"
          else
            printf 'Status: 503 No database\r\n\r\n'
          fi
        EOT
      }
    }
  }
}
