# ZeRO-3 shards weights, gradients and optimizer state.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: auto
