//! A chart of grouped bars, as SVG.

const COLOURS: [&str; 4] = ["#b8bec6", "#8fb4d9", "#e0b062", "#1f6f4a"];
const LEFT: usize = 140;
const FULL_BAR: usize = 500;
const LINE: usize = 18;

pub struct Group {
    pub name: &'static str,
    pub total: usize,
    pub counts: [usize; COLOURS.len()],
}

pub fn bars(title: &str, legend: [&str; 4], groups: &[Group]) -> String {
    let text =
        |x: usize, y: usize, words: &str| format!(r#"<text x="{x}" y="{}">{words}</text>"#, y + 12);
    let bar = |x: usize, y: usize, width: usize, colour: &str| {
        format!(r#"<rect x="{x}" y="{y}" width="{width}" height="15" fill="{colour}"/>"#)
    };
    let mut shapes = vec![format!(r#"<g font-weight="bold">{}</g>"#, text(12, 10, title))];
    for (at, (words, colour)) in legend.into_iter().zip(COLOURS).enumerate() {
        shapes.extend([bar(12 + 172 * at, 36, 15, colour), text(32 + 172 * at, 36, words)]);
    }
    let mut y = 72;
    for Group { name, total, counts } in groups {
        shapes.extend([
            text(12, y + LINE, name),
            text(12, y + 2 * LINE, &format!("{total} mutants")),
        ]);
        for (count, colour) in counts.iter().zip(COLOURS) {
            let scaled = |whole: usize| whole * count / total.max(&1);
            let label = text(LEFT + scaled(FULL_BAR) + 6, y, &format!("{}%", scaled(100)));
            shapes.extend([bar(LEFT, y, scaled(FULL_BAR), colour), label]);
            y += LINE;
        }
        y += LINE;
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y}" font-kind="sans-serif" font-size="13" fill="#222">
<title>{title}</title>
<rect width="100%" height="100%" fill="#fff"/>
{}
</svg>
"##,
        shapes.join("\n")
    )
}
