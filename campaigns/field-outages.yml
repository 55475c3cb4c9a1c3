# Outages as long as those that are reported from real fabrics, against the default timeout of 30 s.
# TCP doubles its wait after each failure, so an outage that is shorter than the timeout can still end the job.
name: field-outages
workload: {name: train, steps: 1500}
scenarios:
  - name: brief-flaps  # several seconds each, at random
    faults:
      - {kind: link_down, target: "node1:1", mean_interval: 20s, count: 3, duration: 4s}
  - name: long-flaps  # what fleet monitors count as flapping: 25 s down, three times
    faults:
      - {kind: link_flap, target: "node1:1", down: 25s, up: 10s, at: 2s, duration: 105s}
  - name: silent-ports  # 20 s off and 20 s on at the switch, one port after another, with no signal to the host
    faults:
      - {kind: blackhole, target: "node1:1", at: 2s, duration: 20s}
      - {kind: blackhole, target: "node2:1", at: 42s, duration: 20s}
  - name: drop  # over four minutes
    faults:
      - {kind: link_down, target: "node1:1", at: 2s, duration: 5min}
    expect: {outcome: failed}
