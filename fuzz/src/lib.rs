//! What several fuzz targets share.

pub mod state;

/// An error about any input is short, and cannot steer the terminal that shows it.
pub fn assert_fit_to_print(error: &impl ToString) {
    let text = error.to_string();
    assert!((1..2000).contains(&text.chars().count()), "{text:?}");
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}

/// The bytes in pieces of 1 to 16, whose lengths the bytes themselves choose.
pub fn cut(bytes: &[u8]) -> Vec<&[u8]> {
    let (mut rest, mut lengths) = (bytes, bytes.iter().rev().map(|it| usize::from(it % 16) + 1));
    let piece = || rest.split_off(..lengths.next()?.min(rest.len())).filter(|it| !it.is_empty());
    std::iter::from_fn(piece).collect()
}
