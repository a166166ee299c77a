#!/usr/bin/env bash
# Trains under Slurm with a rank on each GPU, and requeues itself until the run is over.
#
#     sbatch scripts/train.sbatch configs/paper.toml --out /shared/runs/paper
#
# The arguments are those of `guardsmith train`. Options before the script's name override the
# lines below, as in `sbatch --nodes=2`. See docs/clusters.md.
#
#SBATCH --job-name=guardsmith
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm kills 30 s after its own SIGTERM. This warning must leave time for a step, a validation
# and a checkpoint.
#SBATCH --signal=B:USR1@1800
set -u

is_warned=false
trap 'is_warned=true' USR1

guardsmith=${GUARDSMITH:-target/release/guardsmith}
max_restarts=${MAX_RESTARTS:-5}
bad_input=2
diverged=3

out=
previous=
for argument; do
  [[ $previous == --out ]] && out=$argument
  [[ $argument == --out=* ]] && out=${argument#--out=}
  previous=$argument
done

newest_checkpoint() {
  printf '%s\n' "$out"/checkpoints/step-*[0-9] | sort --version-sort | tail -n 1
}

# squeue writes [[DAYS-]HOURS:]MINUTES:SECONDS. Any other answer counts as none left.
seconds_left() {
  squeue --noheader --jobs="$SLURM_JOB_ID" --format='%A %L' |
    awk -v job="$SLURM_JOB_ID" '
      $1 == job { n = split("0-0:" $2, t, "[-:]"); left = t[n] + 60 * t[n-1] + 3600 * t[n-2] + 86400 * t[n-3] }
      END { print left + 0 }'
}

# A job that was submitted from an interactive shell inherits these, and srun would hold the ranks
# to that shell's CPUs, memory and GPUs. Without them it takes all that the job has.
unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_PER_@}" SLURM_GPUS SLURM_GPUS_PER_TASK

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
began_at=$(newest_checkpoint)

# --wait=0 lets the first rank export after the others have gone.
srun --cpus-per-task="$OMP_NUM_THREADS" --kill-on-bad-exit=1 --wait=0 \
  "$guardsmith" train "$@" --resume &
ranks=$!

stop_at=
time_is_up=false
while kill -0 "$ranks" 2>/dev/null; do
  if $is_warned && ! $time_is_up; then
    # A short job is warned as soon as it starts, so it goes on until half of its time has passed.
    stop_at=${stop_at:-$((($(seconds_left) + SECONDS) / 2))}
    # With --signal, scancel reaches the ranks and spares this script.
    ((SECONDS >= stop_at)) && scancel --signal=TERM "$SLURM_JOB_ID" && time_is_up=true
  fi
  sleep 1
done
wait "$ranks"
status=$?

if ((status == 0 || status == bad_input || status == diverged)); then
  exit "$status"
fi
if $time_is_up && [[ $(newest_checkpoint) == "$began_at" ]]; then
  echo "error: the job's time ran out with no new checkpoint; give it a longer --time" >&2
  time_is_up=false
fi
if $time_is_up || ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
