//! The model that a request names, and how long it is to stay loaded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use surefoot::serving::LATEST;

use crate::app::App;
use crate::error::Result;
use crate::fields::Fields;
use crate::models::{Lease, Models, Offer};

/// The units of Go's durations, in seconds.
const UNITS: [(&str, f64); 8] = [
    ("ns", 1e-9),
    ("us", 1e-6),
    ("µs", 1e-6),
    ("μs", 1e-6),
    ("ms", 1e-3),
    ("s", 1.0),
    ("m", 60.0),
    ("h", 3600.0),
];

pub struct Target {
    /// As the request has it.
    pub name: String,
    pub offer: Arc<Offer>,
    pub keep_alive: Option<Duration>,
    asked: Instant,
    loading: Duration,
}

/// A model's name with a tag, as Ollama lists every name.
pub fn tagged(offer: &Offer) -> String {
    format!("{}{}", offer.name, if offer.name.contains(':') { "" } else { LATEST })
}

impl Target {
    pub fn read(fields: &mut Fields, models: &Models) -> Result<Self> {
        let asked = Instant::now();
        // Older clients say `name`, and some send both.
        let older = fields.text("name")?.filter(|name| !name.is_empty());
        let name = fields.text("model")?.filter(|name| !name.is_empty()).or(older);
        let name = name.ok_or_else(|| fields.invalid("model", "is missing. /api/tags lists the choices"))?;
        let offer = models.named(&name)?;
        fields.pass(&["runner"]);
        Ok(Self { name, offer, keep_alive: keep_alive(fields)?, asked, loading: Duration::ZERO })
    }

    /// Loads the model if it must. The wait for that takes a place in the queue.
    pub async fn lease(&mut self, app: &App) -> Result<Lease> {
        let (_place, began) = (app.queue.enter(1)?, Instant::now());
        let lease = app.models.lease(Arc::clone(&self.offer)).await?;
        self.loading = began.elapsed();
        self.keep_alive.inspect(|&time| self.offer.keep_for(time));
        Ok(lease)
    }

    /// The fields that say how long the request has taken until now, and its model to load.
    pub fn durations(&self) -> Map<String, Value> {
        let times = [("total_duration", self.asked.elapsed()), ("load_duration", self.loading)];
        times.into_iter().map(|(name, time)| (name.into(), nanoseconds(time).into())).collect()
    }
}

/// Never 0, since clients divide by it.
pub fn nanoseconds(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).max(1)
}

/// A time that is negative has no end.
fn keep_alive(fields: &mut Fields) -> Result<Option<Duration>> {
    let Some(value) = fields.value("keep_alive") else { return Ok(None) };
    let why = "must be a number of seconds, or a duration such as \"10m\" or \"1h30m\"";
    let seconds =
        value.as_str().map_or(value.as_f64(), seconds).ok_or_else(|| fields.invalid("keep_alive", why))?;
    Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
}

/// Of a duration as Go writes it, or of a bare number.
fn seconds(text: &str) -> Option<f64> {
    if let Ok(seconds) = text.parse::<f64>() {
        return seconds.is_finite().then_some(seconds);
    }
    let (sign, mut rest) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
    let (is_digit, mut total) = (|it: char| it.is_ascii_digit() || it == '.', None);
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|it| !is_digit(it))?);
        let unit;
        (unit, rest) = after.split_at(after.find(is_digit).unwrap_or(after.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        *total.get_or_insert(0.0) += number.parse::<f64>().ok()? * scale;
    }
    total.map(|total| sign * total)
}

#[cfg(test)]
mod tests {
    #[test]
    fn durations_are_read_as_go_writes_them() {
        for (text, seconds) in [
            ("0", 0.0),
            ("5m", 300.0),
            ("1h30m0s", 5400.0),
            ("1.5h", 5400.0),
            ("-1m", -60.0),
            ("250ms", 0.25),
        ] {
            assert_eq!(super::seconds(text), Some(seconds), "{text}");
        }
        for text in ["", "-", "m", "5 m", "5d", "1h5", "1..2s", "NaN", "é"] {
            assert_eq!(super::seconds(text), None, "{text}");
        }
    }
}
