# run.json is the plan that the first release stored for this campaign. Such a run must stay resumable.
name: every-kind
workload: {steps: 100}
scenarios:
  - {name: a, faults: [{<<: &when {at: 1s, duration: 1s}, kind: link_down, target: node1}]}
  - {name: b, faults: [{<<: *when, kind: packet_loss, target: node1, rate: 1%}]}
  - {name: c, faults: [{<<: *when, kind: link_degrade, target: "leaf1:5", width: 1X}]}
  - {name: d, faults: [{<<: *when, kind: node_pause, target: node2}]}
  - {name: e, faults: [{<<: *when, kind: link_flap, target: node3, down: 150ms, up: 250ms}]}
  - {name: f, faults: [{<<: *when, kind: switch_down, target: spine2}]}
  - {name: g, faults: [{<<: *when, kind: partition, groups: [[node1, node2], [node3, node4]]}]}
  - {name: h, faults: [{<<: *when, kind: sm_down, target: master}]}
  - {name: i, faults: [{<<: *when, kind: pkey_revoke, target: node2}]}
  - {name: j, faults: [{<<: *when, kind: bit_errors, target: node2, ber: 1e-6}]}
  - {name: k, faults: [{<<: *when, kind: corruption, target: node2, rate: 2%}]}
  - {name: l, faults: [{<<: *when, kind: blackhole, target: node2}]}
  - {name: m, faults: [{<<: *when, kind: latency, target: node1, delay: 2ms}]}
  - {name: n, faults: [{<<: *when, kind: bandwidth_limit, target: node1, rate: 20%}]}
  - {name: o, faults: [{<<: *when, kind: congestion, target: node1}]}
  - {name: p, faults: [{<<: *when, kind: silent_corruption, target: node1, rate: 0.01%}]}
  - {name: q, faults: [{<<: *when, kind: node_down, target: node4}]}
  - {name: r, faults: [{<<: *when, kind: hca_reset, target: node4}]}
  - {name: s, protection: [failover], faults: [{<<: *when, kind: drain, target: leaf1}]}
  - {name: t, protection: [checkpoint], faults: [{<<: *when, kind: link_down, target: node1}]}
  - {name: u, transport: {path: verbs}, faults: [{<<: *when, kind: link_down, target: node1}]}
  - {name: v, workload: {name: infer}, faults: [{<<: *when, kind: link_down, target: node1}]}
  - {name: w, workload: {name: command, command: train}, faults: [{<<: *when, kind: link_down, target: node1}]}
