//! Each workload's ratio beside its target, as SVG.

use maud::html;

use super::line::Line;

const MET: &str = "#1f6f4a";
const MISSED: &str = "#e0b062";
const LEFT: f64 = 310.0;
const FULL_BAR: f64 = 340.0;
const TOP: usize = 66;
const LINE: usize = 24;

pub fn draw(lines: &[Line]) -> String {
    let device = lines.first().map_or("", |line| &line.device);
    let title = format!("The peer's time over ours, on {device}");
    let figures = lines.iter().flat_map(|line| [line.ratio, line.target]).flatten();
    let largest = figures.fold(1.0, f64::max);
    let length = |ratio: f64| (FULL_BAR * ratio.max(0.0) / largest).round();
    let text = |x: f64, y: usize, words: &str| html! { text x=(x) y=(y + 12) { (words) } "\n" };
    let bar = |x: f64, y: usize, width: f64, colour: &str| {
        html! { rect x=(x) y=(y) width=(width) height="15" fill=(colour) {} }
    };
    let tick = |x: f64, y: usize| html! { rect x=(x - 1.0) y=(y - 3) width="2" height="21" {} };
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width="700" height=(TOP + LINE * lines.len() + 6)
            font-family="sans-serif" font-size="13" fill="#222" {
            title { (title) }
            rect width="100%" height="100%" fill="#fff" {}
            g font-weight="bold" { (text(12.0, 10, &title)) }
            (bar(12.0, 36, 15.0, MET)) (text(32.0, 36, "meets its target"))
            (bar(184.0, 36, 15.0, MISSED)) (text(204.0, 36, "falls short"))
            (tick(364.0, 36)) (text(376.0, 36, "target"))
            @for (line, y) in lines.iter().zip((TOP..).step_by(LINE)) {
                (text(12.0, y, &line.id))
                g fill="#666" { (text(184.0, y, &line.peer)) }
                @let (reached, aimed) = (line.ratio.map_or(0.0, length), line.target.map(length));
                (bar(LEFT, y, reached, if line.misses_target() { MISSED } else { MET }))
                @if let Some(aimed) = aimed { (tick(LEFT + aimed, y)) }
                @let label = line.ratio.map_or("not timed".into(), |ratio| format!("{ratio:.2}"));
                (text(LEFT + reached.max(aimed.unwrap_or(0.0)) + 6.0, y, &label))
            }
        }
    };
    svg.into_string() + "\n"
}
