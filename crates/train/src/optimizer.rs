//! AdamW, with PyTorch's constants and its clipping by the whole gradient's norm.

use crate::{Result, Tensor};

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdamW {
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub clip: f64,
    pub warmup: usize,
    pub steps: usize,
}

impl AdamW {
    /// Rises in a line over the warm-up, and then falls in one that would reach 0 a step after the last.
    fn rate(&self, step: usize) -> f64 {
        let (part, whole) = if step < self.warmup {
            (step + 1, self.warmup + 1)
        } else {
            (self.steps - step, self.steps - self.warmup)
        };
        self.learning_rate * part as f64 / whole as f64
    }

    /// The values and their two moments after `step`, which counts from 0. `norm` is the gradient's length.
    pub fn update(
        &self,
        state: &[Tensor; 3],
        gradient: &Tensor,
        norm: f64,
        step: usize,
    ) -> Result<[Tensor; 3]> {
        let ([values, first, second], rate) = (state, self.rate(step));
        let gradient = gradient.mul((self.clip / (norm + 1e-6)).min(1.0))?;
        let blend = |old: &Tensor, new: &Tensor, beta: f64| old.mul(beta)?.add(&new.mul(1.0 - beta)?);
        let (first, second) =
            (blend(first, &gradient, BETAS[0])?, blend(second, &gradient.mul(&gradient)?, BETAS[1])?);
        let [first_share, second_share] = BETAS.map(|beta| 1.0 - beta.powf(step as f64 + 1.0));
        let change = first.mul(rate / first_share)?.div(&second.div(second_share)?.sqrt()?.add(EPSILON)?)?;
        Ok([values.mul(1.0 - rate * self.weight_decay)?.sub(&change)?, first, second])
    }
}
