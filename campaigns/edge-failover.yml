# THORN-ML's schedule: one of a host's ports is silent for 20 s and well for 20 s, and then the other. The switch
# gives the host no signal. Each way to spread a model is run under each protection, for a little over a minute on the twin.
name: edge-failover
workload: {name: train}
transport: {timeout: 5s}
protection: {sweep: [none, checkpoint, failover]}
cost:  # Examples: put in your own.
  node_power: 6.5kW
  node_hour_price: 20
  currency: EUR
  cluster_nodes: 1024
  failures_per_node_year: 0.1
  checkpoint_time: 30s
  restart_time: 5min
scenarios:
  - name: data
    workload: {parallelism: ddp, steps: 2400}
    faults: &in-turn
      - {kind: blackhole, target: "node1:1", at: 1s, duration: 20s}
      - {kind: blackhole, target: "node1:2", at: 41s, duration: 20s}
  - name: pipeline
    workload: {parallelism: pipeline, steps: 4000}
    faults: *in-turn
  - name: tensor
    workload: {parallelism: tensor, steps: 1750}
    faults: *in-turn
