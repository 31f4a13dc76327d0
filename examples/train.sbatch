#!/bin/bash
#SBATCH --job-name=digits
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:10:00

# Activate the Python environment, then: sbatch examples/train.sbatch examples/digits.py
# On a real job raise --ntasks and --cpus-per-task. For GPUs, give --ntasks-per-node and
# --gpus-per-node the same number: with --gpus-per-task, NCCL often cannot reach a node's other GPUs.
set -euo pipefail

# Some releases of srun do not inherit --cpus-per-task from sbatch.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# The protocol that your MPI speaks: pmi2 for MPICH, pmix for Open MPI.
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2}

srun matex doctor --no-tensorflow
srun python "$@"
