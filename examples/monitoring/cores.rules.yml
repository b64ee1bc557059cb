# Prometheus alerts for reserved cores. Name this file under rule_files in prometheus.yml.
# docs/noise.md explains the metrics.
groups:
  - name: corelet-cores
    rules:
      - alert: CoreletCoreHasIntruder
        expr: >
          (rate(corelet_cpu_foreign_seconds_total[5m]) > 0.05)
          * on (instance, cpu) group_left (task, alloc_id) corelet_cpu_owner_info
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Other processes take {{ $value | humanizePercentage }} of {{ $labels.task }}'s cpu.
            Run `corelet cores noise {{ $labels.cpu }}`.

      - alert: CoreletCoreIsInterrupted
        expr: rate(corelet_cpu_interrupt_seconds_total[5m]) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Interrupts take much of a reserved cpu. Run `corelet cores noise {{ $labels.cpu }}`.

      - alert: CoreletCoreIsStolen
        expr: rate(corelet_cpu_steal_seconds_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The hypervisor takes much of a reserved cpu. Use dedicated vCPUs.

      # Shared tasks are expected to wait, so this is only for owners.
      - alert: CoreletOwnerWaitsForCpu
        expr: >
          rate(corelet_task_runqueue_wait_seconds_total[5m]) > 0.1
          and on (instance, alloc_id, task) corelet_cpu_owner_info
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The task waits on its own cores. If they are quiet, it needs more of them.

      - alert: CoreletLendingKeepsStopping
        expr: increase(corelet_cpu_reclaims_total[1h]) > 2
        labels: { severity: info }
        annotations:
          summary: An owner keeps taking back the cpus that it lends. See its events.

      - alert: CoreletAllocationWaitsForCores
        expr: corelet_cpu_waiting > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: An allocation waits for another to release its cpus. Run `corelet cores`.

      - alert: CoreletIsolationIsBestEffort
        expr: >
          corelet_isolation{level="affinity"} == 1
          and on (instance) corelet_cpus{partition="reserve"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No cgroup protects the reserved cpus. Run `corelet doctor`.

      - alert: CoreletCannotRepairCgroups
        expr: increase(corelet_cpu_failed_repairs_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: A reservation may be broken. Run `corelet cores -verify`, and read the agent's log.
