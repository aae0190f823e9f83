//! Turns a decoder's graph into the one for steps that hold an image, whose rows are given and not looked up by token.

use super::{Columns, Expression, FileTable, Graph, Index, Node, Op, Rows, Shape, Value};

/// What the host gives for each row of such a step.
#[derive(Clone, Debug)]
pub struct GivenRows<'a> {
    /// One value: 1 for a row of text, which keeps its token's embedding, and 0 for any other.
    pub is_text: FileTable,
    /// What is added to that.
    pub embeddings: FileTable,
    /// Cosines and sines, which take the place of every rope table's.
    pub angles: Option<FileTable>,
    /// For each attention, whether it [sees ahead](super::Attention::sees_ahead).
    pub sees_ahead: &'a [bool],
}

impl Graph {
    /// This unfused graph with `given` rows. It has the same weights, caches and states.
    #[doc(hidden)]
    pub fn with_given_rows(&self, given: &GivenRows<'_>) -> Self {
        let mut graph = Self { nodes: vec![], ..self.clone() };
        let (is_text, embeddings) = (graph.look_up(&given.is_text), graph.look_up(&given.embeddings));
        let angles = given.angles.as_ref().map(|table| graph.look_up(table));
        let mut sees_ahead = given.sees_ahead.iter();
        for Node { op, outputs } in self.nodes.iter().cloned() {
            let op = match (op, angles) {
                (embed @ Op::Embed { index: Index::Token, .. }, _) => {
                    let shape = self.shape(outputs[0]);
                    let kept = Expression::Columns(is_text, Columns::stretched(1, shape.width));
                    Op::Map(Expression::from(graph.push(embed, shape)) * kept + embeddings)
                }
                (Op::Rope { input, rope }, Some(angles)) => {
                    let (head_dim, rotary_dim) = (rope.head_dim, graph.shape(angles).width);
                    Op::Rotate { input, angles, head_dim, rotary_dim, pairing: rope.pairing }
                }
                (Op::Attention(mut attention), _) => {
                    attention.sees_ahead = sees_ahead.next() == Some(&true);
                    Op::Attention(attention)
                }
                (op, _) => op,
            };
            graph.nodes.push(Node { op, outputs });
        }
        graph
    }

    fn look_up(&mut self, table: &FileTable) -> Value {
        self.push(Op::Lookup(table.clone()), Shape { rows: Rows::Tokens, width: table.0.width() })
    }
}
