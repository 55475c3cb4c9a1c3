# Every kind of fault, once, under a short job. It takes about four minutes on the twin.
name: tour
workload: {name: train, steps: 250}
scenarios:
  - name: uplink-down
    faults: [{kind: link_down, target: busiest, at: 1s, duration: 2s}]
  - name: flap
    faults: [{kind: link_flap, target: "node1:1", down: 500ms, up: 1s, at: 1s, duration: 3s}]
  - name: spine-down
    faults: [{kind: switch_down, target: spine2, at: 1s, duration: 2s}]
  - name: partition
    faults: [{kind: partition, groups: [[node1, node2], [node3, node4]], at: 1s, duration: 2s}]
  - name: narrow-link
    faults: [{kind: link_degrade, target: "node3:1", width: 1X, at: 1s, duration: 3s}]
  - name: cut-with-no-master
    faults:
      - {kind: sm_down, target: master, at: 1s, duration: 4s}
      - {kind: link_down, target: busiest, at: 1500ms, duration: 3s}
  - name: revoked
    faults: [{kind: pkey_revoke, target: node1, at: 1s, duration: 2s}]
  - name: bit-errors
    faults: [{kind: bit_errors, target: node1, ber: 1e-6, at: 1s, duration: 3s}]
  - name: corruption
    faults: [{kind: corruption, target: node1, rate: 2%, at: 1s, duration: 3s}]
  - name: loss
    faults: [{kind: packet_loss, target: node1, rate: 2%, at: 1s, duration: 3s}]
  - name: blackhole
    faults: [{kind: blackhole, target: node1, at: 1s, duration: 2s}]
  - name: latency
    faults: [{kind: latency, target: node1, delay: 5ms, jitter: 2ms, at: 1s, duration: 3s}]
  - name: slow-link
    faults: [{kind: bandwidth_limit, target: node1, rate: 20%, at: 1s, duration: 3s}]
  - name: incast
    faults: [{kind: congestion, target: node1, at: 1s, duration: 3s}]
  - name: flipped-exponents
    faults: [{kind: silent_corruption, target: node1, rate: 0.1%, bits: exponent, at: 1s, duration: 1s}]
    expect: {integrity: diverged}
  - name: node-down
    faults: [{kind: node_down, target: node3, at: 1s, duration: 2s}]
    expect: {outcome: failed}
  - name: node-pause
    faults: [{kind: node_pause, target: node3, at: 1s, duration: 2s}]
  - name: adapter-reset
    faults: [{kind: hca_reset, target: node3, at: 1s, duration: 2s}]
