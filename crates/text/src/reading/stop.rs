//! Stop strings: text is held back for as long as it might turn out to be the start of one.

use surefoot_core::{Error, ErrorKind, Result};

/// Passes a reply's text through, up to the first stop string.
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
    /// The one that has ended the reply.
    found: Option<usize>,
}

impl StopStrings {
    /// Refuses an empty one.
    pub fn new(stops: &[String]) -> Result<Self> {
        if stops.iter().any(String::is_empty) {
            let (what, why) =
                ("cannot use a stop string", "it is empty, so it would end every reply at once");
            return Err(Error::new(ErrorKind::Usage, what, why, "Give some text, or leave it out."));
        }
        Ok(Self { stops: stops.to_vec(), held: String::new(), found: None })
    }

    /// The one that has ended the reply.
    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.stops[index].as_str())
    }

    /// Where in `frame` the reply ends, if one of them is a mark that it has, give or take blanks.
    pub fn end_in_frame(&mut self, frame: &str) -> Option<usize> {
        let stops = self.stops.iter().map(|stop| stop.trim()).enumerate();
        let marks = stops.filter(|(_, stop)| stop.starts_with(['<', '[']) && stop.ends_with(['>', ']']));
        let (at, index) = marks.filter_map(|(index, mark)| Some((frame.find(mark)?, index))).min()?;
        self.found = Some(index);
        Some(at)
    }

    /// Adds to `shown` the text that is now known to precede any stop string. True if one was found.
    pub fn push(&mut self, text: &str, shown: &mut String) -> bool {
        self.held += text;
        // The one that ends first wins, as it would if the text came a character at a time.
        let place = |(index, stop): (_, &String)| self.held.find(stop).map(|at| (at + stop.len(), at, index));
        if let Some((_, at, index)) = self.stops.iter().enumerate().filter_map(place).min() {
            self.found = Some(index);
            *shown += &self.held[..at];
            self.held.clear();
            return true;
        }
        let may_start = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_start).unwrap_or(self.held.len());
        shown.extend(self.held.drain(..safe));
        false
    }

    /// Adds what was held back, as no more text will come.
    pub fn finish(&mut self, shown: &mut String) {
        shown.extend(self.held.drain(..));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is shown after each piece, and whether the last piece stopped the text.
    fn run(stops: &[&str], pieces: &[&str]) -> (Vec<String>, bool) {
        let mut filter =
            StopStrings::new(&stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>()).unwrap();
        let (mut shown, mut stopped) = (String::new(), false);
        let after_each = pieces.iter().map(|piece| {
            stopped = filter.push(piece, &mut shown);
            shown.clone()
        });
        (after_each.collect(), stopped)
    }

    #[test]
    fn a_stop_string_over_several_tokens_never_shows() {
        assert_eq!(run(&["END"], &["a E", "N", "D b"]), (vec!["a ".into(); 3], true));
        assert_eq!(run(&["aab"], &["a", "a", "a", "b"]).0, ["", "", "a", "a"]);
        assert_eq!(run(&["é!"], &["café", "!"]).0, ["caf", "caf"]);
    }

    #[test]
    fn a_false_start_is_released() {
        assert_eq!(run(&["END"], &["EN", "ter"]), (vec![String::new(), "ENter".into()], false));
        let (mut filter, mut shown) = (StopStrings::new(&["END".into()]).unwrap(), String::new());
        filter.push("the EN", &mut shown);
        filter.finish(&mut shown);
        assert_eq!(shown, "the EN");
    }

    #[test]
    fn the_earliest_stop_string_wins() {
        assert_eq!(run(&["three", "two"], &["one two three"]), (vec!["one ".into()], true));
        assert_eq!(run(&["abc", "b"], &["abc"]), (vec!["a".into()], true));
    }
}
