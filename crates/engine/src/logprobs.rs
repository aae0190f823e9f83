//! How likely a model finds a token, and which it finds likeliest.

/// Natural logarithms of the model's own probabilities, before any penalty, temperature or grammar.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The token that came.
    pub token: u32,
    /// That of `token`.
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// Of `token`, which must have a logit, and of the `top` likeliest.
    pub(crate) fn new(logits: &[f32], token: u32, top: usize) -> Self {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        let log_sum = sum.ln() as f32;
        let mut best: Vec<(u32, f32)> = Vec::with_capacity(top.min(logits.len()) + 1);
        for (id, &logit) in (0..).zip(logits) {
            if best.len() < top || best.last().is_some_and(|&(_, least)| logit > least) {
                best.insert(best.partition_point(|&(_, other)| other >= logit), (id, logit));
                best.truncate(top);
            }
        }
        best.iter_mut().for_each(|(_, logit)| *logit = *logit - largest - log_sum);
        Self { token, logprob: logits[token as usize] - largest - log_sum, top: best }
    }
}

#[cfg(test)]
mod tests {
    use super::Logprobs;

    #[test]
    fn probabilities_come_back_whatever_is_added_to_their_logarithms() {
        let logits = [0.1f32, 0.3, 0.05, 0.3, 0.25].map(|p| p.ln() + 200.0);
        let found = Logprobs::new(&logits, 2, 3);
        let percent = |logprob: f32| (100.0 * logprob.exp()).round() as u32;
        assert_eq!(percent(found.logprob), 5);
        let top: Vec<_> = found.top.iter().map(|&(id, logprob)| (id, percent(logprob))).collect();
        assert_eq!(top, [(1, 30), (3, 30), (4, 25)]);
        assert_eq!([0, 9].map(|top| Logprobs::new(&logits, 2, top).top.len()), [0, 5]);
    }
}
