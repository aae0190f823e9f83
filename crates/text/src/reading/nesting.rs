//! Follows the brackets of JSON text, a byte at a time.

/// Where a reader of JSON text is.
#[derive(Default)]
pub struct Nesting {
    /// Brackets that are open.
    pub depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Moves past `byte`, and returns whether that leaves it outside a string.
    pub fn pass(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.is_escaped = byte == b'\\',
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        !self.in_string
    }
}
