# THORN-ML's schedule: one of a host's ports is silent for 20 s and well for 20 s, and then the other.
# The switch gives the host no signal. It is run under each protection, for three ways to spread a GPT.
name: edge-failover
workload: {name: train, model: gpt, parallelism: {sweep: [ddp, pipeline, tensor]}, steps: 1200}
transport: {timeout: 5s}
cost:  # Examples: put in your own.
  node_power: 6.5kW
  node_hour_price: 20
  currency: EUR
  cluster_nodes: 1024
  failures_per_node_year: 0.1
  checkpoint_time: 30s
  restart_time: 5min
scenarios:
  - name: bare
    protection: none
    faults: &in-turn
      - {kind: blackhole, target: "node1:1", at: 5s, duration: 20s}
      - {kind: blackhole, target: "node1:2", at: 45s, duration: 20s}
      - {kind: blackhole, target: "node1:1", at: 85s, duration: 20s}
    expect: {outcome: failed}
  - name: checkpoint
    protection: {checkpoint: {interval: 10s}}
    faults: *in-turn
    expect: {outcome: restarted, integrity: identical}
  - name: failover
    protection: failover
    faults: *in-turn
    expect: {outcome: completed, integrity: identical, stall_s: {max: 1s}}
