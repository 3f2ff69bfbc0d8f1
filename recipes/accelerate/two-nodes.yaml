# Add --machine_rank and --main_process_ip on each node. Both must see the same working directory.
# Run: no.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
