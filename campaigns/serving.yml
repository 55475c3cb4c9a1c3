# Inference on three nodes, under an open-loop load: one model split over them, and then a router with two replicas.
name: serving
workload: {name: infer, mode: pipeline, nodes: [node1, node2, node3], duration: 20s}
transport: {timeout: 6s}
scenarios:
  - name: short-cut  # the requests that fall due in the stall are late
    faults: [{kind: link_down, target: node2, at: 5s, duration: 2s}]
    expect: {outcome: completed, integrity: identical, latency_s: {p99: {min: 1s}}}
  - name: long-cut  # longer than the timeout
    faults: [{kind: link_down, target: node2, at: 5s, duration: 12s}]
    expect: {outcome: failed, cause: collective_timeout, availability: {max: 50%}}
  - name: flipped-exponents
    faults: [{kind: silent_corruption, target: node2, rate: 5%, bits: exponent, at: 1s, duration: 19s}]
    expect: {integrity: diverged, accuracy: {max: 0.95x}}
  - name: replica-cut
    workload: {mode: replicas, failover: {sweep: [true, false]}}
    faults: [{kind: link_down, target: node2, at: 5s, duration: 4s}]
    expect: {outcome: completed}
