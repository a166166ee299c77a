//! Times the real training step on a workload of exact size.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use guard_infer::{DeviceChoice, Mode};
use guardsmith_model::{Decoder, ModelFolder, Placement, Precision};
use guardsmith_rollout::{Plan, RandomKey, Slot};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::grpo::{Learner, Problem};
use crate::{Config, Error, Progress, Result};

/// One prompt of random tokens, and rollouts that never stop early, with random rewards.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Workload {
    /// A hub id or a folder.
    pub model: String,
    /// Where it runs.
    pub device: DeviceChoice,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The rollouts of a step.
    pub rollouts: usize,
    /// The length of each.
    pub response_tokens: usize,
    /// 0 trains every weight.
    pub lora_rank: usize,
    /// The steps to time. None is left out as a warm-up.
    pub steps: usize,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            model: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
            device: DeviceChoice::Auto,
            prompt_tokens: 512,
            rollouts: 16,
            response_tokens: 64,
            lora_rank: 0,
            steps: 1,
        }
    }
}

/// The means of the steps timed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainTiming {
    /// Sampling and one update; loading is left out.
    pub seconds_per_step: f64,
    /// The process's peak resident memory, which doesn't count a GPU's. None if the system won't say.
    pub peak_gib: Option<f64>,
    /// The seconds of each phase.
    pub phases: BTreeMap<String, f64>,
    /// The tokens in the update's forward pass, shared ones counted once.
    pub computed_tokens: usize,
    /// The fewest distinct rollouts that a step had.
    pub distinct_rollouts: usize,
    /// The device and the precision.
    pub placement: String,
    /// libtorch's threads.
    pub threads: usize,
    /// What was timed.
    pub workload: Workload,
}

/// Runs the workload with the KL term on.
pub fn train(workload: &Workload, progress: &dyn Progress) -> Result<TrainTiming> {
    let placement = Placement::resolve(workload.device, Precision::Auto)?;
    let folder = ModelFolder::find(&workload.model, None)?;
    let context = folder.config().max_positions();
    let Workload {
        prompt_tokens,
        rollouts,
        response_tokens,
        lora_rank,
        steps,
        ..
    } = *workload;
    if [prompt_tokens, response_tokens, steps].contains(&0)
        || prompt_tokens.saturating_add(response_tokens) > context
    {
        return Err(Error::input(format!(
            "steps and lengths must be above 0, and the prompt and a response must fit in {context} tokens"
        )));
    }
    if !(2..=1024).contains(&rollouts) || lora_rank > 1024 {
        return Err(Error::input(
            "the rollouts must be 2 to 1024, and the LoRA rank 0 to 1024",
        ));
    }
    let mut config = Config::default();
    (config.rollout.per_prompt, config.lora.rank) = (rollouts, lora_rank);
    let mut learner = Learner::new(
        Decoder::load(&folder, placement)?,
        config.lora.resolve(folder.config())?,
        &config,
    );

    let random = RefCell::new(ChaCha8Rng::seed_from_u64(0));
    let vocabulary = 0..folder.config().vocab_size() as u32;
    let prompt: Vec<u32> = (0..prompt_tokens)
        .map(|_| random.borrow_mut().random_range(vocabulary.clone()))
        .collect();
    let plan = Plan(vec![Slot::Text {
        max_tokens: response_tokens,
        stop: Arc::default(),
    }]);
    let (mut phases, mut computed_tokens, mut distinct_rollouts) = (BTreeMap::new(), 0, rollouts);
    progress.start("timing", 0, steps);
    for step in 0..steps as u64 {
        let key = RandomKey {
            seed: 0,
            step,
            prompt: 0,
        };
        let problems = [Problem {
            prompt: &prompt,
            plan: &plan,
            mode: Mode::Reasoning,
            key,
            reward: Box::new(|_| random.borrow_mut().random()),
        }];
        let (groups, stats) = learner.step(&problems, 1);
        for (phase, seconds) in &stats.phase_seconds {
            *phases.entry((*phase).to_owned()).or_default() += seconds / steps as f64;
        }
        computed_tokens += stats.computed_tokens;
        let answers: std::collections::HashSet<_> = groups[0]
            .rollouts()
            .map(|sample| &sample.rollout.tokens)
            .collect();
        distinct_rollouts = distinct_rollouts.min(answers.len());
        progress.advance("");
    }
    progress.finish();
    Ok(TrainTiming {
        seconds_per_step: phases.values().sum(),
        peak_gib: peak_gib(),
        phases,
        computed_tokens: computed_tokens / steps,
        distinct_rollouts,
        placement: placement.to_string(),
        threads: tch::get_num_threads() as usize,
        workload: workload.clone(),
    })
}

fn peak_gib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: f64 = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()?;
    Some(kib / f64::from(1 << 20))
}

impl fmt::Display for TrainTiming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.2} s a step ({}, {} threads)",
            self.seconds_per_step, self.placement, self.threads
        )?;
        if let Some(peak) = self.peak_gib {
            write!(f, ", {peak:.2} GiB at the peak")?;
        }
        self.phases
            .iter()
            .try_for_each(|(phase, seconds)| write!(f, "\n  {phase:<10}{seconds:>8.2} s"))
    }
}
