//! Turns the files that users save into text.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs::UTF_8;

pub fn read_text(path: &Path, most_mib: u64) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take((most_mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= most_mib << 20, "the file is past the limit of {most_mib} MiB");
    decode_text(bytes)
}

/// Decodes UTF-8, or the UTF-16 with a byte order mark that PowerShell writes.
pub fn decode_text(bytes: Vec<u8>) -> Result<String> {
    let (text, encoding, has_errors) = UTF_8.decode(&bytes);
    // A UTF-16 report that was cut off may end within a character, which is then dropped.
    let is_utf16 = encoding != UTF_8;
    let whole = text.strip_suffix(char::REPLACEMENT_CHARACTER).filter(|_| is_utf16 && has_errors);
    let text = whole.unwrap_or(&text);
    let is_malformed = has_errors && text.contains(char::REPLACEMENT_CHARACTER);
    ensure!(!is_malformed && !text.contains('\0'), "not UTF-8 text; save it as UTF-8");
    // Some tools add a second mark to a file that has one.
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case::utf8(b"a\xC3\xA9", Some("aé"))]
    #[case::two_marks(b"\xEF\xBB\xBF\xEF\xBB\xBFa", Some("a"))]
    #[case::little_endian(b"\xFF\xFEa\0\xE9\0", Some("aé"))]
    #[case::big_endian(b"\xFE\xFF\0a\0\xE9", Some("aé"))]
    #[case::cut_off(b"\xFF\xFEa\0b", Some("a"))]
    #[case::latin1(b"a\xE9", None)]
    #[case::lone_surrogate(b"\xFF\xFE\0\xD8a\0", None)]
    #[case::utf16_without_a_mark(b"a\0b\0", None)]
    fn text_is_decoded_or_refused(#[case] bytes: &[u8], #[case] text: Option<&str>) {
        assert_eq!(decode_text(bytes.to_vec()).ok().as_deref(), text);
    }
}
