//! The Cluster comparison as a bar chart.

use std::fmt::Write;

const DESIGNS: [(&str, &str); 3] =
    [("Dripgate", "royalblue"), ("Script per call", "darkorange"), ("Compare-and-swap", "gray")];
const LEFT: f64 = 170.0;
const LONGEST_BAR: f64 = 560.0;

/// Each row is a case's name, and each design's decisions a second.
pub(super) fn svg(rows: &[(String, [f64; 3])]) -> String {
    let height = 70 + 54 * rows.len();
    let fastest = rows.iter().flat_map(|(_, speeds)| *speeds).fold(1.0, f64::max);
    let mut svg = String::new();
    let mut line = |text: String| writeln!(svg, "{text}").expect("a string takes any text");
    line(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {height}" font-family="sans-serif" font-size="13">"#
    ));
    line(format!(r#"<rect width="780" height="{height}" fill="white"/>"#));
    line(r#"<text x="16" y="24">Thousands of decisions a second: 100 callers on a six-node Cluster</text>"#.into());
    for (place, (design, colour)) in DESIGNS.iter().enumerate() {
        let x = LEFT + 150.0 * place as f64;
        line(format!(r#"<rect x="{x}" y="38" width="12" height="12" fill="{colour}"/>"#));
        line(format!(r#"<text x="{}" y="49">{design}</text>"#, x + 18.0));
    }
    for (row, (case, speeds)) in rows.iter().enumerate() {
        let top = 66 + 54 * row;
        line(format!(r#"<text x="16" y="{}">{case}</text>"#, top + 26));
        for (place, (speed, (_, colour))) in speeds.iter().zip(DESIGNS).enumerate() {
            let (y, width) = (top + 15 * place, speed / fastest * LONGEST_BAR);
            line(format!(
                r#"<rect x="{LEFT}" y="{y}" width="{width:.1}" height="13" fill="{colour}"/>"#
            ));
            let x = LEFT + width + 5.0;
            line(format!(
                r#"<text x="{x:.1}" y="{}" font-size="11">{:.0}</text>"#,
                y + 11,
                speed / 1e3
            ));
        }
    }
    line("</svg>".into());
    svg
}
