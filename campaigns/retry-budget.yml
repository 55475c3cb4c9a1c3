# How long an outage can a job's queue pairs bear? About 4.096 us x 2^ib_timeout x retry_count.
# The vm lab refuses the presets' 7 retries: there, use `--only timers --only cliff`.
name: retry-budget
workload: {name: train, nodes: [node1, node2], steps: 250}
transport: {path: verbs, timeout: 2min}  # Long, so that the queue pairs give up first.
scenarios:
  - name: nccl-defaults  # 0.5 s up to NCCL 2.13, 7.5 s from 2.14, and 30 s from 2.23
    transport: {preset: {sweep: [nccl-2.12, nccl-2.14, nccl-2.23]}}
    faults:
      - {kind: link_down, target: "node2:1", at: 500ms, duration: {sweep: [250ms, 1s, 5s, 12s, 25s, 40s]}}
  - name: timers
    transport: {ib_timeout: {sweep: [16, 17]}, retry_count: {sweep: [3, 6]}}
    faults:
      - {kind: link_down, target: "node2:1", at: 500ms, duration: {sweep: [500ms, 1.2s, 2.5s, 5s]}}
  - name: cliff
    transport: {ib_timeout: 17, retry_count: 6}
    faults:
      - {kind: link_down, target: "node2:1", at: 500ms, duration: {search: [100ms, 10s]}}
    expect: {outcome: completed}
