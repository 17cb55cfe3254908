//! A heat map as SVG, with its axes and legend.

use maud::{Markup, html};

use crate::report::printable;
use kernproof_judge::HeatMap;

const LEFT: f64 = 56.0;
const WIDTH: f64 = 384.0;
const HEIGHT: f64 = 168.0;
/// So that one or two rows are not drawn as tall blocks.
const MAX_ROW_HEIGHT: f64 = 28.0;
const MOST_LABELS: usize = 6;

pub fn heat_map(map: &HeatMap) -> Markup {
    let columns = map.cells.iter().map(String::len).max().unwrap_or_default().max(1);
    let rows = map.cells.len().max(1);
    let row_height = MAX_ROW_HEIGHT.min(HEIGHT / rows as f64);
    let (height, column_width) = (row_height * rows as f64, WIDTH / columns as f64);
    let labels = map.row_starts.iter().enumerate().step_by(rows.div_ceil(MOST_LABELS));
    html! {
        figure {
            svg role="img" aria-label="error heat map"
                viewBox={ "0 -4 " (LEFT + WIDTH + 2.0) " " (height + 24.0) } {
                g transform={ "translate(" (LEFT) ") scale(" (column_width) " " (row_height) ")" } {
                    @for level in 0..HeatMap::LEVELS.len() {
                        path class={ "level" (level) } d=(outline(map, level)) {}
                    }
                }
                rect.frame x=(LEFT) width=(WIDTH) height=(height) {}
                @for (row, start) in labels {
                    text x=(LEFT - 5.0) y=(format!("{:.1}", (row as f64 + 0.5) * row_height + 4.0))
                        text-anchor="end" { (start) }
                }
                text x=(LEFT) y=(height + 15.0) { "0" }
                text x=(LEFT + WIDTH / 2.0) y=(height + 15.0) text-anchor="middle" {
                    (printable(&map.across))
                }
                text x=(LEFT + WIDTH) y=(height + 15.0) text-anchor="end" {
                    (map.width.saturating_sub(1))
                }
            }
            figcaption {
                "The worst error in each block of " code { (printable(&map.output)) }
                ", as a multiple of its bound. Vertical axis: " (printable(&map.down)) "."
                span.legend {
                    @for (level, (_, name)) in HeatMap::LEVELS.iter().enumerate() {
                        span { i class={ "level" (level) } {} (name) }
                    }
                }
            }
        }
    }
}

/// A path that covers the cells of one level, a rectangle for each run of them.
fn outline(map: &HeatMap, level: usize) -> String {
    let mut path = String::new();
    for (y, row) in map.cells.iter().enumerate() {
        let mut x = 0;
        for run in row.as_bytes().chunk_by(|a, b| a == b) {
            if char::from(run[0]).to_digit(10) == Some(level as u32) {
                path += &format!("M{x} {y}h{0}v1h-{0}z", run.len());
            }
            x += run.len();
        }
    }
    path
}
