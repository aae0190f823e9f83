//! What has been read of a reply.

/// A call of a tool that a reply makes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// A name for this call that no other has, by which its result refers to it.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments, as the text of a JSON object.
    pub arguments: String,
    /// Whether the arguments came to their end. They do not if the reply was cut short within them.
    pub is_whole: bool,
}

/// A reply's text, whole and in its parts. Each only ever grows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// All of it with its marks, up to the stop string.
    pub text: String,
    /// The thinking, if the reply has begun to think.
    pub reasoning: Option<String>,
    /// What is neither thinking nor a call, nor the marks and blanks around those.
    pub answer: String,
    /// The calls.
    pub calls: Vec<ToolCall>,
}

/// How much of a [`Reading`] somebody has had.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bookmark {
    text: usize,
    reasoning: usize,
    answer: usize,
    calls: usize,
    /// Of the last of those calls.
    arguments: usize,
}

impl Reading {
    /// All that has come after `bookmark`, which moves to the end. If a call had begun before, it comes first,
    /// with no name and perhaps no more arguments.
    pub fn since(&self, bookmark: &mut Bookmark) -> Self {
        let mut calls = self.calls[bookmark.calls.saturating_sub(1)..].iter();
        let begun = (bookmark.calls > 0).then(|| calls.next()).flatten().map(|call| ToolCall {
            arguments: call.arguments[bookmark.arguments..].into(),
            is_whole: call.is_whole,
            ..ToolCall::default()
        });
        let news = Self {
            text: self.text[bookmark.text..].into(),
            reasoning: self.reasoning.as_ref().map(|reasoning| reasoning[bookmark.reasoning..].into()),
            answer: self.answer[bookmark.answer..].into(),
            calls: begun.into_iter().chain(calls.cloned()).collect(),
        };
        *bookmark = Bookmark {
            text: self.text.len(),
            reasoning: self.reasoning.as_ref().map_or(0, String::len),
            answer: self.answer.len(),
            calls: self.calls.len(),
            arguments: self.calls.last().map_or(0, |call| call.arguments.len()),
        };
        news
    }
}
