# Redis on a core of its own. A prestart step checks its last snapshot, and a sidecar serves its
# metrics to Prometheus. Both keep off that core.
#
#     apt install redis-server prometheus-redis-exporter
#     corelet var put nomad/jobs/redis password=$(openssl rand -hex 16)
#     corelet job run examples/redis.nomad.hcl
#     corelet service info redis

job "redis" {
  group "redis" {
    network {
      port "db" {}
      port "metrics" {}
    }

    # The next allocation takes over alloc/data, and with it the snapshot.
    ephemeral_disk {
      sticky = true
    }

    # If this fails Redis does not start, and this task's log says what is damaged.
    task "check-snapshot" {
      driver = "exec"
      lifecycle {
        hook = "prestart"
      }
      config {
        command  = "sh"
        args     = ["-c", "[ ! -e dump.rdb ] || redis-check-rdb dump.rdb"]
        work_dir = "${NOMAD_ALLOC_DIR}/data"
      }
    }

    task "server" {
      driver = "exec"
      config {
        command = "redis-server"
        args    = ["${NOMAD_SECRETS_DIR}/redis.conf"]
      }

      # Redis writes a snapshot when it is told to stop. Give it the time.
      kill_timeout = "1m"

      resources {
        cores  = 1
        memory = 512 # Twice maxmemory, since Redis forks to write a snapshot.
      }

      template {
        destination = "secrets/redis.conf"
        data        = <<-EOT
          bind {{ env "NOMAD_IP_db" }}
          port {{ env "NOMAD_PORT_db" }}
          dir {{ env "NOMAD_ALLOC_DIR" }}/data
          maxmemory 256mb
          requirepass {{ with nomadVar "nomad/jobs/redis" }}{{ .password | toJSON }}{{ end }}
        EOT
      }

      service {
        provider = "nomad"
        name     = "redis"
        port     = "db"
        check {
          type     = "tcp"
          interval = "2s"
          timeout  = "1s"
        }
      }
    }

    task "metrics" {
      driver = "exec"
      lifecycle {
        hook    = "poststart"
        sidecar = true
      }
      config {
        command = "prometheus-redis-exporter"
        args    = ["-redis.addr=${NOMAD_ADDR_db}", "-web.listen-address=${NOMAD_ADDR_metrics}"]
      }

      resources {
        memory = 64
      }

      template {
        destination = "secrets/env"
        env         = true
        data        = <<-EOT
          REDIS_PASSWORD={{ with nomadVar "nomad/jobs/redis" }}{{ .password | toJSON }}{{ end }}
        EOT
      }

      service {
        provider = "nomad"
        name     = "redis-metrics"
        port     = "metrics"
      }
    }
  }
}
