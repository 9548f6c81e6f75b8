//! AdamW with clipping by the global norm. Its state is saved under the parameters' PEFT names.

use anyhow::{Result, ensure};
use burn::prelude::*;
use rollbook_model::{Kernels, Native, from_safetensors, to_floats, to_safetensors};

const EPSILON: f64 = 1e-8;

/// The settings of one update.
#[derive(Clone, Copy, Debug)]
pub struct AdamWSettings {
    /// The step size.
    pub learning_rate: f64,
    /// The decay of the mean gradient, and of the mean squared gradient.
    pub betas: [f64; 2],
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// A gradient with a larger norm is scaled down to this.
    pub max_grad_norm: f64,
}

pub(crate) struct AdamW<B: Backend> {
    /// The updates made so far.
    pub updates: usize,
    /// The mean gradient and the mean squared gradient of each parameter, in turn.
    moments: Vec<Tensor<B, 2>>,
}

type Shapes = Vec<(String, [usize; 2])>;

/// The saved tensors: both moments of each parameter, then the count of updates.
fn saved_shapes(parameters: Shapes) -> Shapes {
    let moments = parameters
        .into_iter()
        .flat_map(|(name, shape)| ["exp_avg", "exp_avg_sq"].map(|moment| (format!("{name}.{moment}"), shape)));
    moments.chain([("step".to_owned(), [1, 1])]).collect()
}

impl<B: Backend> AdamW<B> {
    pub(crate) fn new(parameters: &[Tensor<B, 2>]) -> Self {
        Self { updates: 0, moments: parameters.iter().flat_map(|p| [p.zeros_like(), p.zeros_like()]).collect() }
    }

    pub(crate) fn read(bytes: &[u8], parameters: Shapes, device: &B::Device) -> Result<Self> {
        let mut moments = from_safetensors(bytes, &saved_shapes(parameters), device)?;
        let count = moments.pop().map(to_floats).transpose()?;
        Ok(Self { updates: count.map_or(0, |count| count[0] as usize), moments })
    }

    pub(crate) fn write(&self, parameters: Shapes, device: &B::Device) -> Result<Vec<u8>> {
        let tensors = self.moments.iter().cloned().chain([Tensor::from_data([[self.updates as f32]], device)]);
        to_safetensors(saved_shapes(parameters).into_iter().map(|(name, _)| name).zip(tensors))
    }

    /// Moves `parameters` against `gradients`, and returns the gradient's norm before clipping.
    /// A gradient that is not finite changes nothing.
    pub(crate) fn step(
        &mut self,
        parameters: &mut [Tensor<B, 2>],
        gradients: Vec<Tensor<B, 2>>,
        settings: AdamWSettings,
    ) -> Result<f64> {
        let squares = Native::map(gradients.clone(), |gradient| (gradient.clone() * gradient).sum());
        let norm = to_floats(Tensor::cat(squares, 0))?.into_iter().map(f64::from).sum::<f64>().sqrt();
        ensure!(norm.is_finite(), "the gradient is not finite; lower the learning rate");
        let scale = (settings.max_grad_norm / (norm + 1e-6)).min(1.0);

        self.updates += 1;
        let AdamWSettings { learning_rate, betas: [beta1, beta2], weight_decay, .. } = settings;
        let [unbias1, unbias2] = [beta1, beta2].map(|beta| (1.0 - beta.powf(self.updates as f64)).recip());
        let each = parameters.iter_mut().zip(gradients).zip(self.moments.as_chunks_mut().0);
        Native::map(each.collect(), |((parameter, gradient), [mean, square])| {
            let gradient = gradient * scale;
            *mean = mean.clone() * beta1 + gradient.clone() * (1.0 - beta1);
            *square = square.clone() * beta2 + gradient.clone() * gradient * (1.0 - beta2);
            let change = mean.clone() * (unbias1 * learning_rate) / ((square.clone() * unbias2).sqrt() + EPSILON);
            *parameter = parameter.clone() * (1.0 - learning_rate * weight_decay) - change;
        });
        Ok(norm)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rollbook_model::Cpu;

    const SETTINGS: AdamWSettings =
        AdamWSettings { learning_rate: 0.1, betas: [0.9, 0.95], weight_decay: 0.5, max_grad_norm: 1.0 };

    fn row(values: [f32; 2]) -> Vec<Tensor<Cpu, 2>> {
        vec![Tensor::from_data([values], &Default::default())]
    }

    #[test]
    fn two_updates_across_a_checkpoint_match_the_formula() {
        let mut parameters = row([1.0, -2.0]);
        let mut optimizer = AdamW::new(&parameters);
        // Clipped to [0.6, 0.8]. A first update moves each element by the learning rate.
        assert_eq!(optimizer.step(&mut parameters, row([3.0, 4.0]), SETTINGS).unwrap(), 5.0);

        let shapes = vec![("w".to_owned(), [1, 2])];
        let device = Default::default();
        let mut optimizer = AdamW::read(&optimizer.write(shapes.clone(), &device).unwrap(), shapes, &device).unwrap();
        optimizer.step(&mut parameters, row([-0.5, 0.0]), SETTINGS).unwrap();

        let second = |start: f32, g1: f32, g2: f32| {
            let mean = (0.09 * g1 + 0.1 * g2) / 0.19;
            let square = (0.0475 * g1 * g1 + 0.05 * g2 * g2) / 0.0975;
            (start * 0.95 - 0.1) * 0.95 - 0.1 * mean / square.sqrt()
        };
        let got = to_floats(parameters.remove(0)).unwrap();
        assert!((got[0] - second(1.0, 0.6, -0.5)).abs() < 1e-5 && (got[1] - second(-2.0, 0.8, 0.0)).abs() < 1e-5);
    }

    #[test]
    fn a_broken_gradient_changes_nothing() {
        let mut parameters = row([1.0, -2.0]);
        let mut optimizer = AdamW::new(&parameters);
        assert!(optimizer.step(&mut parameters, row([f32::NAN, 1.0]), SETTINGS).is_err());
        assert_eq!((optimizer.updates, to_floats(parameters.remove(0)).unwrap()), (0, vec![1.0, -2.0]));
    }
}
