//! What several fuzz targets share.

pub mod state;

/// An error about any input is short, and cannot steer the terminal that shows it.
pub fn assert_fit_to_print(error: &impl ToString) {
    let text = error.to_string();
    assert!((1..2000).contains(&text.chars().count()), "{text:?}");
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}
