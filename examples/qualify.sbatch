#!/usr/bin/env bash
# Qualifies one kind of GPU across a Slurm cluster, a shard for each task of a job array:
#
#   sbatch --array=1-8 --gpus=1 --constraint=h100 qualify.sbatch DIR [ARGUMENTS OF kernproof qualify]
#
# DIR must be shared by the nodes, and `kernproof` be on their PATH. The first task queues a job
# that joins the shards into DIR/merged once all have ended. Submitting again runs only what is left.
#SBATCH --job-name=kernproof
#SBATCH --cpus-per-task=2
#SBATCH --requeue
set -euo pipefail
folder=${1:?give the folder to write}
shift
first=${SLURM_ARRAY_TASK_MIN:?submit this with --array=1-N} count=$SLURM_ARRAY_TASK_COUNT
if [ $((SLURM_ARRAY_TASK_MAX - first + 1)) != "$count" ]; then
    echo "the array must have no gaps, as in --array=1-$count" >&2
    exit 2
fi
shard=$((SLURM_ARRAY_TASK_ID - first + 1))

if [ "$shard" = 1 ]; then
    parts=()
    for ((number = 1; number <= count; number++)); do parts+=("$folder/shard-$number"); done
    # `afterany`, since a shard that finds a wrong kernel exits with 1.
    printf '#!/bin/sh\nexec kernproof report merge "$@"\n' |
        sbatch --job-name=kernproof-merge --dependency="afterany:$SLURM_ARRAY_JOB_ID" \
            --partition="$SLURM_JOB_PARTITION" /dev/stdin -o "$folder/merged" "${parts[@]}" ||
        echo "no merge is queued; run: kernproof report merge -o $folder/merged $folder/shard-*" >&2
fi
exec kernproof qualify --shard "$shard/$count" --resume -o "$folder/shard-$shard" "$@"
