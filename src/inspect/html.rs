//! A page as one HTML file, which has no script and fetches nothing.

use super::{Bar, Chart, Page};

const STYLE: &str = "
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.3rem; overflow-wrap: anywhere }
h2 { font-size: 1rem; margin-top: 2rem }
table { width: 100%; border-spacing: .5rem 2px; font-size: .85rem; white-space: nowrap }
th { text-align: right; font-weight: normal }
.track { width: 100%; background: #8882 }
.track div { height: 1rem; background: #2b7bba }
";

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn row(Bar { label, span: (start, end), note }: &Bar) -> String {
    let width = if *end > 0.0 { (100.0 * (end - start)).max(0.3) } else { 0.0 };
    let place = format!("margin-left:{:.1}%;width:{width:.1}%", (100.0 * start).min(100.0 - width));
    format!("<tr><th>{}<td class=track><div style=\"{place}\"></div><td>{}\n", escaped(label), escaped(note))
}

fn chart(chart: &Chart) -> String {
    format!("<h2>{}</h2>\n<table>\n{}</table>\n", escaped(&chart.title), chart.bars.iter().map(row).collect::<String>())
}

impl Page {
    pub fn html(&self) -> String {
        let (title, facts) = (escaped(&self.title), escaped(&self.facts));
        let advice: String = self.advice.iter().map(|line| format!("<li>{}\n", escaped(line))).collect();
        let charts: String = self.charts.iter().map(chart).collect();
        format!(
            "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n<title>{title}</title>\n<style>{STYLE}</style>\n\
             <h1>{title}</h1>\n<p>{facts}\n<h2>What would help</h2>\n<ul>\n{advice}</ul>\n{charts}"
        )
    }
}
