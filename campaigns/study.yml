# Which faults hurt which jobs, and by how much? Seven classes of fault, at three strengths, against training and
# inference. Corrupted messages come in two forms: those that a checksum catches, and flipped bits that none does.
# Every fault is on one host. `--repeats 3` is the least that supports a claim.
name: study
workload: {name: train, steps: 300}
transport: {path: verbs, ib_timeout: 17, timeout: 10s}  # With its 7 retries, a budget of 3.8 s.
repeats: 10
scenarios:
  - name: train-loss
    faults: &loss
      - {kind: packet_loss, target: "node2:1", at: 1s, duration: 3s, rate: {sweep: [0.1%, 1%, 10%]}}
  - name: train-congestion
    faults: &congestion
      - {kind: congestion, target: "node2:1", at: 1s, duration: 3s, load: {sweep: [25%, 50%, 100%]}}
  - name: train-latency
    faults: &latency
      - {kind: latency, target: "node2:1", jitter: 2ms, at: 1s, duration: 3s, delay: {sweep: [2ms, 20ms, 200ms]}}
  - name: train-bandwidth
    faults: &bandwidth
      - {kind: bandwidth_limit, target: "node2:1", at: 1s, duration: 3s, rate: {sweep: [30%, 3%, 0.3%]}}
  - name: train-outage
    faults: &outage
      - {kind: link_down, target: "node2:1", at: 1s, duration: {sweep: [500ms, 2s, 5s]}}
  - name: train-corruption
    faults: &corruption
      - {kind: corruption, target: "node2:1", at: 1s, duration: 3s, rate: {sweep: [0.1%, 1%, 10%]}}
  - name: train-bit-flips
    faults: &bit-flips
      - {kind: silent_corruption, target: node2, bits: exponent, at: 1s, duration: 3s, rate: {sweep: [0.0001%, 0.01%, 1%]}}
  - name: train-pause
    faults: &pause
      - {kind: node_pause, target: node2, at: 1s, duration: {sweep: [500ms, 3s, 12s]}}
  - name: infer-loss
    workload: &infer {name: infer, duration: 9s}
    faults: *loss
  - name: infer-congestion
    workload: *infer
    faults: *congestion
  - name: infer-latency
    workload: *infer
    faults: *latency
  - name: infer-bandwidth
    workload: *infer
    faults: *bandwidth
  - name: infer-outage
    workload: *infer
    faults: *outage
  - name: infer-corruption
    workload: *infer
    faults: *corruption
  - name: infer-bit-flips
    workload: *infer
    faults: *bit-flips
  - name: infer-pause
    workload: *infer
    faults: *pause
  - name: train-protected
    transport: {path: ip}
    protection: {sweep: [none, failover]}
    faults:
      - {kind: link_down, target: "node2:1", at: 1s, duration: 3s}
