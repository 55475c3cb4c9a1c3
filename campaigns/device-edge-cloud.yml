# A service in three tiers. Each has a larger model and a longer way, and a request takes the best answer that came in
# time. So a fault in the network costs accuracy: read `timely_accuracy`. A delay is added in each direction.
name: device-edge-cloud
workload:
  name: infer
  mode: tiers
  nodes: [node1, node2, node3]
  tiers:
    - {name: device, width: 8, depth: 1}
    - {name: edge, width: 12, depth: 1, round_trip: 10ms}
    - {name: cloud, width: 96, depth: 2, round_trip: 50ms}
  deadline: 200ms
  rate: 36/s  # With this duration, each held-out digit is asked about once.
  duration: 10s
repeats: 5  # The small models vary much from seed to seed.
scenarios:
  - name: cloud-delay  # The answers fall back to the edge's.
    faults:
      - &delay {kind: latency, target: node3, delay: {sweep: [25ms, 65ms, 75ms, 150ms]}, jitter: 5ms, at: 0s, duration: 10s}
    expect: {outcome: completed}
  - name: without-edge  # The same, while the edge is cut off: they fall back to the device's own.
    faults:
      - *delay
      - {kind: blackhole, target: node2, at: 0s, duration: 10s}
    expect: {outcome: completed}
