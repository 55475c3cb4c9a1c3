# Check this file with `ibtestbed validate`, and run it with `ibtestbed run`.
name: my-study

# node1 to node4 hang from leaf1 and leaf2, whose ports 5 and 6 go to spine1 and spine2.
topology: leaf-spine

workload:
  name: train  # or infer, collective, or command for a program of your own
  model: mlp  # or cnn, on the UCI digits; or gpt, on text
  parallelism: ddp  # or fsdp, pipeline, tensor
  nodes: [node1, node2, node3, node4]  # one rank on each
  steps: 600  # enough to outlast the faults

transport:
  path: ip  # TCP over IPoIB; or verbs, for RC queue pairs, which the twin emulates
  timeout: 30s  # the job gives up on a collective after this long

protection: none  # or checkpoint, failover, or [checkpoint, failover]

repeats: 1  # each repeat has the next seed, and its own baseline; an effect is claimed only from 3
seed: 1

scenarios:
  - name: uplink-cut
    faults:
      # A target is a host, a switch, one cable such as "leaf1:5", a rail such as "rail:1", a GUID, or busiest.
      - kind: link_down
        target: busiest
        at: 2s  # after the first finished step
        duration: 3s
    expect:  # if one fails, the run exits 1
      outcome: completed
      stall_s: {max: 1}
      throughput_per_s: {min: 0.5x}  # x is times the baseline's

  - name: lossy-host
    faults:
      - {kind: packet_loss, target: node1, rate: 1%, at: 2s, duration: 5s}
