//! GRPO training, checkpoints, calibration and export of guards
