//! Decodes the text that an operator gives us, whichever editor saved it.

use std::borrow::Cow;

use crate::yaml::SyntaxError;

/// As [`decode`], for a file in which a malformed comment does no harm.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Reads UTF-8, or UTF-16 that starts with a byte order mark. The mark is not part of the result.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, SyntaxError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let (character, message, hint) = if is_malformed {
        (char::REPLACEMENT_CHARACTER, "this is not UTF-8 text", "save the file as UTF-8")
    } else {
        // A parser may take a NUL for the end of the input, and silently drop the rest.
        ('\0', "the file holds a NUL byte", "it may be damaged; save it as UTF-8")
    };
    match text.split('\n').position(|line| line.contains(character)) {
        Some(index) => Err(SyntaxError { line: index as u64 + 1, message: message.into(), hint }),
        None => Ok(text),
    }
}
