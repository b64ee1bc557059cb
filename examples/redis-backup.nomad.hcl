# Copies the data of redis.nomad.hcl to a host volume every night, and keeps a week of copies.
# The agent declares the volume, a folder that the user `nobody` can write to:
#
#     client {
#       host_volume "backups" { path = "/srv/backups" }
#     }
#
#     corelet var put nomad/jobs/redis-backup password=...   # A job reads only its own variables.
#     corelet job run examples/redis-backup.nomad.hcl
#     corelet job periodic force redis-backup                # To try it now.

job "redis-backup" {
  type = "batch"

  periodic {
    crons            = ["30 3 * * *"]
    time_zone        = "Europe/Berlin"
    prohibit_overlap = true
  }

  group "backup" {
    volume "backups" {
      type   = "host"
      source = "backups"
    }

    task "copy" {
      driver = "exec"
      config {
        command  = "sh"
        args     = ["${NOMAD_TASK_DIR}/backup.sh"]
        work_dir = "/backups"
      }

      volume_mount {
        volume      = "backups"
        destination = "/backups"
      }

      template {
        destination = "secrets/env"
        env         = true
        data        = <<-EOT
          REDISCLI_AUTH={{ with nomadVar "nomad/jobs/redis-backup" }}{{ .password | toJSON }}{{ end }}
          {{ range nomadService "redis" }}REDIS_URL=redis://{{ .Address }}:{{ .Port }}{{ end }}
        EOT
      }

      # Old copies go only once a new one has been checked.
      template {
        destination = "local/backup.sh"
        data        = <<-EOT
          set -eu
          redis-cli -u "$REDIS_URL" --rdb partial
          redis-check-rdb partial
          mv partial "redis-$(date +%F).rdb"
          find . -maxdepth 1 -name 'redis-*.rdb' -mtime +6 -delete
        EOT
      }
    }
  }
}
