//! The blocks that take each position alone: dense ones, experts, and both side by side.

use surefoot_core::{ExpertStack, Result, SigmoidRouting, Value};

use super::{Decoder, HAS_EVERY_BLOCK};
use crate::parameter::{Kind, Part, Place, Tensor};
use crate::spec::{Dense, Experts, FeedForward, Layer, Norm};

const DENSE: [Part; 3] = [Part::Gate, Part::Up, Part::Down];
const STACKS: [Part; 3] = [Part::ExpertGate, Part::ExpertUp, Part::ExpertDown];

/// Is added to the sigmoids by which experts are ranked.
pub(crate) const EXPERT_BIAS: Part = Part::Own(&Tensor::new(
    Kind::Vector,
    "exp_probs_b.bias",
    "mlp.gate.e_score_correction_bias",
    each_expert,
));
pub(crate) const EXPERT_FACTORS: Part =
    Part::Own(&Tensor::new(Kind::Vector, "ffn_down_exps.scale", "router.per_expert_scale", each_expert));

/// In a graph it is divided by the root of its length.
pub(crate) const ROUTER_GAIN: Part = Part::Own(&Tensor::gain("ffn_gate_inp.scale", "router.scale"));
const EXPERTS_NORM: Part =
    Part::Own(&Tensor::gain("pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight"));
const POST_DENSE_NORM: Part =
    Part::Own(&Tensor::gain("post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight"));
const POST_EXPERTS_NORM: Part =
    Part::Own(&Tensor::gain("post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight"));

fn each_expert(place: Place) -> Option<(usize, Option<usize>)> {
    Some((place.layer?.experts()?.count, None))
}

impl Decoder<'_> {
    /// `x` is the `stream` after its norm.
    pub(super) fn feed_forward(&mut self, x: Value, stream: Value, layer: &Layer) -> Result<Value> {
        match &layer.feed_forward {
            FeedForward::Both(dense, experts) if HAS_EVERY_BLOCK => {
                self.both([x, stream], dense, experts, layer.feed_forward_norms.before)
            }
            FeedForward::Dense(dense) | FeedForward::Both(dense, _) => self.dense(x, dense, DENSE),
            FeedForward::Experts(experts) => {
                let choices = self.route(x, experts)?;
                self.experts(x, choices, experts)
            }
        }
    }

    fn dense(&mut self, x: Value, dense: &Dense, [gate, up, down]: [Part; 3]) -> Result<Value> {
        let first = self.linear(x, if dense.gated { gate } else { up }, dense.bias)?;
        let mut inner = self.graph.activation(first, dense.activation);
        if dense.gated {
            let up = self.linear(x, up, dense.bias)?;
            inner = self.graph.multiply(inner, up)?;
        }
        self.linear(inner, down, dense.bias)
    }

    fn route(&mut self, x: Value, experts: &Experts) -> Result<Value> {
        let (scores, mut routing) = (self.linear(x, Part::Router, experts.has_biases)?, experts.routing);
        if let Some(sigmoid) = experts.sigmoid {
            let bias = sigmoid.has_bias.then(|| self.weight(EXPERT_BIAS)).transpose()?;
            routing.sigmoid = Some(SigmoidRouting { bias, epsilon: sigmoid.epsilon });
            if sigmoid.scale != 1.0 {
                routing.factors = Some(self.constant(vec![sigmoid.scale; experts.count], experts.count)?);
            }
        } else if experts.has_factors {
            routing.factors = Some(self.weight(EXPERT_FACTORS)?);
        }
        self.graph.route(scores, routing)
    }

    fn experts(&mut self, x: Value, choices: Value, experts: &Experts) -> Result<Value> {
        let [gate, up, down] = STACKS.map(|part| self.weight(part));
        let mut stack = ExpertStack::new(experts.count, [gate?, up?, down?], experts.activation);
        stack.gating = experts.gating;
        let [gate, up, down] = STACKS.map(|part| self.bias(part, experts.has_biases));
        let biases = gate?.zip(up?).zip(down?).map(|((gate, up), down)| [gate, up, down]);
        let shared = match experts.shared() {
            Some(dense) => Some([
                self.dense(x, &dense, [Part::SharedGate, Part::SharedUp, Part::SharedDown])?,
                self.linear(x, Part::SharedScore, false)?,
            ]),
            None => None,
        };
        self.graph.biased_experts(x, choices, stack, shared, biases)
    }

    /// The dense block lies between the router and the experts, so that in a split it runs while the CPU has those.
    fn both(
        &mut self,
        [x, stream]: [Value; 2],
        dense: &Dense,
        experts: &Experts,
        norm: Norm,
    ) -> Result<Value> {
        let (input, routed) = (self.norm(stream, norm, EXPERTS_NORM)?, self.norm(stream, norm, ROUTER_GAIN)?);
        let choices = self.route(routed, experts)?;
        let first = self.dense(x, dense, DENSE)?;
        let second = self.experts(input, choices, experts)?;
        let first = self.norm(first, norm, POST_DENSE_NORM)?;
        let second = self.norm(second, norm, POST_EXPERTS_NORM)?;
        self.graph.add(first, second)
    }
}
