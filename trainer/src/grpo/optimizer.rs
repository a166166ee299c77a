//! AdamW over f32 master weights. tch's own can't save its state.

use std::path::Path;

use guardsmith_model::NamedTensors;
use guardsmith_model::tensor_file::{self, TensorFile};
use tch::{Kind, Tensor};

use crate::Result;
use crate::config::TrainSettings;

const BETA_1: f64 = 0.9;
const BETA_2: f64 = 0.999;
const EPSILON: f64 = 1e-8;

struct Parameter {
    name: String,
    /// What the model computes with.
    weight: Tensor,
    /// What updates add up in: bf16 would round a step of 1e-6 away. For f32, the weight itself.
    master: Tensor,
    /// For bf16, the f32 sum of the micro-batches' gradients.
    summed_gradient: Option<Tensor>,
    mean: Tensor,
    mean_square: Tensor,
}

impl Parameter {
    fn gradient(&self) -> Tensor {
        self.summed_gradient
            .as_ref()
            .map_or_else(|| self.weight.grad(), Tensor::shallow_clone)
    }

    fn publish(&self) {
        if self.summed_gradient.is_some() {
            self.weight.detach().copy_(&self.master);
        }
    }
}

pub(crate) struct AdamW {
    parameters: Vec<Parameter>,
    /// The updates made, which skipped ones aren't.
    pub(crate) updates: u64,
    pub(crate) learning_rate: f64,
    weight_decay: f64,
    max_grad_norm: f64,
}

impl AdamW {
    pub(super) fn new(weights: NamedTensors, settings: &TrainSettings) -> Self {
        let parameter = |(name, weight): (String, Tensor)| {
            let master = weight.detach().to_kind(Kind::Float);
            Parameter {
                name,
                summed_gradient: (weight.kind() != Kind::Float).then(|| master.zeros_like()),
                mean: master.zeros_like(),
                mean_square: master.zeros_like(),
                weight,
                master,
            }
        };
        Self {
            parameters: weights.into_iter().map(parameter).collect(),
            updates: 0,
            learning_rate: settings.learning_rate,
            weight_decay: settings.weight_decay,
            max_grad_norm: settings.max_grad_norm,
        }
    }

    /// Call after each micro-batch's backward pass.
    pub(super) fn collect_gradients(&mut self) {
        for Parameter {
            weight,
            summed_gradient,
            ..
        } in &mut self.parameters
        {
            if let Some(sum) = summed_gradient {
                *sum += weight.grad();
                weight.zero_grad();
            }
        }
    }

    /// Clips the gradient, updates the weights and clears the gradient. Returns its norm before
    /// clipping; if that isn't finite, the weights and the moments stay as they were.
    pub(super) fn step(&mut self) -> f64 {
        let _no_grad = tch::no_grad_guard();
        let norms: Vec<Tensor> = self
            .parameters
            .iter()
            .map(|parameter| parameter.gradient().norm())
            .collect();
        let norm = Tensor::stack(&norms, 0).norm().double_value(&[]);
        if norm.is_finite() {
            self.update((self.max_grad_norm / (norm + 1e-6)).min(1.0));
        }
        for parameter in &self.parameters {
            let _ = parameter.gradient().zero_();
        }
        norm
    }

    fn update(&mut self, gradient_scale: f64) {
        self.updates += 1;
        let correction = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        let (step_size, root_correction) = (
            self.learning_rate / correction(BETA_1),
            correction(BETA_2).sqrt(),
        );
        for parameter in &mut self.parameters {
            // The gradient's own memory serves as scratch space: it is cleared next anyway.
            let mut scratch = parameter.gradient();
            scratch *= gradient_scale;
            let _ = parameter.mean.lerp_(&scratch, 1.0 - BETA_1);
            let _ = parameter
                .mean_square
                .lerp_(&scratch.square_(), 1.0 - BETA_2);
            let _ = parameter.mean_square.sqrt_out(&scratch);
            scratch += EPSILON * root_correction;
            scratch *= -1.0 / (step_size * root_correction);
            parameter.master *= 1.0 - self.learning_rate * self.weight_decay;
            let _ = parameter.master.addcdiv_(&parameter.mean, &scratch);
            parameter.publish();
        }
    }

    fn masters(&self) -> NamedTensors {
        self.parameters
            .iter()
            .map(|parameter| (parameter.name.clone(), parameter.master.shallow_clone()))
            .collect()
    }

    fn moments(&self) -> NamedTensors {
        let both = |Parameter {
                        name,
                        mean,
                        mean_square,
                        ..
                    }: &Parameter| {
            [
                (format!("{name}.exp_avg"), mean.shallow_clone()),
                (format!("{name}.exp_avg_sq"), mean_square.shallow_clone()),
            ]
        };
        self.parameters.iter().flat_map(both).collect()
    }

    pub(crate) fn save(&self, weights: &Path, moments: &Path) -> Result<()> {
        tensor_file::write(weights, &self.masters(), Kind::Float)?;
        Ok(tensor_file::write(moments, &self.moments(), Kind::Float)?)
    }

    pub(crate) fn restore(&mut self, weights: &Path, moments: &Path, updates: u64) -> Result<()> {
        TensorFile::open(weights)?.read_into(&self.masters())?;
        TensorFile::open(moments)?.read_into(&self.moments())?;
        self.parameters.iter().for_each(Parameter::publish);
        self.updates = updates;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;

    fn one_weight(kind: Kind) -> (Tensor, AdamW) {
        let weight = Tensor::ones([1], (kind, Device::Cpu)).set_requires_grad(true);
        let settings = TrainSettings {
            learning_rate: 1e-6,
            weight_decay: 0.0,
            ..TrainSettings::default()
        };
        (
            weight.shallow_clone(),
            AdamW::new([("w".into(), weight)].into(), &settings),
        )
    }

    fn step(weight: &Tensor, optimizer: &mut AdamW, gradient: f64) -> f64 {
        (weight * gradient).sum(Kind::Float).backward();
        optimizer.collect_gradients();
        optimizer.step()
    }

    #[test]
    fn many_small_steps_in_bf16_track_an_f64_reference() {
        let (weight, mut optimizer) = one_weight(Kind::BFloat16);
        let (mut expected, mut mean, mut mean_square) = (1.0, 0.0, 0.0);
        for update in 1..=5000 {
            let gradient = [0.5, 0.25, 0.125][update as usize % 3];
            step(&weight, &mut optimizer, gradient);
            mean = 0.9 * mean + 0.1 * gradient;
            mean_square = 0.999 * mean_square + 0.001 * gradient * gradient;
            expected -= 1e-6 * (mean / (1.0 - 0.9f64.powi(update)))
                / ((mean_square / (1.0 - 0.999f64.powi(update))).sqrt() + 1e-8);
        }
        let moved = 1.0 - optimizer.masters()["w"].double_value(&[0]);
        assert!(
            (moved / (1.0 - expected) - 1.0).abs() < 0.02,
            "{moved} against {}",
            1.0 - expected
        );
        assert_eq!(weight.double_value(&[0]), 1.0 - 1.0 / 256.0);
    }

    #[test]
    fn a_gradient_that_is_not_finite_is_skipped_and_forgotten() {
        let (weight, mut optimizer) = one_weight(Kind::Float);
        assert!(step(&weight, &mut optimizer, f64::NAN).is_nan());
        assert_eq!((weight.double_value(&[0]), optimizer.updates), (1.0, 0));
        assert_eq!(step(&weight, &mut optimizer, 0.5), 0.5);
        assert!((weight.double_value(&[0]) - (1.0 - 1e-6)).abs() < 1e-7);
    }
}
