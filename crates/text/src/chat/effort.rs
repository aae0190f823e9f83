//! The variables by which a template turns thinking on and off, and sets its level.
//!
//! Templates agree on neither the names nor the values, so each known one is tried, and counts if the prompt changes.

use serde_json::{Map, Value, json};

use super::ChatFormat;
use crate::{ChatOptions, ChatTemplate};

/// The levels that a caller may ask for, from the least thinking to the most.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The switch of Qwen3 and of most others.
pub const USUAL_SWITCH: &str = "enable_thinking";

const LEVEL_VARIABLES: [&str; 3] = ["reasoning_effort", "thinking_effort", "reasoning_strength"];
/// Seed-OSS's, in tokens, and what each of [`EFFORTS`] is given. -1 is no limit.
const BUDGET: (&str, [i32; 7]) = ("thinking_budget", [0, 512, 1_024, 4_096, 16_384, -1, -1]);
/// A level that no template knows.
const NONSENSE: &str = "zealous";

#[derive(Clone, Debug)]
struct Switch {
    name: &'static str,
    on: Value,
    off: Value,
}

#[derive(Clone, Debug)]
struct Levels {
    name: &'static str,
    /// Those that the template knows, each with its place in [`EFFORTS`].
    known: Vec<(usize, Value)>,
}

/// What a template offers.
#[derive(Clone, Debug)]
pub struct ThinkingControls {
    switch: Option<Switch>,
    levels: Option<Levels>,
}

/// The prompt for one question, or `None` if the template refuses these variables.
fn prompt(template: &ChatTemplate, variables: &[(&str, &Value)]) -> Option<String> {
    let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.clone())).collect();
    let options = ChatOptions { variables, now: Some(0), ..ChatOptions::default() };
    template.render(&[json!({ "role": "user", "content": "Go on." })], &options).ok()
}

impl Switch {
    fn of(template: &ChatTemplate) -> Option<Self> {
        let known = [
            (USUAL_SWITCH, json!(true), json!(false)),
            ("thinking", json!(true), json!(false)),
            ("reasoning", json!(true), json!(false)),
            ("disable_reasoning", json!(false), json!(true)),
            ("thinking_mode", json!("enabled"), json!("disabled")),
            (BUDGET.0, json!(-1), json!(0)),
            (LEVEL_VARIABLES[0], json!("high"), json!("no_think")),
            (LEVEL_VARIABLES[0], json!("high"), json!("none")),
        ];
        let read: Vec<_> = known
            .into_iter()
            .filter(|it| template.reads(it.0))
            .map(|(name, on, off)| Self { name, on, off })
            .collect();
        let literals = template.literals();
        let works = |it: &&Self| {
            // Some templates print whatever word they are given.
            let is_known = it.off.as_str().is_none_or(|word| literals.contains(word));
            let [on, off] = [&it.on, &it.off].map(|value| prompt(template, &[(it.name, value)]));
            is_known && on.is_some() && off.is_some() && on != off
        };
        read.iter().find(works).or(read.first().filter(|it| it.name == USUAL_SWITCH)).cloned()
    }
}

impl Levels {
    fn of(template: &ChatTemplate, switch: Option<&Switch>) -> Option<Self> {
        if switch.is_some_and(|switch| switch.name == BUDGET.0) {
            return Some(Self {
                name: BUDGET.0,
                known: BUDGET.1.map(Value::from).into_iter().enumerate().skip(1).collect(),
            });
        }
        let name = LEVEL_VARIABLES.into_iter().find(|name| template.reads(name))?;
        let with = |level: &str| {
            let level = json!(level);
            let variables: Vec<_> =
                switch.map(|it| (it.name, &it.on)).into_iter().chain([(name, &level)]).collect();
            prompt(template, &variables)
        };
        let (unknown, literals) = (with(NONSENSE), template.literals());
        let prints_any = unknown.as_ref().is_some_and(|text| text.contains(NONSENSE));
        let is_known = |level: &str| match prints_any {
            // Its model was trained on OpenAI's first three, and on any that it names.
            true => ["low", "medium", "high"].contains(&level) || literals.contains(&format!("\n{level}\n")),
            false => with(level).is_some_and(|text| Some(text) != unknown),
        };
        let mut known: Vec<_> = (1..EFFORTS.len()).filter(|&place| is_known(EFFORTS[place])).collect();
        if known.is_empty() {
            return None;
        }
        // What a template does for a word that it ignores is its middle level.
        known.extend(EFFORTS.iter().position(|&level| level == "medium" && unknown.is_some()));
        Some(Self { name, known: known.into_iter().map(|place| (place, EFFORTS[place].into())).collect() })
    }

    /// Of two that are as near, the higher.
    fn nearest(&self, effort: &str) -> Option<&Value> {
        let wanted = EFFORTS.iter().position(|&level| level == effort)?;
        let nearest = self.known.iter().min_by_key(|(place, _)| (place.abs_diff(wanted), *place < wanted));
        nearest.map(|(_, value)| value)
    }
}

impl ThinkingControls {
    /// The variable that turns thinking on and off, and its value for off.
    pub fn switch(&self) -> Option<(&str, &Value)> {
        self.switch.as_ref().map(|switch| (switch.name, &switch.off))
    }

    /// Whether the template has levels of thinking.
    pub fn has_levels(&self) -> bool {
        self.levels.is_some()
    }

    /// Sets the switch, if there is one, and the level that is nearest to `effort`, unless `variables` have one.
    pub fn set(&self, is_on: Option<bool>, effort: Option<&str>, variables: &mut Map<String, Value>) {
        let level = effort.and_then(|effort| match &self.levels {
            Some(levels) => {
                Some((levels.name, levels.nearest(effort)?.clone())).filter(|_| effort != EFFORTS[0])
            }
            // It may be read in conversations that are unlike the probe.
            None => Some((LEVEL_VARIABLES[0], effort.into())),
        });
        if let Some((name, level)) = level {
            variables.entry(name).or_insert(level);
        }
        let Some((switch, is_on)) = self.switch.as_ref().zip(is_on) else { return };
        let holds_level = self.levels.as_ref().is_some_and(|levels| levels.name == switch.name);
        if !(is_on && holds_level && variables.get(switch.name).is_some_and(|level| *level != switch.off)) {
            variables.insert(switch.name.into(), if is_on { &switch.on } else { &switch.off }.clone());
        }
    }
}

impl ChatFormat {
    /// How its template is told whether to think, and how hard.
    pub fn thinking_controls(&self) -> &ThinkingControls {
        self.findings.controls.get_or_init(|| {
            let switch = Switch::of(&self.template);
            ThinkingControls { levels: Levels::of(&self.template, switch.as_ref()), switch }
        })
    }
}
