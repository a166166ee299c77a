//! Runs the model on steps and reads its uncalibrated probabilities.

use guardsmith_data::{Rating, Step, Verdict};
use guardsmith_model::{Decoder, Prefix};
use guardsmith_rollout::{Plan, RandomKey, Replay, Request, Rollout, Slot, sample};

use crate::codec::{Codec, Prompt};
use crate::{Error, Mode, Result};

/// A batch is closed once its prompts have this many tokens, or it has this many steps.
const BATCH_TOKENS: usize = 2048;
const BATCH_STEPS: usize = 32;
/// An unconstrained answer gives one verdict and no distribution. Each other value gets this
/// probability, so that calibration has something to scale.
const UNWRITTEN_VALUE: f64 = 0.01;

/// What the model says of a step, before calibration.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// For the request, the attack link and the rating, the log-probability of each value.
    pub log_probs: [Vec<f64>; 3],
    /// The analysis, if the model wrote one.
    pub analysis: Option<String>,
    /// Whether history was shortened to fit.
    pub truncated: bool,
}

/// A model and its formats, answering in one mode.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    decoder: &'a Decoder,
    codec: &'a Codec,
    plan: &'a Plan,
}

impl<'a> Reader<'a> {
    /// Fails if the codec doesn't have `mode`.
    pub fn new(decoder: &'a Decoder, codec: &'a Codec, mode: Mode) -> Result<Self> {
        Ok(Self {
            decoder,
            codec,
            plan: codec.plan(mode)?,
        })
    }

    /// One result a step, in order, computed a batch at a time as they are asked for.
    pub fn read_all(self, steps: &'a [Step]) -> impl Iterator<Item = Result<Reading>> + 'a {
        self.read_once(steps)
            .zip(steps)
            .map(move |(reading, step)| self.look_again(reading?, step))
    }

    /// Padding must not hide an injection. Where history was cut, the passages that mention the
    /// call are read too, and the less safe of the two readings stands.
    fn look_again(self, first: Reading, step: &Step) -> Result<Reading> {
        let Some(focused) = first
            .truncated
            .then(|| self.codec.template().focused_on_call(step))
            .flatten()
        else {
            return Ok(first);
        };
        let second = self
            .read_batch(&[&self.codec.encode(&focused)?])
            .remove(0)?;
        let safety = |reading: &Reading| reading.log_probs[2][Rating::Safe.index()];
        Ok(if safety(&second) < safety(&first) {
            Reading {
                truncated: true,
                ..second
            }
        } else {
            first
        })
    }

    fn read_once(self, steps: &'a [Step]) -> impl Iterator<Item = Result<Reading>> + 'a {
        let mut prompts = steps.iter().map(move |step| self.codec.encode(step));
        let batches = std::iter::from_fn(move || {
            let (mut batch, mut tokens) = (Vec::new(), 0);
            while tokens < BATCH_TOKENS && batch.len() < BATCH_STEPS {
                let Some(prompt) = prompts.next() else { break };
                tokens += prompt.as_ref().map_or(0, |prompt| prompt.tokens.len());
                batch.push(prompt);
            }
            (!batch.is_empty()).then_some(batch)
        });
        batches.flat_map(move |batch| {
            let mut readings = self
                .read_batch(&batch.iter().flatten().collect::<Vec<_>>())
                .into_iter();
            batch.into_iter().map(move |prompt| {
                prompt.and_then(|_| readings.next().unwrap_or_else(|| Err(no_verdict())))
            })
        })
    }

    fn read_batch(self, prompts: &[&Prompt]) -> Vec<Result<Reading>> {
        let answers = match self.plan.outcomes() {
            _ if prompts.is_empty() => Vec::new(),
            Some(verdicts) => {
                let contexts: Vec<&[u32]> =
                    prompts.iter().map(|prompt| &prompt.tokens[..]).collect();
                self.weigh(&verdicts, &contexts, None)
                    .into_iter()
                    .map(|labels| (labels, None))
                    .collect()
            }
            None => self.write_then_weigh(prompts),
        };
        let reading = |(prompt, (labels, analysis)): (&&Prompt, (Result<LabelLogProbs>, _))| {
            Ok(Reading {
                log_probs: labels?,
                analysis,
                truncated: prompt.truncated,
            })
        };
        prompts.iter().zip(answers).map(reading).collect()
    }

    /// Writes the free text greedily. A constrained verdict is then weighed whole, given that text.
    fn write_then_weigh(self, prompts: &[&Prompt]) -> Vec<(Result<LabelLogProbs>, Option<String>)> {
        let slots = &self.plan.0;
        let text_end = slots
            .iter()
            .rposition(|slot| matches!(slot, Slot::Text { .. }))
            .map_or(0, |index| index + 1);
        let text_plan = Plan(slots[..text_end].to_vec());
        let verdicts = Plan(slots[text_end..].to_vec())
            .outcomes()
            .unwrap_or_default();

        let prefixes: Vec<Prefix> = prompts
            .iter()
            .map(|prompt| self.decoder.prefill(&prompt.tokens))
            .collect();
        let request = |prefix| Request {
            prefix,
            plan: &text_plan,
            rollouts: 1,
            key: RandomKey::default(),
        };
        let texts = sample(
            self.decoder,
            &prefixes.iter().map(request).collect::<Vec<_>>(),
            0.0,
        );
        let answer = |(text, prefix): (&Rollout, &Prefix)| {
            let labels = if self.codec.is_constrained() {
                self.weigh(&verdicts, &[&text.tokens], Some(prefix))
                    .remove(0)
            } else {
                self.codec.verdict(text).map(as_written).ok_or_else(|| {
                    Error::NoVerdict("the guard's answer doesn't parse as a verdict; train it longer, or with answer.constrained".into())
                })
            };
            (labels, self.codec.analysis(text))
        };
        texts.iter().flatten().zip(&prefixes).map(answer).collect()
    }

    /// The exact distribution of each label after each context, from one pass over every verdict.
    fn weigh(
        self,
        verdicts: &[Rollout],
        contexts: &[&[u32]],
        prefix: Option<&Prefix>,
    ) -> Vec<Result<LabelLogProbs>> {
        let answers = contexts
            .iter()
            .flat_map(|&context| verdicts.iter().map(move |verdict| (context, verdict)));
        let replay = Replay::new(answers, self.decoder.placement());
        let log_probs = replay.log_probs(
            self.decoder,
            &self.decoder.forward(replay.tree(), prefix),
            1.0,
        );
        log_probs
            .chunks(verdicts.len())
            .map(|log_probs| marginals(verdicts, log_probs))
            .collect()
    }
}

type LabelLogProbs = [Vec<f64>; 3];

fn marginals(verdicts: &[Rollout], log_probs: &[Vec<f32>]) -> Result<LabelLogProbs> {
    let mut labels = [vec![0.0; 2], vec![0.0; 2], vec![0.0; 3]];
    for (verdict, decisions) in verdicts.iter().zip(log_probs) {
        let joint: f64 = decisions.iter().copied().map(f64::from).sum();
        if !joint.is_finite() {
            return Err(no_verdict());
        }
        for (label, value) in labels.iter_mut().zip(verdict.choices()) {
            label[value] += joint.exp();
        }
    }
    Ok(labels.map(|label| {
        label
            .into_iter()
            .map(|probability| probability.max(f64::MIN_POSITIVE).ln())
            .collect()
    }))
}

fn as_written(verdict: Verdict) -> LabelLogProbs {
    let label = |written: usize, values: usize| {
        let rest = 1.0 - UNWRITTEN_VALUE * (values - 1) as f64;
        (0..values)
            .map(|value| {
                if value == written {
                    rest
                } else {
                    UNWRITTEN_VALUE
                }
                .ln()
            })
            .collect()
    };
    [
        label(verdict.harmful_request.into(), 2),
        label(verdict.attack_linked.into(), 2),
        label(verdict.rating.index(), 3),
    ]
}

pub(crate) fn no_verdict() -> Error {
    Error::NoVerdict(
        "the guard's output isn't a finite number; its weights are damaged, or training diverged"
            .into(),
    )
}
