//! `bench train`: times the real training step on a workload of exact size.

mod report;
mod workload;

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Instant;

use clap::Args;
use guard_infer::Mode;
use guardsmith_data::Progress;
use guardsmith_model::{Decoder, Flops, ModelConfig, Placement, Precision, Tape, TokenTree};
use guardsmith_rollout::{Decoding, RandomKey, Rollout};
use guardsmith_trainer::{Group, Problem, Result, Source};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use report::Timing;
use workload::Workload;

use crate::output::print_either;
use crate::progress::Terminal;

#[derive(Args)]
#[command(after_help = "Example: guardsmith bench train --prompt-tokens 1024 --json")]
pub(crate) struct Train {
    #[command(flatten)]
    workload: Workload,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

impl Train {
    pub(crate) fn run(self) -> Result<()> {
        let timing = time(&self.workload, &Terminal::default())?;
        Ok(print_either(&timing, self.json)?)
    }
}

/// Runs the workload with the KL term on.
fn time(workload: &Workload, progress: &dyn Progress) -> Result<Timing> {
    let placement = Placement::resolve(workload.device, Precision::Auto)?;
    let mut learner = workload.learner(placement)?;
    let model = learner.policy.config().clone();
    let grammar = workload.grammar();
    let mode = match workload.direct {
        true => Mode::Direct,
        false => Mode::Reasoning,
    };
    let decoding = match workload.stepwise {
        true => Decoding::Stepwise,
        false => Decoding::Auto,
    };
    let random = RefCell::new(ChaCha8Rng::seed_from_u64(0));
    let random_token = |_| {
        random
            .borrow_mut()
            .random_range(0..model.vocab_size() as u32)
    };
    let prompts: Vec<Vec<u32>> = (0..workload.prompts)
        .map(|_| (0..workload.prompt_tokens).map(random_token).collect())
        .collect();

    let mut timing = Timing::new(workload, placement);
    timing.estimated_gib = workload.estimate(&model, placement)?.peak_gib;
    progress.start("timing", 0, workload.warmup + workload.steps);
    for step in 0..workload.warmup + workload.steps {
        let problems: Vec<Problem> = (0..)
            .zip(&prompts)
            .map(|(index, prompt)| Problem {
                prompt,
                grammar: &grammar,
                mode,
                key: RandomKey {
                    seed: 0,
                    step: step as u64,
                    prompt: index,
                },
                weight: 1.0,
                reward: Box::new(|_| random.borrow_mut().random()),
            })
            .collect();
        let (groups, stats) = learner.step(&problems, Source::Local(decoding))?;
        if step >= workload.warmup {
            let work = |(prompt, group): (&Vec<u32>, _)| Work::of(prompt, group, &model, workload);
            let work: Vec<Work> = prompts.iter().zip(&groups).map(work).collect();
            timing.add_step(&stats, &work, workload.steps);
        }
        progress.advance("");
    }
    progress.finish();
    timing.read_peaks(placement);
    if workload.direct {
        let seconds: f64 = prompts
            .iter()
            .map(|prompt| bare_passes(&learner.policy, prompt, workload))
            .sum();
        timing.floor_seconds = Some(seconds);
    }
    Ok(timing)
}

/// What one group asked of a step.
struct Work {
    rollout_tokens: usize,
    distinct_rollouts: usize,
    rollout_flops: f64,
    /// The reference's pass and the policy's two. Recomputing activations doesn't count.
    update_flops: f64,
}

impl Work {
    fn of(prompt: &[u32], group: &Group, model: &ModelConfig, workload: &Workload) -> Self {
        let sequence = |answer: &Rollout| [prompt, answer.context()].concat();
        let tree = TokenTree::new(&Vec::from_iter(group.answers.iter().map(sequence)));
        let (rollout_tokens, logit_rows) = match workload.direct {
            true => (0, 0),
            // Logits follow the prompt's last token and each one after it.
            false => (
                workload.rollouts * workload.response_tokens,
                tree.len() + 1 - prompt.len(),
            ),
        };
        let flops = Flops::of(model, &tree, logit_rows * model.vocab_size());
        let distinct: HashSet<_> = group.rollouts().map(|rollout| &rollout.tokens).collect();
        Self {
            rollout_tokens,
            distinct_rollouts: distinct.len(),
            rollout_flops: if workload.direct {
                0.0
            } else {
                flops.forward()
            },
            update_flops: 2.0 * flops.forward() + flops.backward(workload.lora_rank == 0),
        }
    }
}

/// The seconds of a pass without a gradient, then one forward and backward, over the prompt alone.
fn bare_passes(policy: &Decoder, prompt: &[u32], workload: &Workload) -> f64 {
    let start = Instant::now();
    let trunk = policy.trunk(&TokenTree::new(&[prompt]));
    drop(policy.view().finish(&trunk));
    let mut tape = Tape::record(policy, &trunk, workload.activation_checkpointing);
    let last = tape.hidden().narrow(0, -1, 1);
    let choice = policy.placement().token_ids(&[0]);
    tape.add_loss(&policy.logits(&last, Some(&choice)).sum(None));
    let Ok(()) = tape.backward(|_| Ok::<(), std::convert::Infallible>(()));
    policy.placement().synchronize();
    start.elapsed().as_secs_f64()
}
