//! The page.

use gradzoo_verdicts::Report;
use serde_json::{Value, json};

use super::samples::{edited, every_status, saved, with_markup};

fn page(report: &Report) -> String {
    saved(report, Report::save_html)
}

/// The style of each mark in the bars of dead slices.
fn marks(page: &str) -> Vec<&str> {
    let bars = page.split("<div class=\"extent\">").skip(1).map(|rest| rest.split("</div>").next().unwrap());
    let marks = bars.flat_map(|bar| bar.split("style=\"").skip(1));
    marks.map(|rest| rest.split('"').next().unwrap()).collect()
}

fn page_with_dead(dead: Value) -> String {
    page(&edited(&every_status(), |json| {
        json["cells"][1]["params"][1]["dead"] = dead;
        json["cells"][1]["params"][2]["dead"] = json!([]);
    }))
}

#[test]
fn it_needs_no_other_file_and_runs_no_script() {
    let page = page(&every_status());
    for outside in ["http:", "https:", " src=", "<link", "<script", "url("] {
        assert!(!page.contains(outside), "{outside}");
    }
}

#[test]
fn it_explains_its_terms_and_the_verdicts_that_it_shows() {
    let page = page(&every_status());
    for term in ["cell", "ckpt", "lora", "ddp", "bf16, f16", "primed start", "dead slices"] {
        assert!(page.contains(&format!("<dt>{term}</dt><dd>")), "{term}");
    }
    for status in ["pass", "fail", "inconclusive", "skip"] {
        assert!(page.contains(&format!(">{status}</span></dt><dd>")), "{status}");
    }
    assert!(page.contains(">updated</dt><dd>") && page.contains(">partly-trained</dt><dd>"));
    assert!(!page.contains("uphill"));
}

#[test]
fn each_axis_has_a_bar_with_its_dead_ranges() {
    assert_eq!(marks(&page(&every_status())), ["left:33.33%;width:33.33%"]);

    let page = page_with_dead(json!([
        {"axis": 0, "size": 8, "ranges": [[0, 1], [6, 8]]},
        {"axis": 1, "size": 48, "ranges": [[24, 48]]},
    ]));
    assert_eq!(page.matches("class=\"extent\"").count(), 2);
    assert_eq!(
        marks(&page),
        ["left:0.00%;width:12.50%", "left:75.00%;width:25.00%", "left:50.00%;width:50.00%"]
    );
}

#[test]
fn only_what_lies_within_an_axis_is_drawn() {
    let page = page_with_dead(json!([
        {"axis": 0, "size": 0, "ranges": [[0, 0], [0, 4]]},
        {"axis": 1, "size": 8, "ranges": [[6, 2], [9, 12], [4, usize::MAX]]},
        {"axis": usize::MAX, "size": usize::MAX, "ranges": [[0, usize::MAX]]},
    ]));
    assert_eq!(marks(&page), ["left:50.00%;width:50.00%", "left:0.00%;width:100.00%"]);
}

#[test]
fn counts_of_any_size_are_shown() {
    let report = edited(&every_status(), |json| json["cells"][0]["trainable"] = json!(usize::MAX));
    assert!(page(&report).contains(&format!("4/{}", usize::MAX)));
}

#[test]
fn declared_designs_are_drawn_as_sound() {
    let page_with = |verdict: &str| {
        let sound = Report::new(every_status().cells()[..1].to_vec());
        page(&edited(&sound, |json| json["cells"][0]["params"][1]["verdict"] = json!(verdict)))
    };
    let has_alarm = |page: &str| page.contains("<i class=\"failed\"") || page.contains("class=\"bad\"");
    for verdict in ["masked", "surrogate", "averaged"] {
        assert!(!has_alarm(&page_with(verdict)), "{verdict}");
        assert!(page_with(verdict).contains(&format!(">{verdict}</dt>")), "{verdict}");
    }
    assert!(has_alarm(&page_with("uphill")));
}

#[test]
fn an_inconclusive_cell_stands_out_with_its_reason() {
    let page = page(&every_status());
    assert!(page.contains("<td class=\"inconclusive\">") && page.contains(".inconclusive {"));
    assert!(page.contains("not a pass</h3><p>it needs 9 GB of memory</p>"));
}

#[test]
fn it_shows_the_exemption_line_the_loss_terms_and_unseen_rows() {
    let page = page(&every_status());
    assert!(page.contains("<code>.masked([&quot;blocks&quot;], &quot;why&quot;)</code>"));
    assert!(page.contains("reached only by <code>balance</code>: <code>router.weight</code>"));
    assert!(page.contains("90 of <code>embed.weight</code>"));
}

#[test]
fn names_stay_text() {
    let page = page(&with_markup());
    assert!(page.contains("&lt;script&gt;&amp;&quot;]]&gt;\\u{1b}[2J\\nFAIL"));
    assert!(!page.contains("<script") && !page.contains('\u{1b}'));
}
