//! Adds expressions.

use super::{GraphBuilder, LONGEST_SIDE, require};
use crate::{Columns, Expression, Op, Operand, Postfix, Result, Role, Rows, Shape, Term, Value};

impl GraphBuilder {
    /// See [`Op::Map`]. The result is as wide as the first input.
    pub fn map(&mut self, expression: Expression) -> Result<Value> {
        let width = expression.inputs().first().map_or(0, |&input| self.shape(input).width);
        self.map_to(width, expression)
    }

    /// The same with a width of its own.
    pub fn map_to(&mut self, width: usize, expression: Expression) -> Result<Value> {
        let rows = self.check_expression(&expression, width)?;
        Ok(self.push(Op::Map(expression), Shape { rows, width }))
    }

    /// See [`Op::Sum`]. The result is `width` wide.
    pub fn sum(&mut self, width: usize, run: usize, terms: Expression) -> Result<Value> {
        let rows = self.check_expression(&terms, width.saturating_mul(run))?;
        Ok(self.push(Op::Sum { terms, run }, Shape { rows, width }))
    }

    /// Its rows, if it can be computed for so many columns.
    fn check_expression(&self, expression: &Expression, width: usize) -> Result<Rows> {
        let Postfix { operands, terms, depth } = expression.postfix();
        let mut rows: Vec<_> = expression.inputs().into_iter().map(|input| self.shape(input).rows).collect();
        rows.extend(terms.contains(&Term::Position).then_some(Rows::Tokens));
        rows.dedup();
        let mut fits =
            rows.len() == 1 && !expression.inputs().is_empty() && (1..=LONGEST_SIDE).contains(&width);
        for term in &terms {
            let &Term::Read(operand, columns) = term else { continue };
            let own = match operands[operand] {
                Operand::Value(value) => self.shape(value).width,
                Operand::Table(table) => {
                    self.weight(table, Role::Table).map(|it| it.cols * usize::from(it.rows == 1))?
                }
            };
            fits &= columns.map_or(own == width, |Columns { first, repeat, period }| {
                (1..=LONGEST_SIDE).contains(&repeat) && period > 0 && first.saturating_add(period) <= own
            });
        }
        require(fits, "map", || format!("its operands do not give rows of {width} values"))?;
        let is_short = operands.len() <= Postfix::MOST_OPERANDS
            && terms.len() <= Postfix::MOST_TERMS
            && depth <= Postfix::MOST_DEPTH;
        require(is_short, "map", || "its expression is too long".to_owned())?;
        Ok(rows[0])
    }
}
