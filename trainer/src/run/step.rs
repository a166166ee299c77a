//! One step of a run: its prompts, its updates and its metrics.

use std::time::Instant;

use guardsmith_data::Rating;
use guardsmith_data::metrics::mean;
use guardsmith_data::store::Outline;
use guardsmith_model::Decoder;
use guardsmith_rollout::{Decoding, Prompted, RandomKey};

use super::examples::Example;
use super::log::Metrics;
use super::{Run, records};
use crate::Result;
use crate::advantage::class_weights;
use crate::inputs::Inputs;
use crate::labelled::Teacher;
use crate::signals::Deferral;
use crate::step::{Problem, Source, free_text_prompts};

impl Run<'_> {
    /// `step` counts from 1.
    pub(super) fn step(&mut self, step: usize, deferral: &Deferral) -> Result<Metrics> {
        let (inputs, train) = (self.inputs, &self.inputs.config.train);
        let clock = Instant::now();
        let examples_of = |step| inputs.examples(step, &self.learner.policy, &self.world.ranks);
        let examples = self.upcoming.take().map_or_else(|| examples_of(step), Ok)?;
        let works_ahead = self.servers.is_some() && inputs.config.servers.ahead;
        if works_ahead && step < train.max_steps {
            self.upcoming = Some(examples_of(step + 1)?);
        }
        let drawing = clock.elapsed().as_secs_f64();
        let (problems, sources) = inputs.problems(step, &examples)?;
        let learning_rate = train.learning_rate_at(step);
        self.learner.optimizer.learning_rate = learning_rate;

        let mut metrics = match train.is_supervised(step) {
            true => self.imitate(&problems, &sources)?,
            false => self.reinforce(step, &problems, &sources, deferral)?,
        };
        metrics.insert("seconds/drawing".into(), drawing);
        *metrics.entry("seconds/step".into()).or_default() += drawing;
        metrics.insert("learning_rate".into(), learning_rate);
        if !inputs.config.augment.is_empty() {
            let changed = examples.iter().map(|example| example.is_augmented);
            metrics.extend(mean(changed).map(|share| ("augmented".into(), share)));
        }
        Ok(metrics)
    }

    fn imitate(&mut self, problems: &[Problem], sources: &[&Outline]) -> Result<Metrics> {
        let Inputs {
            config, encoder, ..
        } = self.inputs;
        let answers = problems.iter().zip(sources).map(|(problem, source)| {
            let teacher = Teacher {
                encoder,
                format: &config.answer,
                mode: problem.mode,
            };
            teacher.answers(&source.labels)
        });
        let (groups, stats) = self.learner.imitate(problems, answers)?;
        Ok(records::sft_metrics(&groups, &stats))
    }

    fn reinforce(
        &mut self,
        step: usize,
        problems: &[Problem],
        sources: &[&Outline],
        deferral: &Deferral,
    ) -> Result<Metrics> {
        self.follow_sft(step)?;
        let inputs = self.inputs;
        let (upcoming, _) =
            inputs.problems(step + 1, self.upcoming.as_deref().unwrap_or_default())?;
        let next = free_text_prompts(&upcoming);
        let source = match &mut self.servers {
            Some(servers) => Source::Served(&mut |policy: &Decoder, prompts: &[Prompted]| {
                servers.rollouts(step, policy, prompts, deferral, &next)
            }),
            None => Source::Local(Decoding::Auto),
        };
        let (groups, stats) = self.learner.step(problems, source)?;
        for group in &groups[..inputs.config.answer.modes.len()] {
            self.log
                .add_rollouts(records::sample_rollouts(step, group, sources[0], inputs));
        }
        let mut answers = Vec::new();
        for (group, source) in groups.iter().zip(sources) {
            let verdicts = Vec::from_iter(group.rollouts().map(|it| inputs.encoder.verdict(it)));
            let ratings = verdicts.iter().map(|&verdict| Some(verdict?.rating));
            let watch = self.collapse.entry(group.problem.mode).or_default();
            watch.add(source.labels.rating, ratings);
            answers.extend(verdicts.into_iter().map(|it| (it, &source.labels)));
        }
        for (&mode, watch) in &mut self.collapse {
            if let Some(warning) = watch.warning(step, mode) {
                self.progress.note(&warning);
            }
        }
        let mut metrics = records::grpo_metrics(&groups, &answers, &stats, &inputs.config.train);
        metrics.extend(
            self.servers
                .iter()
                .flat_map(|servers| servers.metrics.clone()),
        );
        Ok(metrics)
    }
}

impl Inputs {
    /// Each example in each mode, and the labelled step of each of those.
    fn problems<'a>(
        &'a self,
        step: usize,
        examples: &'a [Example],
    ) -> Result<(Vec<Problem<'a>>, Vec<&'a Outline>)> {
        let Self {
            config, encoder, ..
        } = self;
        let weights = config.train.reward_weights;
        let (mut problems, mut sources) = (Vec::new(), Vec::new());
        let class = |example: &Example| example.source.labels.rating.map(|it| it != Rating::Safe);
        let class_weights = match config.train.balance_classes {
            true => class_weights(&Vec::from_iter(examples.iter().map(class))),
            false => vec![1.0; examples.len()],
        };
        for (Example { source, prompt, .. }, weight) in examples.iter().zip(class_weights) {
            for &mode in &config.answer.modes {
                problems.push(Problem {
                    prompt,
                    grammar: encoder.grammar(mode)?,
                    mode,
                    key: RandomKey {
                        seed: config.seed,
                        step: step as u64,
                        prompt: problems.len() as u64,
                    },
                    weight,
                    reward: Box::new(move |rollout| {
                        weights.reward(encoder.verdict(rollout), &source.labels)
                    }),
                });
                sources.push(*source);
            }
        }
        Ok((problems, sources))
    }
}
