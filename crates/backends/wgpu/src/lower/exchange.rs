//! What crosses to and from the host where a step pauses.

use surefoot_core::Value;
use surefoot_core::batch::Counts;

use super::{Lowering, Resource, Span};

/// The rows of an exchanged value that lie in one buffer.
#[derive(Debug)]
pub(crate) struct Band {
    /// The value's place in the exchange's list, and the first of its numbers that is here.
    pub value: usize,
    pub first: usize,
    pub resource: Resource,
    span: Span,
    width: usize,
}

impl Band {
    /// Its numbers in a step.
    pub fn len(&self, counts: Counts) -> usize {
        self.span.rows(counts) * self.width
    }
}

#[derive(Debug)]
pub(crate) struct Exchange {
    /// The first launch after it.
    pub next_launch: usize,
    pub sent: Vec<Band>,
    pub received: Vec<Band>,
}

impl Lowering<'_> {
    pub(super) fn exchange(&mut self, sent: &[Value], received: &[Value]) {
        let [sent, received] = [sent, received].map(|values| self.bands(values));
        for (at, band) in sent.iter().enumerate() {
            let bytes = (4 * self.most_rows(band.span) as u64 * band.width as u64).next_multiple_of(16);
            match self.schedule.sent_bytes.get_mut(at) {
                Some(most) => *most = bytes.max(*most),
                None => self.schedule.sent_bytes.push(bytes),
            }
        }
        self.schedule.exchanges.push(Exchange { next_launch: self.schedule.launches.len(), sent, received });
    }

    fn bands(&mut self, values: &[Value]) -> Vec<Band> {
        let mut bands = vec![];
        for (at, &value) in values.iter().enumerate() {
            for span in self.spans(value) {
                let (resource, width) = (self.value(value, span), self.width(value));
                bands.push(Band {
                    value: at,
                    first: span.band() * self.band_rows * width,
                    resource,
                    span,
                    width,
                });
            }
        }
        bands
    }
}
