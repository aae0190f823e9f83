//! Where later prompts are likely to part from a conversation's, for an engine that must keep its state there.
//!
//! Only a template knows where it puts the tools and what it drops, so it is shown the likely sequels. Their text is
//! compared, since tokenizing a long conversation again would take longer than computing its last turn.

use surefoot_core::Result;

use super::marks::Reach;
use super::{ChatFormat, ChatPrompt, Message};
use crate::ChatOptions;
use crate::beside::beside;
use crate::tokenizer::LONG_BYTES;

impl ChatFormat {
    /// As [`prompt`](Self::prompt), with about how many of its tokens it shares with another conversation under the
    /// same system message, and with the user's next turn. `None` stands for a sequel that the template refuses.
    pub fn prompt_with_partings(
        &self,
        messages: Vec<Message>,
        options: &ChatOptions,
        context: usize,
    ) -> Result<(ChatPrompt, [Option<usize>; 2])> {
        let turns = [Message::new("assistant", "?"), Message::new("user", "?")];
        let instructions =
            messages.iter().take_while(|it| ["system", "developer"].contains(&&*it.role)).count();
        let next = &turns[usize::from(options.continues)..];
        let sequels = [[&messages[..instructions], &turns[1..]].concat(), [&messages[..], next].concat()];
        let is_long = messages.iter().map(|it| it.content.len()).sum::<usize>() >= LONG_BYTES;
        let messages = self.arrange(messages, options, context)?;
        let prompt = || -> Result<_> {
            let rendered = self.write(&messages, options, context)?;
            Ok((self.prompt_of(&messages, options, &rendered)?, rendered))
        };
        let options = &ChatOptions { continues: false, ..options.clone() };
        let write = |sequel: &Vec<Message>| {
            let sequel = self.arrange(sequel.clone(), options, context).ok()?;
            let rendered = self.render(&self.tagged(&sequel, options, Reach::Names)).ok()?;
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            let rendered = self.expanded(rendered, &sequel).ok()?;
            Some(rendered.text)
        };
        let (prompt, sequels) = beside(is_long, prompt, || sequels.each_ref().map(write));
        let (prompt, rendered) = prompt?;
        let partings = sequels.map(|text| {
            let text = text?;
            let same = rendered.text.chars().zip(text.chars()).take_while(|(a, b)| a == b);
            let bytes = same.map(|(character, _)| character.len_utf8()).sum();
            self.marks.count(&self.tokenizer, &rendered, &prompt.tokens, bytes).ok()
        });
        Ok((prompt, partings))
    }
}
