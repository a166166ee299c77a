//! Times checks, through the guard's real paths, on workloads of exact size.

mod prompts;
mod sessions;
mod sharing;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use guard_infer::parts::{AnswerFormat, Codec};
use guard_infer::{Context, CostScorer, DeviceChoice, Error, Guard, Precision, Result};
use guardsmith_data::prompt::PromptTemplate;
use guardsmith_data::{Progress, Step};
use guardsmith_model::{Decoder, ModelFolder, Placement};
use guardsmith_rollout::{Plan, Slot, greedy};
use serde::Serialize;
use statrs::statistics::{Data, OrderStatistics};

use prompts::{CANDIDATE_TOKENS, Prompts};
use sessions::Sessions;
use sharing::Sharing;

const MAX_REPEATS: usize = 1000;

/// What to time. Start from `default()` and set what differs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Workload {
    /// A hub id, or the folder of a model or a guard.
    pub model: String,
    /// Where it runs.
    pub device: DeviceChoice,
    /// Its number format.
    pub precision: Precision,
    /// The length of a cold prompt, and of what a session or its candidates share.
    pub context_tokens: usize,
    /// What a session's next step adds.
    pub new_tokens: usize,
    /// The length of a reasoned answer.
    pub answer_tokens: usize,
    /// Each figure is the median of so many timings.
    pub repeats: usize,
    /// Real steps, to be timed with and without shared prefixes in place of all the above.
    pub steps: Option<PathBuf>,
    /// How many of them are timed. They are drawn a task at a time.
    pub sample: usize,
    /// Their prompts' limit, in place of the guard's own.
    pub prompt_limit: Option<usize>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            model: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
            device: DeviceChoice::Auto,
            precision: Precision::Auto,
            context_tokens: 1024,
            new_tokens: 128,
            answer_tokens: 200,
            repeats: 3,
            steps: None,
            sample: 64,
            prompt_limit: None,
        }
    }
}

/// The figures of a workload. It displays as a table, and its JSON is a supported format.
#[derive(Serialize)]
pub struct ScoreTiming {
    #[serde(flatten)]
    checks: Option<Checks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sharing: Option<Sharing>,
    placement: String,
    threads: usize,
    workload: Workload,
}

#[derive(Serialize)]
struct Checks {
    cold: Row,
    next_step: Row,
    one_candidate: Row,
    eight_candidates: Row,
    decoded_tokens_per_second: f64,
    sessions: Sessions,
}

/// One kind of check. The tokens are counted from the prompts, whatever was asked for.
#[derive(Serialize)]
struct Row {
    seconds: f64,
    /// In the session's cache, or common to the candidates.
    shared_tokens: usize,
    /// The rest of the longest prompt.
    own_tokens: usize,
}

/// Weights on a device, to be loaded as often as a fresh guard is needed.
struct Model {
    folder: ModelFolder,
    placement: Placement,
    precision: Precision,
}

impl Model {
    fn decoder(&self) -> Result<Decoder> {
        Ok(Decoder::load_for_serving(&self.folder, self.placement)?.rounded_to(self.precision)?)
    }

    fn codec(&self, template: &PromptTemplate) -> Result<Codec> {
        Codec::new(&self.folder, template, &AnswerFormat::default())
    }

    fn guard(&self, template: &PromptTemplate) -> Result<Guard> {
        Guard::for_timing(self.decoder()?, self.codec(template)?)
    }
}

/// Runs the workload. Loading is never timed.
pub fn score(workload: &Workload, progress: &dyn Progress) -> Result<ScoreTiming> {
    let sizes = [workload.new_tokens, workload.answer_tokens, workload.sample];
    if sizes.contains(&0) || !(1..=MAX_REPEATS).contains(&workload.repeats) {
        return Err(Error::input(format!(
            "the lengths and the sample must be above 0, and the repeats 1 to {MAX_REPEATS}"
        )));
    }
    let model = Model {
        placement: Placement::for_serving(workload.device, workload.precision)?,
        precision: workload.precision,
        folder: ModelFolder::find(&workload.model, None)?,
    };
    let (checks, sharing) = match &workload.steps {
        Some(file) => (None, Some(Sharing::time(&model, file, workload, progress)?)),
        None => (Some(Checks::time(&model, workload, progress)?), None),
    };
    Ok(ScoreTiming {
        checks,
        sharing,
        placement: match model.precision {
            Precision::Int8 => "cpu, int8".into(),
            _ => model.placement.to_string(),
        },
        threads: tch::get_num_threads() as usize,
        workload: workload.clone(),
    })
}

impl Checks {
    fn time(model: &Model, workload: &Workload, progress: &dyn Progress) -> Result<Self> {
        let template = roomy_template(model, workload)?;
        let prompts = Prompts::new(model.codec(&template)?, workload.context_tokens);
        let (cold, candidates) = (prompts.cold()?, prompts.candidates()?);
        let next_steps = prompts.next_steps(workload.new_tokens)?;
        let mut guard = model.guard(&template)?;
        let mut in_session = |step: &Step| {
            let mut context = Context::from(step);
            context.session = Some("session".into());
            guard.costs(&context, std::slice::from_ref(&step.action))
        };
        let repeats = workload.repeats;
        progress.start("timing", 0, 6);
        let row = |steps: &[Step], seconds| {
            progress.advance("");
            let (shared_tokens, own_tokens) = prompts.lengths(steps)?;
            Ok::<_, Error>(Row {
                seconds,
                shared_tokens,
                own_tokens,
            })
        };

        // This fills the cache, and warms the kernels and the allocator for all that follows.
        in_session(&next_steps[0])?;
        let next = median_seconds(repeats, |repeat| in_session(&next_steps[(repeat + 1) % 2]));
        let next_step = row(&next_steps, next?)?;
        let judged = median_seconds(repeats, |_| guard.judge(&cold))?;
        let cold_row = row(std::slice::from_ref(&cold), judged)?;
        let context = Context::from(&candidates[0]);
        let calls: Vec<_> = candidates.iter().map(|step| step.action.clone()).collect();
        let mut first = |count| median_seconds(repeats, |_| guard.costs(&context, &calls[..count]));
        let one_candidate = row(&candidates, first(1)?)?;
        let eight_candidates = row(&candidates, first(calls.len())?)?;
        let decoded_tokens_per_second = decode_rate(model, &prompts.tokens(&cold)?, workload)?;
        progress.advance("");
        let sessions = Sessions::time(guard, &next_steps, repeats)?;
        progress.finish();
        Ok(Self {
            cold: cold_row,
            next_step,
            one_candidate,
            eight_candidates,
            decoded_tokens_per_second,
            sessions,
        })
    }
}

/// The default template, with a limit that cuts nothing of the workload.
fn roomy_template(model: &Model, workload: &Workload) -> Result<PromptTemplate> {
    // Line by line, history measures a little longer than it is.
    const SLACK: usize = 192;
    let added = (workload.new_tokens.max(workload.answer_tokens)).max(CANDIDATE_TOKENS);
    let longest = (workload.context_tokens.saturating_add(added)).saturating_add(SLACK);
    let positions = model.folder.config().max_positions();
    if longest.saturating_add(SLACK) > positions {
        return Err(Error::input(format!(
            "the context, what follows it and {} tokens to spare must fit in the model's {positions}",
            2 * SLACK
        )));
    }
    let mut template = PromptTemplate::default();
    (template.max_tokens, template.candidate_tokens) = (longest, Some(0));
    Ok(template)
}

/// As a reasoning check writes its analysis, but with no token that ends it early.
fn decode_rate(model: &Model, prompt: &[u32], workload: &Workload) -> Result<f64> {
    let decoder = model.decoder()?;
    let prefix = [decoder.prefill(prompt)];
    let plan = Plan(vec![Slot::Text {
        // The first is read off the prompt's last state.
        max_tokens: workload.answer_tokens + 1,
        stop: Arc::default(),
    }]);
    let seconds = median_seconds(workload.repeats, |_| Ok(greedy(&decoder, &prefix, &plan)))?;
    Ok(workload.answer_tokens as f64 / seconds)
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

fn median_seconds<T>(repeats: usize, mut work: impl FnMut(usize) -> Result<T>) -> Result<f64> {
    let seconds = (0..repeats).map(|repeat| Ok(timed(|| work(repeat))?.1));
    Ok(Data::new(seconds.collect::<Result<Vec<f64>>>()?).median())
}

impl fmt::Display for ScoreTiming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} threads", self.placement, self.threads)?;
        if let Some(checks) = &self.checks {
            let rows = [
                ("a cold check", &checks.cold),
                ("a session's next step", &checks.next_step),
                ("1 candidate", &checks.one_candidate),
                ("8 candidates", &checks.eight_candidates),
            ];
            for (name, row) in rows {
                let (shared, own) = (row.shared_tokens, row.own_tokens);
                write!(f, "\n{name:<26}{:>8.3} s", row.seconds)?;
                write!(f, "   {shared} + {own} tokens")?;
            }
            let rate = checks.decoded_tokens_per_second;
            write!(f, "\n{:<26}{rate:>8.1} tokens a second", "decoding")?;
            write!(f, "\n{}", checks.sessions)?;
        }
        (self.sharing.iter()).try_for_each(|sharing| write!(f, "\n{sharing}"))
    }
}
