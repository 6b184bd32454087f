#!/bin/bash
# Train on two to four SLURM nodes, with all the GPUs that each has. From a folder that the nodes share:
#
#     sbatch examples/clusters/slurm.sbatch --model gpt-small --data corpus.txt --steps 20000
#
#SBATCH --nodes=2-4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# All of each node's memory, which --exclusive alone doesn't grant.
#SBATCH --mem=0
#SBATCH --time=04:00:00
# The job outlives a node that fails. A pre-empted one starts again, and resumes, since it keeps its id.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks save five minutes before the time is up.
#SBATCH --signal=TERM@300

# The nodes find their secret in your home folder. If they share none, export ODDFLEET_SECRET before sbatch.
# Tensors cross the cluster's network unencrypted, which --trusted-network allows.
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    oddfleet train --nodes "2:$SLURM_JOB_NUM_NODES" --join "./rendezvous-$SLURM_JOB_ID" --trusted-network \
    --out "runs/$SLURM_JOB_ID" "$@"
