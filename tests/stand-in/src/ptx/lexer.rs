//! Cuts PTX into tokens: words (an opcode with its modifiers is one), strings and punctuation.

/// The error is a sentence about the PTX.
pub type Result<T> = std::result::Result<T, String>;

pub struct Tokens<'a> {
    /// Each with its line.
    tokens: Vec<(&'a str, usize)>,
    position: usize,
}

/// Directives that end with their line, and say nothing that matters here.
const IGNORED: [&str; 4] = [".loc", ".file", ".target", ".address_size"];

fn word_len(text: &[u8]) -> usize {
    let mut len = 1;
    loop {
        len += match text[len..] {
            [b':', b':', ..] => 2,
            [b'.', ..] if text[0] != b'.' => 1,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$".contains(&byte) => 1,
            _ => return len,
        };
    }
}

impl<'a> Tokens<'a> {
    pub fn new(mut text: &'a str) -> Self {
        let mut tokens = Vec::new();
        let mut line = 1;
        while let Some(first) = text.chars().next() {
            let through = |end: &str| {
                text[1..]
                    .find(end)
                    .map_or(text.len(), |at| 1 + at + end.len())
            };
            let (len, keep) = match first {
                '/' if text.starts_with("//") => (through("\n"), false),
                '/' if text.starts_with("/*") => (through("*/"), false),
                '"' => (through("\""), true),
                'a'..='z' | 'A'..='Z' | '0'..='9' | '_' | '$' | '%' | '.' => {
                    match word_len(text.as_bytes()) {
                        len if IGNORED.contains(&&text[..len]) => (through("\n"), false),
                        len => (len, true),
                    }
                }
                _ => (first.len_utf8(), !first.is_whitespace()),
            };
            let (token, rest) = text.split_at(len);
            tokens.extend(keep.then_some((token, line)));
            line += token.bytes().filter(|&byte| byte == b'\n').count();
            text = rest;
        }
        Self {
            tokens,
            position: 0,
        }
    }

    /// The next token, which is empty at the end.
    pub fn peek(&self) -> &'a str {
        self.tokens.get(self.position).map_or("", |token| token.0)
    }

    pub fn line(&self) -> usize {
        self.tokens
            .get(self.position)
            .or(self.tokens.last())
            .map_or(1, |token| token.1)
    }

    pub fn next(&mut self) -> Result<&'a str> {
        let token = self
            .tokens
            .get(self.position)
            .ok_or("the text ends too soon")?
            .0;
        self.position += 1;
        Ok(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.position += usize::from(found);
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) {
            Ok(())
        } else {
            Err(format!("expected `{token}`, found `{}`", self.peek()))
        }
    }

    pub fn skip_through(&mut self, token: &str) -> Result<()> {
        while self.next()? != token {}
        Ok(())
    }

    /// Items separated by commas, and then `close`.
    pub fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn integer(&mut self) -> Result<u64> {
        let negative = self.eat("-");
        let token = self.next()?;
        let digits = token.trim_end_matches('U');
        let value = match digits.get(..2) {
            // A float is written as its bits, after `0f` or `0d`.
            Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&digits[2..], 16),
            Some("0b") => u64::from_str_radix(&digits[2..], 2),
            Some(_) if digits.starts_with('0') => u64::from_str_radix(digits, 8),
            _ => digits.parse(),
        };
        let value = value.map_err(|_| format!("`{token}` is not an integer"))?;
        Ok(if negative {
            value.wrapping_neg()
        } else {
            value
        })
    }
}
