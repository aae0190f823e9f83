//! Columns of text that line up, for the commands that list devices.

use surefoot::Problem;

use crate::console::{Stream, Style, inert};

/// What stands for a fact that is not known.
pub const UNKNOWN: &str = "-";

/// A cell's text, and how it stands out.
pub struct Cell(pub String, pub Option<Style>);

impl<T: ToString> From<Option<T>> for Cell {
    fn from(fact: Option<T>) -> Self {
        fact.map_or(Self(UNKNOWN.into(), Some(Style::Dim)), |fact| Self(fact.to_string(), None))
    }
}

/// A name from a driver, on one line and unable to drive the terminal.
pub fn one_line(text: &str) -> String {
    inert(text).replace(['\n', '\t'], " ")
}

/// The lines of a table. A title that starts with `>` stands over numbers, which go to the right. A
/// column in which nothing is known is left out, and a table with no rows has no lines.
pub fn lines(titles: &[&str], rows: impl Iterator<Item = Vec<Cell>>) -> Vec<String> {
    let rows: Vec<_> = rows.collect();
    let head = titles.iter().map(|title| Cell(title.trim_start_matches('>').into(), Some(Style::Bold)));
    let head: Vec<_> = head.collect();
    let all = || (!rows.is_empty()).then_some(&head).into_iter().chain(&rows);
    let width = |column: usize| all().map(|row| one_line(&row[column].0).chars().count()).max().unwrap_or(0);
    let is_known = |column: &usize| rows.iter().any(|row| row[*column].0 != UNKNOWN);
    let columns: Vec<_> = (0..titles.len()).filter(is_known).map(|column| (column, width(column))).collect();
    let line = |row: &Vec<Cell>| {
        let cell = |&(column, width): &(usize, usize)| {
            let text = one_line(&row[column].0);
            let gap = " ".repeat(width - text.chars().count());
            let text = row[column].1.map_or_else(|| text.clone(), |style| Stream::Out.paint(style, &text));
            if titles[column].starts_with('>') { gap + &text } else { text + &gap }
        };
        columns.iter().map(cell).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    all().map(line).collect()
}

/// The sections that have any lines, with a blank line between each two.
pub fn sections(sections: &[Vec<String>]) -> String {
    let filled = sections.iter().filter(|lines| !lines.is_empty());
    filled.map(|lines| lines.join("\n")).collect::<Vec<_>>().join("\n\n")
}

/// Each problem once, in three lines, under the ids of all that have it.
pub fn problems<'a>(problems: impl Iterator<Item = (&'a str, Style, &'a Problem)>) -> Vec<String> {
    let mut groups: Vec<(String, Style, &Problem)> = vec![];
    for (id, style, problem) in problems {
        match groups.iter_mut().find(|(.., other)| *other == problem) {
            Some((ids, ..)) => *ids += &format!(", {id}"),
            None => groups.push((id.to_owned(), style, problem)),
        }
    }
    let lines = |(ids, style, problem): (String, Style, &Problem)| {
        [
            format!("{} {}", Stream::Out.paint(style, &one_line(&(ids + ":"))), one_line(problem.what())),
            format!("  why: {}", one_line(problem.why())),
            format!("  fix: {}", one_line(problem.fix())),
        ]
    };
    groups.into_iter().flat_map(lines).collect()
}
