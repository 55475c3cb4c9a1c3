# Four training scripts, each written with no thought of the testbed, and each taken through a cut and a loss.
# They need transformers, accelerate and deepspeed: see README.md. To run one, give --only.
name: own-code
workload: {name: command, nodes: [node1, node3], command: "torchrun resnet_tqdm.py --seed {seed}"}
scenarios:
  - name: resnet
    faults: &cut-then-loss
      - {kind: link_down, target: node1, at_step: 10, duration: 2s}
      - {kind: packet_loss, target: node3, rate: 2%, at_step: 50, duration: 2s}
    expect: &unharmed {outcome: completed, integrity: identical}
  - name: trainer
    workload: {command: "torchrun hf_trainer.py --seed {seed}"}
    faults: *cut-then-loss
    expect: *unharmed
  - name: accelerate
    workload: {command: "accelerate launch accelerate_loop.py --seed {seed}"}
    faults: *cut-then-loss
    expect: *unharmed
  - name: deepspeed
    workload: {command: "deepspeed deepspeed_zero3.py --seed {seed}"}
    faults: *cut-then-loss
    expect: *unharmed
  - name: resnet-flipped-bits
    faults: [{kind: silent_corruption, target: node3, rate: 1%, bits: exponent, at_step: 20, duration: 1s}]
    expect: {integrity: diverged}
