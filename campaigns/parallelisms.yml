# The same fault against four ways to spread one GPT. The more often a job waits for a reply, the more a delay costs it.
name: parallelisms
workload: {name: train, model: gpt, parallelism: {sweep: [ddp, fsdp, pipeline, tensor]}, steps: 150}
scenarios:
  - name: delay
    faults: [{kind: latency, target: "node2:1", delay: 3ms, at: 1s, duration: 4s}]
    expect: {outcome: completed, integrity: identical}
