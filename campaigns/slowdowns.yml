# Faults that slow a job and do not stop it.
name: slowdowns
workload: {name: train, steps: 500}
scenarios:
  - name: loss  # on either side of 1%, above which RDMA's go-back-N is reported to collapse; TCP does not
    faults:
      - {kind: packet_loss, target: node1, rate: {sweep: [0.1%, 1%, 5%]}, at: 2s, duration: 8s}
    expect: {outcome: completed, integrity: identical}
  - name: rising-congestion  # production jobs have been seen to lose nearly half their speed, in two steps
    faults:
      - {kind: congestion, target: node1, senders: [node3], load: {ramp: [30%, 60%], steps: 2}, at: 2s, duration: 10s}
    expect: {outcome: completed, integrity: identical}
