//! What a reply follows.

/// Text to continue, token ids, or a conversation. Made with `into()` from a reference to any of them.
#[derive(Clone, Debug)]
pub struct Prompt<'a>(Kind<'a>);

#[derive(Clone, Debug)]
enum Kind<'a> {
    Text(&'a str),
    Tokens(&'a [u32]),
    #[cfg(feature = "templates")]
    Chat(Vec<surefoot_engine::Message>),
}

impl Prompt<'_> {
    pub(crate) fn for_engine(&self) -> surefoot_engine::Prompt<'_> {
        match &self.0 {
            Kind::Text(text) => surefoot_engine::Prompt::Text(text),
            Kind::Tokens(tokens) => surefoot_engine::Prompt::Tokens(tokens),
            #[cfg(feature = "templates")]
            Kind::Chat(messages) => surefoot_engine::Prompt::Chat(messages),
        }
    }
}

impl<'a> From<&'a str> for Prompt<'a> {
    fn from(text: &'a str) -> Self {
        Self(Kind::Text(text))
    }
}

impl<'a> From<&'a String> for Prompt<'a> {
    fn from(text: &'a String) -> Self {
        Self(Kind::Text(text))
    }
}

impl<'a> From<&'a [u32]> for Prompt<'a> {
    fn from(tokens: &'a [u32]) -> Self {
        Self(Kind::Tokens(tokens))
    }
}

#[cfg(feature = "templates")]
impl<'a> From<&'a [Message]> for Prompt<'a> {
    fn from(messages: &'a [Message]) -> Self {
        Self(Kind::Chat(messages.iter().map(|message| message.0.clone()).collect()))
    }
}

impl<'a, T: 'a, const N: usize> From<&'a [T; N]> for Prompt<'a>
where
    Self: From<&'a [T]>,
{
    fn from(items: &'a [T; N]) -> Self {
        items.as_slice().into()
    }
}

impl<'a, T: 'a> From<&'a Vec<T>> for Prompt<'a>
where
    Self: From<&'a [T]>,
{
    fn from(items: &'a Vec<T>) -> Self {
        items.as_slice().into()
    }
}

/// One turn of a conversation.
#[cfg(feature = "templates")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message(surefoot_engine::Message);

#[cfg(feature = "templates")]
impl Message {
    /// A turn by any role that the model's template knows.
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self(surefoot_engine::Message::new(role, content))
    }

    /// Instructions, which come first.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said earlier.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Whose turn it is.
    pub fn role(&self) -> &str {
        &self.0.role
    }

    /// Its text.
    pub fn content(&self) -> &str {
        &self.0.content
    }
}
